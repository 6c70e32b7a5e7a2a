"""vLLM's own engine core, scheduler, cache managers, runners and connectors, with the witness as the model.

This runs only in a child process, because its stand-ins patch vLLM and torch for good.
"""

from functools import partial

from hybridcheck.drivers.vllm.source import Depth, Source
from hybridcheck.execution.target import Target
from hybridcheck.session.driving import importing


def _open(depth: Depth, folder: str) -> Target:
    source = Source(folder, depth)
    source.load()
    with importing(source.title, source.package):
        from hybridcheck.drivers.vllm.target import Vllm  # its classes inherit from vLLM's

        return Vllm(source)


at_scheduler = partial(_open, "scheduler")
at_cpu_runner = partial(_open, "CPU runner")
at_gpu_runner = partial(_open, "GPU runner")
