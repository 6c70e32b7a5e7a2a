"""The witness in place of the layers of LightLLM's model, and a script in place of its draft model's."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from hybridcheck.core.errors import TargetFault, Undrivable
from hybridcheck.drivers.lightllm.pools import Pools, Shard, Words
from hybridcheck.session.witness import PoolWitness
from hybridcheck.simulator.threads import Process, world
from hybridcheck_reference.config import UNWRITTEN, Config
from hybridcheck_reference.weights import VOCAB_SIZE


@dataclass
class Forward:
    """One request's part of a batch."""

    row: int
    start: int
    end: int
    offset: int  # of its first token in the batch
    logits: Words | None = None  # of its candidates, and none if the row is padding


class Watcher(Protocol):
    def before_forward(self, forwards: list[Forward]) -> None: ...

    def draft(self, row: int, position: int, depth: int) -> int: ...


class Model:
    """One for all the ranks that serve a request. Their forward passes meet, and the first does the work of all."""

    def __init__(self, output_class: type, config: Config, group: tuple[int, ...], watcher: Watcher | None) -> None:
        """Without a watcher, all that these ranks are given is padding."""
        self._output_class, self._group, self._watcher = output_class, group, watcher
        self.witness, self._num_drafts = PoolWitness(config), config.mtp_step
        self._ranks: dict[int, tuple[Process, Shard]] = {}
        self._depth = 0  # of the drafts since the last forward pass

    def add_rank(self, rank: int, process: Process, model: Any) -> Shard:
        self._ranks[rank] = process, Shard(model, self.witness.layout, self._num_drafts, len(self._group))
        if len(self._ranks) == len(self._group):
            self.pools = Pools([self._ranks[each][1] for each in self._group], self.witness.layout)
        return self._ranks[rank][1]

    def forward(self, batch: Any, *arguments: object, **keywords: object) -> Any:
        batch.to_cuda()
        member = world.task.process.callbacks["member"]
        batches = member.meet("a forward pass", self._group, batch)
        tokens = self._run([*batches.values()]) if member.rank == self._group[0] else None
        return self._output(member.meet("a forward pass's end", self._group, tokens)[self._group[0]])

    def forward_draft(self, batch: Any, *arguments: object, **keywords: object) -> Any:
        """Its layer of KV is written with the others, since the witness's does not depend on the next token."""
        member, tokens = world.task.process.callbacks["member"], [0] * len(batch.b_req_idx)
        if member.rank == self._group[0] and self._watcher and not batch.is_prefill:
            rows = zip(batch.b_req_idx.tolist(), batch.b_seq_len.tolist(), strict=False)
            tokens = [self._watcher.draft(row, end + 1, self._depth) for row, end in rows]
            self._depth += 1
        return self._output(member.meet("a draft", self._group, tokens)[self._group[0]])

    def _output(self, tokens: list[int]) -> Any:
        logits = np.zeros((len(tokens), VOCAB_SIZE), np.float32)
        for row, token in zip(logits, tokens, strict=True):
            row[token] = 1
        output = self._output_class(torch.from_numpy(logits))
        if collector := getattr(output, "mtp_collector", None):  # some branches pick rows of the hidden states
            collector.spec_hidden = torch.zeros(len(tokens), 1)
        return output

    def _run(self, batches: list[Any]) -> list[int]:
        ranks, first, layout = [self._ranks[rank] for rank in self._group], batches[0], self.witness.layout
        forwards, *others = (self._enter(batch, shard) for batch, (_, shard) in zip(batches, ranks, strict=True))
        if any(other != forwards for other in others):
            raise TargetFault("ranks-disagree", "the ranks were given different batches")
        real = [each for each in forwards if each.row != len(ranks[0][1].table) - 1]  # the last row is for padding
        if self._watcher:
            self._watcher.before_forward(real)
        written = np.full((layout.kv_layers, first.mem_indexes.shape[0], layout.kv_words), UNWRITTEN, np.int32)
        tokens, self._depth = [], 0
        for each in forwards:
            tokens += self._compute(first, each, written) if each in real else self._pad(first, each)
        share = layout.kv_words // len(ranks)
        for index, (batch, (process, shard)) in enumerate(zip(batches, ranks, strict=True)):
            with process:
                shard.write_kv(batch.mem_indexes, written[..., index * share : (index + 1) * share])
        return tokens

    def _enter(self, batch: Any, shard: Shard) -> list[Forward]:
        """Like the real model, it enters the new slots in the request table."""
        rows, ends = batch.b_req_idx.tolist(), batch.b_seq_len.tolist()
        slots = shard.checked(batch.mem_indexes.numpy(), "a batch")
        if batch.is_prefill:
            columns = rows, batch.b_ready_cache_len.tolist(), ends, batch.b_prefill_start_loc.tolist()
            is_sound = len({*map(len, columns)}) == 1 and len(batch.input_ids) == len(slots)
            forwards = [*map(Forward, *columns)]
        else:
            size = self._num_drafts + 1
            offsets = range(0, min(len(rows), len(ends)), size)
            forwards = [Forward(rows[at], ends[at] - 1, ends[at] - 1 + size, at) for at in offsets]
            due = [(each.row, each.start + 1 + index, index) for each in forwards for index in range(size)]
            given = [*zip(rows, ends, batch.b_mtp_index.tolist(), strict=False)]
            is_sound = due == given
            if not is_sound and len(given) == len(slots) and _has_fewer_drafts(given, size):
                raise Undrivable(f"a request is run with fewer than its {size - 1} drafts", part="mtp")
        offset = 0
        for each in forwards:
            new = slots[offset : offset + each.end - each.start]
            if not (is_sound := is_sound and each.offset == offset and len(new) == each.end - each.start > 0):
                break
            if not (0 <= each.row < len(shard.table) and 0 <= each.start < each.end <= shard.table.shape[1]):
                raise TargetFault("row-out-of-range", f"a batch runs [{each.start}, {each.end}) in a row {each.row}")
            shard.table[each.row, each.start : each.end], offset = new, offset + len(new)
        if not is_sound or offset != len(slots):
            raise TargetFault("batch", "the rows, lengths, offsets and slots of a batch do not agree with each other")
        _check_bounds(batch, forwards)
        return forwards

    def _compute(self, batch: Any, forward: Forward, written: Words) -> list[int]:
        row, start, count = forward.row, forward.start, forward.end - forward.start
        new = slice(forward.offset, forward.offset + count)
        tokens = (
            self.pools.shards[0].next_tokens[row, :count] if batch.input_ids is None else batch.input_ids.numpy()[new]
        )
        if len(tokens) != count:
            raise TargetFault("batch", f"row {row} has {len(tokens)} tokens for {count} slots")
        kv = np.concatenate([self.pools.read_kv(row, 0, start), written[:, new]], 1)
        state = self.pools.read_state(row, not batch.is_prefill)
        output = self.witness.run(tokens, kv, state, 1 if batch.is_prefill else count)
        assert output.recurrent
        self.pools.write_state(row, *output.recurrent)
        written[:, new], forward.logits = kv[:, start:], output.logits
        return output.tokens

    def _pad(self, batch: Any, forward: Forward) -> list[int]:
        """It writes too, so that padding in the wrong place does harm."""
        for shard in self.pools.shards:
            shard.poison_state(forward.row, UNWRITTEN)
        return [0] * (1 if batch.is_prefill else forward.end - forward.start)


def _has_fewer_drafts(rows: list[tuple[int, int, int]], size: int) -> bool:
    """Whether a decode batch is sound but for that. A row has a request, a length and the index of a draft."""
    firsts = [row for row, _, index in rows if index == 0]
    for previous, (row, end, index) in zip([None, *rows], rows, strict=False):
        if index >= size or (index and previous != (row, end - 1, index - 1)):
            return False
    return len(firsts) == len(set(firsts))


def _check_bounds(batch: Any, forwards: list[Forward]) -> None:
    """The attention kernels size their grids and tables by these. Not every version has all of them."""
    if not forwards:  # an idle replica's, on some branches
        return
    least = {
        "batch_size": len(batch.b_req_idx),
        "max_q_seq_len": max(each.end - each.start for each in forwards) if batch.is_prefill else 1,
        "max_kv_seq_len": max(each.end for each in forwards),
        "max_cache_len": max(each.start for each in forwards) if batch.is_prefill else 0,
    }
    for name, needed in least.items():
        if (given := getattr(batch, name, None)) is not None and given < needed:
            raise TargetFault("batch", f"a batch has a {name} of {given}, where its requests need {needed}")
    for name in ("b_mtp_index", "b_is_decode_req", "b_prefill_has_output_cpu"):
        if (column := getattr(batch, name, None)) is not None and len(column) < len(batch.b_req_idx):
            raise TargetFault("batch", f"a batch of {len(batch.b_req_idx)} rows has {len(column)} in its {name}")
