"""What stands in for the libraries that LightLLM uses."""

import json
import sys
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from hybridcheck.session import TargetFault
from hybridcheck.simulator import collectives, cuda, light_mem, nixl, shared_memory, stdlib, triton, zeromq
from hybridcheck.simulator.patching import patch
from hybridcheck.simulator.placeholders import any_class, install_placeholders

from .kernels import TWINS

# No cache code needs these to do anything.
UNUSED = "fastapi interegular librosa PIL prometheus_client psutil requests rpyc setproctitle torchvision transformers"
UNUSED += " uvloop websockets torch._dynamo torch._inductor torch._namedtensor_internals"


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


def install(unused: str) -> None:
    cuda.pretend_cuda()
    cuda.speed_up_small_tensors()
    triton.install(TWINS)
    for library in (collectives, light_mem, nixl, zeromq):
        library.install()
    stdlib.install_threads()
    stdlib.install_processes("lightllm")
    stdlib.ThreadPool.raises_errors = True
    shared_memory.install_segments()
    install_placeholders(*unused.split(), "atomics", "easydict", "filelock", make=any_class)
    _fill("atomics", atomicview=AtomicWord, INT=int)
    _fill("easydict", EasyDict=Options)
    _fill("filelock", FileLock=lambda *_, **__: nullcontext())
    _fill("rpyc", Service=object)
    _fill("rpyc.utils.classic", obtain=lambda value: value)
    reader = type("PretrainedConfig", (), {"get_config_dict": staticmethod(_read_config)})
    for name in ("transformers", "transformers.configuration_utils"):
        _fill(name, PretrainedConfig=reader)


def _fill(name: str, **members: object) -> None:
    sys.modules.pop(name, None)  # torch may have imported the real one
    patch(import_module(name), **members)


def _read_config(folder: str, *arguments: object, **keywords: object) -> tuple[Any, dict[str, Any]]:
    return json.loads(_text(folder)), {}


@cache
def _text(folder: str) -> str:
    return Path(folder, "config.json").read_text()
