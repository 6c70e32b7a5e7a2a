"""Scripted draft models below SGLang's own workers. Their KV for a position is the token that it was made from."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput

from hybridcheck.session import current_node, one_hot_logits
from hybridcheck.simulator.patching import do_nothing
from hybridcheck_reference.config import TORN

from ..memory import Paged, plain_pool
from ..options import DRAFTERS


class Drafter(torch.nn.Module):
    runner: Any  # which its attention backend sets
    lookahead_tokens: int  # from a position to the token that its KV is made from
    load_weights = do_nothing

    def __init__(self, config: Any, **options: object) -> None:
        super().__init__()
        self.config, current_node().drafter = config, self

    @cached_property
    def memory(self) -> Paged:
        return plain_pool(self.runner.token_to_kv_pool, (1, self.config.head_dim))

    def read(self, slots: Any) -> list[int]:
        """With TORN where a slot's words do not agree."""
        [rows] = self.memory.read(slots)
        return [*map(int, np.where((rows == rows[:, :1]).all(1), rows[:, 0], TORN))]

    def write(self, slots: torch.Tensor, tokens: torch.Tensor) -> None:
        self.memory.write(slots.numpy(), tokens.int()[None, :, None].expand(1, -1, self.memory.shape[1]).numpy())


class Eagle(Drafter):
    """It takes in the tokens that were accepted, and then drafts one in each forward pass."""

    lookahead_tokens = 1
    set_embed_and_head = do_nothing

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, forward_batch: Any, **options: object) -> Any:
        batch, drafts = forward_batch, list[int]()
        is_step, follows_verify = batch.forward_mode.is_decode(), batch.forward_mode.is_draft_extend_v2()
        self.write(batch.out_cache_loc, input_ids)
        counts = [1] * len(batch.rids) if is_step else batch.extend_seq_lens.tolist()
        for index, own in enumerate(torch.split(positions, counts)):
            tracked = current_node().of(batch.rids[index])
            tracked.num_drafted += follows_verify
            depth = int(own[0] - batch.seq_lens[index]) + 1 if is_step else 0
            for position in (own if follows_verify else own[-1:]).tolist():
                drafts.append(tracked.drafts(position + 2 - depth, depth + 1)[depth])
        hidden = torch.zeros(len(drafts), self.config.hidden_size, dtype=torch.bfloat16)
        return LogitsProcessorOutput(one_hot_logits(drafts, self.config.vocab_size), hidden_states=hidden)


class DFlash(Drafter):
    """It drafts a whole block at once. Its KV comes from the target's hidden states, which here are the tokens."""

    lookahead_tokens = 0
    candidate_selector = lilicorr = None
    set_block_size = do_nothing
    layers = property(lambda self: [SimpleNamespace(self_attn=self)])

    def project_target_hidden(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden

    def prepare_context_hidden_for_kv(self, layer: object, hidden: torch.Tensor) -> torch.Tensor:
        return hidden

    def write_context_kv(self, hidden_states: torch.Tensor, cache_loc: torch.Tensor, **more: Any) -> None:
        tokens = hidden_states[:, 0]
        if (counts := more.get("commit_lens")) is not None:
            is_kept = (torch.arange(len(tokens) // len(counts)) < counts[:, None]).ravel()
            tokens, cache_loc = tokens[is_kept], cache_loc[is_kept]
        self.write(cache_loc, tokens)

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, forward_batch: Any, **options: object) -> Any:
        node, rows, drafts = current_node(), forward_batch.req_pool_indices.tolist(), list[int]()
        self.write(forward_batch.out_cache_loc, input_ids)
        rids = {req.kv.req_pool_idx: req.rid for req in node.scheduler.running_batch.reqs}
        for row, own in zip(rows, positions.view(len(rows), -1).tolist(), strict=True):
            tracked = node.of(rids[row])
            drafts += [0, *tracked.drafts(own[0] + 1, len(own) - 1)]
            tracked.num_drafted += 1
        return LogitsProcessorOutput(None, hidden_states=torch.tensor(drafts)[:, None])


EntryClass = [type(DRAFTERS["EAGLE"], (Eagle,), {}), type(DRAFTERS["DFLASH"], (DFlash,), {})]
