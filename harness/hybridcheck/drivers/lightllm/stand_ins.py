"""What stands in for the libraries that LightLLM uses. Each accepts arguments that it does not know."""

import json
import sys
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from hybridcheck.core.errors import TargetFault
from hybridcheck.drivers.lightllm import light_mem, nixl
from hybridcheck.drivers.lightllm.kernels import TWINS
from hybridcheck.session.twins import use_twins
from hybridcheck.simulator import collectives, concurrency
from hybridcheck.simulator.cpu_torch import patch, pretend_cuda
from hybridcheck.simulator.kernel_bounds import check_kernel_bounds
from hybridcheck.simulator.placeholders import Anything, any_class, install_placeholders
from hybridcheck.simulator.threads import world

UNTESTED = (
    "CUDA streams and the overlapped scheduler, HTTP and the PD master, the model's layers and their kernels, "
    "sampling, and DP's balancer and sharing"
)
# No cache code needs these to do anything.
UNUSED = "fastapi interegular librosa PIL prometheus_client psutil requests rpyc setproctitle torchvision transformers"
UNUSED += " uvloop websockets torch._dynamo torch._inductor torch._namedtensor_internals lightllm.server.metrics"
STOOD_IN_FOR = "atomics easydict filelock light_mem nixl zmq"

# An interpreted program costs milliseconds. Two still show a kernel that gets its stride over the grid wrong.
GRID_PROGRAMS = 2


class NothingYet(Exception):
    pass


class Socket(Anything):
    """Each of these processes has one queue in, and one way out."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        self._callbacks = world.task.process.callbacks

    def recv_pyobj(self, *arguments: object, **keywords: object) -> Any:
        if not self._callbacks["inbox"]:
            raise NothingYet
        return self._callbacks["inbox"].popleft()

    def send_pyobj(self, message: object, *arguments: object, **keywords: object) -> None:
        self._callbacks["send"](message)


class Options(dict[str, Any]):
    """EasyDict, which is slow to make, for a dict with no others in it."""

    def __init__(self, *values: Any, **more: Any) -> None:
        super().__init__(*values, **more)
        self.__dict__ = self


class AtomicWord:
    def __init__(self, buffer: memoryview, *arguments: object, **keywords: object) -> None:
        self._word = buffer.cast("i")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def store(self, value: int, *arguments: object, **keywords: object) -> None:
        self._word[0] = value

    def cmpxchg_weak(self, expected: int, value: int, *arguments: object, **keywords: object) -> bool:
        """No thread is interrupted here, so one that had to try again would spin for ever."""
        if self._word[0] != expected:
            raise TargetFault("lock", "a lock was never released" if value else "a lock was released twice")
        self._word[0] = value
        return True


def patch_libraries() -> None:
    """Must come before LightLLM or Triton is imported."""
    pretend_cuda()
    check_kernel_bounds()
    use_twins(TWINS)
    collectives.install()
    concurrency.install("lightllm")
    install_placeholders(*UNUSED.split(), *STOOD_IN_FOR.split(), make=any_class)
    _fill("atomics", atomicview=AtomicWord, INT=int)
    _fill("easydict", EasyDict=Options)
    _fill("filelock", FileLock=lambda *_, **__: nullcontext())
    _fill("light_mem", PyLocalCacheService=light_mem.Service, PyState=light_mem.State)
    _fill("nixl._api", nixl_agent=nixl.Agent)
    _fill("rpyc", Service=object)
    _fill("rpyc.utils.classic", obtain=lambda value: value)
    _fill("zmq", Context=type("Context", (Anything,), {"socket": Socket}), ZMQError=NothingYet, NOBLOCK=1)
    reader = type("PretrainedConfig", (), {"get_config_dict": staticmethod(_read_config)})
    for name in ("transformers", "transformers.configuration_utils"):
        _fill(name, PretrainedConfig=reader)


def narrow_grids(modules: list[ModuleType]) -> None:
    for launcher in (value for module in modules for value in list(vars(module).values())):
        code = getattr(launcher, "__code__", None)
        if code and launcher.__defaults__ and code.co_varnames[code.co_argcount - 1] == "grid_num":
            launcher.__defaults__ = (*launcher.__defaults__[:-1], GRID_PROGRAMS)


def _fill(name: str, **members: object) -> None:
    sys.modules.pop(name, None)  # torch may have imported the real one
    patch(import_module(name), **members)


def _read_config(folder: str, *arguments: object, **keywords: object) -> tuple[Any, dict[str, Any]]:
    return json.loads(_text(folder)), {}


@cache
def _text(folder: str) -> str:
    return Path(folder, "config.json").read_text()
