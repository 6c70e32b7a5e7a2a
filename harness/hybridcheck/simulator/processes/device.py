"""A GPU for each of a server's processes, on which everything has happened by the time that its call returns."""

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from hybridcheck.simulator import cuda, triton
from hybridcheck.simulator.patching import do_nothing, patch
from hybridcheck.simulator.processes import convolution, transport

CAPABILITY = 8, 0  # a later card's kernels need tensor descriptors
SHORTEST_SLEEP_SECONDS = 0.01  # idle loops poll each millisecond, and would take the cores


def install(scratch: Path) -> None:
    cuda.pretend_cuda()
    patch(cuda.Card, major=CAPABILITY[0], minor=CAPABILITY[1])
    patch(torch.cuda, is_available=lambda: True, get_device_capability=lambda *_, **__: CAPABILITY)
    patch(torch.cuda, device=lambda *_: nullcontext(), init=do_nothing, ipc_collect=do_nothing, manual_seed=do_nothing)
    patch(torch, Generator=_on_cpu(torch.Generator))
    distributed = torch.distributed
    patch(distributed, init_process_group=partial(_start_gloo, distributed.init_process_group))
    patch(distributed, new_group=partial(_new_group, distributed.new_group))
    patch(time, sleep=partial(_sleep, time.sleep))
    triton.install()
    _install_triton_driver()
    convolution.install()
    transport.install(scratch)
    _restore_named_tensors()


def _on_cpu(generator: Any) -> type:
    class Generator(generator):  # type: ignore[misc]
        def __new__(cls, device: object = None) -> Any:
            return generator()

    return Generator


def _start_gloo(
    start: Callable[..., None], backend: Any = None, init_method: str = "", device_id: object = None, **options: Any
) -> None:
    start("gloo", init_method, **options)


def _new_group(make: Callable[..., Any], ranks: Any = None, **options: object) -> Any:
    return make(ranks)


def _sleep(sleep: Callable[[float], None], seconds: float) -> None:
    sleep(max(seconds, SHORTEST_SLEEP_SECONDS))


def _install_triton_driver() -> None:
    """Launchers ask it for the card's sizes. An autotuner has nothing to measure, so it takes its first choice."""
    runtime, compiler = import_module("triton.runtime"), import_module("triton.backends.compiler")
    card = {"multiprocessor_count": cuda.Card.multi_processor_count, "max_shared_mem": 163 << 10}
    card |= {"max_num_regs": 1 << 16, "warpSize": 32}
    driver = SimpleNamespace(get_current_device=lambda: 0, get_benchmarker=do_nothing)
    driver.get_current_target = lambda: compiler.GPUTarget("cuda", 10 * CAPABILITY[0], 32)
    driver.utils = SimpleNamespace(get_device_properties=lambda device: card)
    runtime.driver.set_active(driver)
    run = runtime.Autotuner.run

    def run_first(tuner: Any, *arguments: object, **keywords: object) -> Any:
        tuner.configs = tuner.configs[:1]
        return run(tuner, *arguments, **keywords)

    runtime.Autotuner.run = run_first


def _restore_named_tensors() -> None:
    """Code for sharing a tensor between processes was copied from a torch that still had them."""
    if not find_spec(name := "torch._namedtensor_internals"):
        sys.modules[name] = ModuleType(name)
        for module in (sys.modules[name], import_module("torch.multiprocessing.reductions")):
            patch(module, check_serializing_named_tensor=do_nothing)
