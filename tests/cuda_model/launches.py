"""A kernel's launch is checked, and kept to be compiled. It does not run: its twin gives the result."""

from dataclasses import fields
from functools import cache

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from cuda_model.memory import CudaError, place_of, span, tag, tensors, unmodelled
from cuda_model.streams import Use, record, thread
from hybridcheck_kernels import Ops
from hybridcheck_kernels import load_ops as load_unpaired

HOPPER = GPUTarget("cuda", 90, 32)
BACKEND = make_backend(HOPPER)
seen = {}  # one of each that Triton would compile anew


@cache
def _binder(kernel):
    return create_function_from_signature(kernel.signature, kernel.params, BACKEND)


def launch(kernel, *arguments, grid, warmup, **keywords):
    if grid[0] >= 1 << 31 or max(grid[1:], default=0) >= 1 << 16:
        raise CudaError(f"{kernel.__name__}: the grid {grid} is too large")
    if any(isinstance(item, np.ndarray | np.generic) for item in (*arguments, *keywords.values())):
        raise CudaError(f"{kernel.__name__} is given a NumPy value")
    if any(place_of(tensor) == "pageable" and span(tensor)[0] for tensor in tensors([arguments, keywords])):
        raise CudaError(f"{kernel.__name__} is given pageable memory")
    with unmodelled():
        bound = _binder(kernel)(*arguments, **keywords)
        if (key := (kernel, str(bound[1:]))) not in seen:
            seen[key] = kernel._pack_args(BACKEND, keywords, *bound)


def compile_seen():
    for (kernel, _), (options, *source) in seen.items():
        yield kernel, triton.compile(ASTSource(kernel, *source), HOPPER, vars(options))


def load_ops(backend):
    if backend == "torch":
        return load_unpaired(backend)
    kernels, twins = load_unpaired("triton"), load_unpaired("torch")
    return Ops(*(_paired(getattr(kernels, op.name), getattr(twins, op.name)) for op in fields(Ops)))


def _paired(kernel, twin):
    def call(*arguments, **keywords):
        steps = thread.capture.steps if thread.capture else []
        num_steps = len(steps)
        kernel(*arguments, **keywords)
        del steps[num_steps:]  # a replay needs only the twin
        with unmodelled():
            pinned = [(each, each._version) for each in tensors([arguments, keywords]) if place_of(each) == "pinned"]
            result = twin(*arguments, **keywords)
            thread.in_use += [Use(thread.stream, tensor, tensor._version != before) for tensor, before in pinned]
        record(twin, arguments, keywords, result)
        return tag(result, "device")

    return call
