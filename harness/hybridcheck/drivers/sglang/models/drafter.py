"""A scripted draft model below SGLang's EAGLE worker. Its KV for a position is the token that it was given there."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput

from hybridcheck.session import current_node, one_hot_logits
from hybridcheck.simulator.patching import do_nothing

from ..memory import Paged
from ..options import DRAFTER


class Drafter(torch.nn.Module):
    runner: Any  # which its attention backend sets
    load_weights = set_embed_and_head = do_nothing

    def __init__(self, config: Any, **options: object) -> None:
        super().__init__()
        self.config, current_node().drafter = config, self

    @cached_property
    def memory(self) -> Paged:
        return Paged(self.runner.token_to_kv_pool, 1)

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, forward_batch: Any, **options: object) -> Any:
        batch, node, tokens = forward_batch, current_node(), list[int]()
        is_step, is_verified = batch.forward_mode.is_decode(), batch.forward_mode.is_draft_extend_v2()
        self._write(batch.out_cache_loc.numpy(), input_ids.numpy())
        counts = [1] * len(batch.rids) if is_step else batch.extend_seq_lens.tolist()
        for index, (rid, own) in enumerate(zip(batch.rids, positions.split(counts), strict=True)):
            tracked = node.of(rid)
            tracked.num_drafted += is_verified
            depth = int(own[0] - batch.seq_lens[index]) + 1 if is_step else 0
            # An input is the token after its position, so the first draft follows two more.
            for position in (own if is_verified else own[-1:]).tolist():
                tokens.append(tracked.drafts(position + 2 - depth, depth + 1)[depth])
        hidden = torch.zeros(len(tokens), self.config.hidden_size, dtype=torch.bfloat16)
        return LogitsProcessorOutput(one_hot_logits(tokens, self.config.vocab_size), hidden_states=hidden)

    def tokens_at(self, slots: Any) -> list[int]:
        """Or -1 where a slot's words do not agree."""
        [rows] = self.memory.read(slots)
        return [*map(int, np.where((rows == rows[:, :1]).all(1), rows[:, 0], -1))]

    def _write(self, slots: Any, tokens: Any) -> None:
        self.memory.write(slots, np.repeat(tokens[None, :, None], self.memory.width, 2).astype(np.int32))


EntryClass = type(DRAFTER, (Drafter,), {})
