"""vLLM's own GPU worker with no profiling or warm-up, and scripted drafts, which its runner verifies."""

from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig, register_speculative_method
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes

from hybridcheck.session import current_node
from hybridcheck_reference.config import UNWRITTEN

from .model import WitnessModel
from .options import DRAFTER


class WitnessWorker(Worker):
    def determine_available_memory(self) -> int:
        WitnessModel.has_block_sizes = True
        return 1 << 40  # the pool's size is given

    def compile_or_warm_up_model(self) -> Any:
        (memory := self.get_model().memory).fill(slice(None), UNWRITTEN)
        if node := current_node():
            node.memories.append(memory)
            if not self.rank:
                node.worker, node.memory = self, memory
        return CompilationTimes(0.0, 0.0)


class Drafter(BaseSpeculator):
    def __init__(self, *arguments: object, **keywords: object) -> None: ...

    def init_cudagraph_manager(self, *arguments: object, **keywords: object) -> None: ...

    def capture(self, *arguments: object, **keywords: object) -> None: ...

    def propose(self, *arguments: object, **keywords: object) -> torch.Tensor:
        return torch.tensor(current_node().drafts())


class Lookup(SpeculatorConfig):
    speculator_class = f"{__name__}.Drafter"


class Head(Lookup):
    """It has an MTP head's effect on the scheduler: lookahead slots, and keys that cover one more token."""

    draft_kv_depends_on_lookahead = True
    num_lookahead_tokens = property(lambda self: self.num_speculative_tokens)
    num_prefill_lookahead_tokens = property(lambda self: 1)


class Heads(Head):
    """One for each draft. Each reads a token further than the one before."""

    num_prefill_lookahead_tokens = property(lambda self: self.num_speculative_tokens)


register_speculative_method(f"{DRAFTER}-mtp", Head)
register_speculative_method(f"{DRAFTER}-multi_module_mtp", Heads)
register_speculative_method(f"{DRAFTER}-ngram", Lookup)
