"""Scripted drafts for the GPU runner, which verifies them with its own kernels."""

from typing import Any

import torch

from hybridcheck.drivers.vllm.options import DRAFTER
from hybridcheck.drivers.vllm.source import their

BaseSpeculator: Any = their.BaseSpeculator
SpeculatorConfig: Any = their.SpeculatorConfig


class Drafter(BaseSpeculator):
    watcher: Any = None  # of the node whose step is running

    def __init__(self, vllm_config: Any, device: Any, req_states: Any) -> None:
        self._states = req_states

    def init_cudagraph_manager(self, mode: object) -> None: ...

    def capture(self) -> None: ...

    def propose(self, batch: Any, *_: object, **__: object) -> Any:
        lengths = (self._states.num_computed_tokens.gpu[batch.idx_mapping] + 1).tolist()
        return torch.tensor([*map(Drafter.watcher.draft, batch.req_ids, lengths)])


class Lookup(SpeculatorConfig):
    speculator_class = f"{__name__}.Drafter"


class Head(Lookup):
    """It has an MTP head's effect on the scheduler: lookahead slots, and keys that cover one more token."""

    draft_kv_depends_on_lookahead = True
    num_lookahead_tokens = property(lambda self: self.num_speculative_tokens)
    num_prefill_lookahead_tokens = property(lambda self: 1)


their.register_speculative_method(DRAFTER, Head)
their.register_speculative_method(f"{DRAFTER}-ngram", Lookup)
