"""An engine, with the first launches of each kernel run both at once and in Triton's interpreter. It logs each."""

import ctypes
import os
from collections import Counter
from pathlib import Path

import numpy as np

from hybridcheck.core.errors import TargetFault
from hybridcheck.targets.engines import open_engine
from hybridcheck.targets.spec import parse_target

MAX_LAUNCHES = 25  # of one kernel, since the interpreter is slow
launches, stored = Counter(), set()


def run_both(kernel, sizes, arguments, keywords):
    from hybridcheck.simulator.triton import grid
    from hybridcheck.simulator.triton.language import spans_of

    name = kernel.fn.__name__
    grid.run_at_once(kernel, sizes, arguments, keywords)
    spans = spans_of(grid.language.overwritten)
    if spans and launches[name] < MAX_LAUNCHES:
        launches[name] += 1
        ours = [ctypes.string_at(*span) for span in spans]
        grid.language.undo_stores(), stored.clear()
        grid.interpret(kernel, *arguments, grid=sizes, warmup=False, **keywords)
        written = {address for first, size in spans for address in range(first, first + size)}
        if ours != [ctypes.string_at(*span) for span in spans] or written != stored:
            raise TargetFault("grid", f"{name} differs from the interpreter")
        with Path(os.environ["KERNEL_LOG"]).open("a") as log:
            print(name, file=log)
    return lambda: spans


def make():
    target = open_engine(parse_target(os.environ["ENGINE"]))
    from triton.runtime.interpreter import InterpreterBuilder

    from hybridcheck.simulator.triton import grid

    store = InterpreterBuilder.create_masked_store

    def noted_store(builder, pointers, value, mask, *rest):
        active = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        stored.update((active[:, None] + np.arange(value.data.itemsize)).ravel().tolist())
        return store(builder, pointers, value, mask, *rest)

    InterpreterBuilder.create_masked_store, grid.run_kernel = noted_store, run_both
    return target
