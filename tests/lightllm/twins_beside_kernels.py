"""LightLLM, with each launch of a twin also interpreted from the same bytes. It logs the twins that ran."""

import os
from pathlib import Path

import torch

from hybridcheck.core.errors import TargetFault
from hybridcheck.simulator.triton import twins
from hybridcheck.targets.engines import open_engine
from hybridcheck.targets.spec import TargetSpec

run_twin = twins.run_twin


def run_both(twin, interpreted, named):
    memories = [
        torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage())
        for value in named.values()
        if isinstance(value, torch.Tensor)
    ]
    before = [memory.clone() for memory in memories]
    interpreted(**named)
    expected = [memory.clone() for memory in memories]
    for memory, old in zip(memories, before, strict=True):
        memory.copy_(old)
    run_twin(twin, lambda **_: fail(twin, "gives up"), named)
    if not all(map(torch.equal, memories, expected)):
        fail(twin, "differs from its kernel")
    if not all(map(torch.equal, before, expected)):
        with Path(os.environ["TWIN_LOG"]).open("a") as log:
            print(twin.__name__, file=log)


def fail(twin, what):
    raise TargetFault("twin", f"{twin.__name__} {what}")


def make():
    twins.run_twin = run_both
    return open_engine(TargetSpec("lightllm", os.environ["CHECKOUT"]))
