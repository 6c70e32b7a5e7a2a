"""The witness in place of the layers of LightLLM's model, and a script in place of its draft model's."""

from typing import Any, NamedTuple

import numpy as np
import torch
from lightllm.common.basemodel.batch_objs import ModelOutput

from hybridcheck.session import Node, Row, TargetFault, Undrivable, Witness, Words, one_hot_logits
from hybridcheck.simulator.collectives import Group
from hybridcheck.simulator.world import Process, world
from hybridcheck_reference.config import UNWRITTEN

from .pools import Pools, Shard
from .storage import Managers, States


class Span(NamedTuple):
    """One request's part of a batch."""

    row: int
    start: int
    end: int
    offset: int  # of its first token in the batch


class BatchRow(Row):
    """What it writes is gathered in `written`, for all ranks to copy in at once."""

    def __init__(self, config: Any, pools: Pools, span: Span, inputs: Any, num_candidates: int, written: Words) -> None:
        super().__init__(config, span.start, inputs, num_candidates)
        self.span, self._pools, self._written = span, pools, written

    def read(self, component: str, positions: Any) -> Words:
        first = positions[0] if len(positions) else 0
        return self._pools.read_kv(self.span.row, first, first + len(positions))

    def write(self, component: str, positions: Any, rows: Words) -> None:
        self._written[:, self.span.offset : self.span.offset + len(positions)] = rows


class Model:
    """One for all the ranks that serve a request. Their forward passes meet, and the first does the work of all."""

    def __init__(self, node: Node[Any], group: tuple[int, ...]) -> None:
        self._node: Any = node
        self._group = Group(group)
        self.witness, self._num_drafts = Witness(node.config), node.config.mtp_step
        self._ranks: dict[int, tuple[Process, Shard]] = {}
        self._depth = 0  # of the drafts since the last forward pass

    def add_rank(self, rank: int, process: Process, backend: Any) -> Shard:
        storage, rows = (States if self._node.shape.has_states else Managers)(backend), backend.model.req_manager
        self._ranks[rank] = process, Shard(storage, rows, self.witness.layout, self._num_drafts, len(self._group))
        if len(self._ranks) == len(self._group):
            self.pools = Pools([self._ranks[each][1] for each in self._group], self.witness.layout)
        return self._ranks[rank][1]

    def forward(self, batch: Any, *arguments: object, **keywords: object) -> Any:
        batch.to_cuda()
        member = world.process.member
        batches = member.meet("a forward pass", self._group, batch)
        tokens = self._run([*batches.values()]) if member.rank == self._group[0] else None
        return self._output(member.meet("a forward pass's end", self._group, tokens)[self._group[0]])

    def forward_draft(self, batch: Any, *arguments: object, **keywords: object) -> Any:
        """Its layer of KV is written with the others, since the witness's does not depend on the next token."""
        member, tokens = world.process.member, [0] * len(batch.b_req_idx)
        if member.rank == self._group[0] and not batch.is_prefill:
            rows = zip(batch.b_req_idx.tolist(), batch.b_seq_len.tolist(), strict=False)
            tokens = [self._node.draft(row, end + 1, self._depth) for row, end in rows]
            self._depth += 1
        return self._output(member.meet("a draft", self._group, tokens)[self._group[0]])

    def _output(self, tokens: list[int]) -> Any:
        output = ModelOutput(one_hot_logits(tokens))
        if collector := getattr(output, "mtp_collector", None):  # some branches pick rows of the hidden states
            collector.spec_hidden = torch.zeros(len(tokens), 1)
        return output

    def _run(self, batches: list[Any]) -> list[int]:
        ranks, first, layout = [self._ranks[rank] for rank in self._group], batches[0], self.witness.layout
        spans, *others = (self._enter(batch, shard) for batch, (_, shard) in zip(batches, ranks, strict=True))
        if any(other != spans for other in others):
            raise TargetFault("ranks-disagree", "the ranks were given different batches")
        written = np.full((layout.kv_layers, first.mem_indexes.shape[0], layout.kv_words), UNWRITTEN, np.int32)
        padding = len(ranks[0][1].table) - 1
        rows = {each: self._row(first, each, written) for each in spans if each.row != padding}
        if rows:
            self._node.before_forward([*rows.values()])
        tokens, self._depth = [], 0
        for each in spans:
            tokens += self._compute(first, rows[each]) if each in rows else self._pad(first, each)
        share = layout.kv_words // len(ranks)
        for index, (batch, (process, shard)) in enumerate(zip(batches, ranks, strict=True)):
            with process:
                shard.write_kv(batch.mem_indexes, written[..., index * share : (index + 1) * share])
        return tokens

    def _enter(self, batch: Any, shard: Shard) -> list[Span]:
        """Like the real model, it enters the new slots in the request table, or with paged KV finds them there."""
        rows, ends = batch.b_req_idx.tolist(), batch.b_seq_len.tolist()
        if self._node.shape.is_paged:
            starts = batch.b_ready_cache_len.tolist() if batch.is_prefill else [end - 1 for end in ends]
            gathered = [np.empty(0, np.int32), *map(shard.slots, rows, starts, ends)]
            batch.mem_indexes = torch.from_numpy(np.concatenate(gathered))
        slots = shard.checked(batch.mem_indexes.numpy(), "a batch")
        if batch.is_prefill:
            columns = rows, batch.b_ready_cache_len.tolist(), ends, batch.b_prefill_start_loc.tolist()
            is_sound = len({*map(len, columns)}) == 1 and len(batch.input_ids) == len(slots)
            spans = [*map(Span, *columns)]
        else:
            size = self._num_drafts + 1
            offsets = range(0, min(len(rows), len(ends)), size)
            spans = [Span(rows[at], ends[at] - 1, ends[at] - 1 + size, at) for at in offsets]
            expected = [(each.row, each.start + 1 + index, index) for each in spans for index in range(size)]
            given = [*zip(rows, ends, batch.b_mtp_index.tolist(), strict=False)]
            is_sound = expected == given
            if not is_sound and len(given) == len(slots) and _has_fewer_drafts(given, size):
                raise Undrivable(f"a request is run with fewer than its {size - 1} drafts", part="mtp")
        offset = 0
        for each in spans:
            new = slots[offset : offset + each.end - each.start]
            if not (is_sound := is_sound and each.offset == offset and len(new) == each.end - each.start > 0):
                break
            if not (0 <= each.row < len(shard.table) and 0 <= each.start < each.end <= shard.table.shape[1]):
                raise TargetFault("row-out-of-range", f"a batch runs [{each.start}, {each.end}) in a row {each.row}")
            shard.table[each.row, each.start : each.end], offset = new, offset + len(new)
        if not is_sound or offset != len(slots):
            raise TargetFault("batch", "the rows, lengths, offsets and slots of a batch do not agree with each other")
        _check_bounds(batch, spans)
        return spans

    def _row(self, batch: Any, span: Span, written: Words) -> BatchRow:
        if batch.input_ids is None:
            tokens = self.pools.shards[0].next_tokens[span.row, : span.end - span.start]
        else:
            tokens = batch.input_ids.numpy()[span.offset :][: span.end - span.start]
        if len(tokens) != span.end - span.start:
            raise TargetFault("batch", f"row {span.row} has {len(tokens)} tokens for {span.end - span.start} slots")
        return BatchRow(self._node.config, self.pools, span, tokens, 1 if batch.is_prefill else len(tokens), written)

    def _compute(self, batch: Any, row: BatchRow) -> list[int]:
        self.witness.run(row, self.pools.read_state(row.span.row, not batch.is_prefill))
        self.pools.write_state(row.span.row, row.columns, row.matrices)
        return row.tokens

    def _pad(self, batch: Any, span: Span) -> list[int]:
        """It writes too, so that padding in the wrong place does harm."""
        for shard in self.pools.shards:
            shard.poison_state(span.row, UNWRITTEN)
        return [0] * (1 if batch.is_prefill else span.end - span.start)


def _has_fewer_drafts(rows: list[tuple[int, int, int]], size: int) -> bool:
    """Whether a decode batch is sound but for that. A row has a request, a length and the index of a draft."""
    firsts = [row for row, _, index in rows if index == 0]
    for previous, (row, end, index) in zip([None, *rows], rows, strict=False):
        if index >= size or (index and previous != (row, end - 1, index - 1)):
            return False
    return len(firsts) == len(set(firsts))


def _check_bounds(batch: Any, spans: list[Span]) -> None:
    """The attention kernels size their grids and tables by these. Not every version has all of them."""
    if not spans:  # an idle replica's, on some branches
        return
    least = {
        "batch_size": len(batch.b_req_idx),
        "max_q_seq_len": max(each.end - each.start for each in spans) if batch.is_prefill else 1,
        "max_kv_seq_len": max(each.end for each in spans),
        "max_cache_len": max(each.start for each in spans) if batch.is_prefill else 0,
    }
    for name, needed in least.items():
        if (given := getattr(batch, name, None)) is not None and given < needed:
            raise TargetFault("batch", f"a batch has a {name} of {given}, where its requests need {needed}")
    for name in ("b_mtp_index", "b_is_decode_req", "b_prefill_has_output_cpu"):
        if (column := getattr(batch, name, None)) is not None and len(column) < len(batch.b_req_idx):
            raise TargetFault("batch", f"a batch of {len(batch.b_req_idx)} rows has {len(column)} in its {name}")
