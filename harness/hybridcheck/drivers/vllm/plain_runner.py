"""Scheduler depth: in place of vLLM's worker, this follows its runners' rules for block tables and state copies."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hybridcheck.core.errors import TargetFault
from hybridcheck.drivers.vllm.forward import Forward
from hybridcheck.drivers.vllm.layout import WORD_BYTES, Layer, Layout
from hybridcheck.drivers.vllm.memory import Memory, Place, Row, StatePlan
from hybridcheck.drivers.vllm.options import UNBUILT, attention_layer, known, recurrent_layer
from hybridcheck.drivers.vllm.source import their
from hybridcheck_reference.config import UNWRITTEN


class Unbuilt(torch.nn.Module):
    """vLLM looks at a model's methods, though it builds none at this depth."""

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


their.ModelRegistry.register_model(UNBUILT, Unbuilt)


@dataclass
class Running:
    tokens: list[int]  # those that are sure
    tables: list[list[int]]  # by group
    computed: int
    last_end: int  # of its last step, drafts included. That step's live state was in the column of this token
    num_kept: int = 1
    drafts: list[int] = field(default_factory=list)


class PlainRunner:
    supported_tasks = ("generate",)

    def __init__(self, layout: Layout, vllm_config: Any) -> None:
        self.layout, self.forward, self._vllm_config = layout, Forward(layout), vllm_config
        self.max_concurrent_batches = 1 + layout.config.overlap_schedule
        self.admitted: dict[str, list[int]] = {}  # the tokens of each request that the next step admits
        self._running: dict[str, Running] = {}
        self._drafted: Any = None
        self._connector: Any = None

    def __getattr__(self, name: str) -> Any:
        """The rest of an executor's calls are about a GPU."""
        return lambda *_, **__: None

    def get_kv_cache_specs(self) -> list[dict[str, Any]]:
        layout = self.layout
        attending = {layer.name: attention_layer(layout, layer) for layer in layout.attending}
        return [attending | {layer.name: recurrent_layer(layout) for layer in layout.recurrent}]

    get_kv_cache_layer_configs = get_kv_cache_specs

    def determine_available_memory(self) -> list[int]:
        return [1 << 40]

    def get_supported_kv_cache_layouts(self) -> list[list[str]]:
        return [["LBHNC"]]

    def initialize_from_config(self, configs: list[Any]) -> None:
        self.cache_config, layout = configs[0], self.layout
        self._groups = {
            name: index for index, each in enumerate(configs[0].kv_cache_groups) for name in each.layer_names
        }
        self._pages = pages = np.full((configs[0].num_blocks, layout.page_words), UNWRITTEN, np.int32)
        arrays = {each.name: (pages.reshape(len(pages), each.block_tokens, -1),) for each in layout.attending}
        conv, ssm = layout.state_shapes
        convs, ssms = np.split(pages, [conv[0] * conv[1]], 1)
        states = {each.name: (convs.reshape(-1, *conv), ssms[:, None, : ssm[1]]) for each in layout.recurrent}
        self.memory = Memory(layout, {**arrays, **states})
        if layout.config.host_pages:
            their.ensure_kv_transfer_initialized(self._vllm_config, configs[0])
            raw = torch.from_numpy(pages)
            caches = {each.name: raw.view(len(pages), 1, each.block_tokens, -1) for each in layout.attending}
            whole = raw.view(torch.int8).view(len(pages), 1, 1, layout.page_words * WORD_BYTES)
            self._connector = their.ActiveKVConnector(
                self._vllm_config, caches | {each.name: whole for each in layout.recurrent}
            )

    def take_draft_token_ids(self) -> Any:
        return self._drafted

    def execute_model(self, scheduled: Any) -> Any:
        try:
            self._update(scheduled)
            rows = [self._row(rid, count, scheduled) for rid, count in scheduled.num_scheduled_tokens.items()]
        except LookupError as error:
            raise TargetFault("batch", f"a step names a request or a block that it was not given: {error!r}") from error
        if self._connector:
            self._connector.pre_forward(scheduled)
        self.forward.run(rows)
        rids, sampled = [row.rid for row in rows], [self._sample(row) for row in rows]
        self._drafted = their.DraftTokenIds(rids, [self._running[rid].drafts[:] for rid in rids])
        output = known(
            their.ModelRunnerOutput,
            req_ids=rids,
            req_id_to_index={rid: index for index, rid in enumerate(rids)},
            sampled_token_ids=sampled,
            prompt_logprobs_dict={},
        )
        if self._connector:
            self._connector.finish_forward()
            output["kv_connector_output"] = self._connector.post_forward(scheduled.finished_req_ids)
        return their.ModelRunnerOutput(**output)

    def _update(self, scheduled: Any) -> None:
        for rid in scheduled.finished_req_ids:
            self._running.pop(rid, None)
        for new in scheduled.scheduled_new_reqs:
            self._admit(new.req_id, new.block_ids, new.num_computed_tokens)
        cached = scheduled.scheduled_cached_reqs
        for rid, blocks, computed in zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True):
            if rid in getattr(cached, "resumed_req_ids", ()):  # before 0.34
                self._admit(rid, blocks, computed)
            elif blocks:
                for table, more in zip(self._running[rid].tables, blocks, strict=True):
                    table += more
        if zeroed := getattr(scheduled, "new_block_ids_to_zero", None):
            self._pages[zeroed] = 0
        if copies := getattr(scheduled, "kv_cache_block_copies", None):
            sources, targets = np.array(copies).T
            self._pages[targets] = self._pages[sources]

    def _admit(self, rid: str, tables: Any, computed: int) -> None:
        self._running[rid] = Running(self.admitted[rid], [[*table] for table in tables], computed, computed)

    def _row(self, rid: str, count: int, scheduled: Any) -> Row:
        """Under async scheduling the drafts that it is given are placeholders for its own."""
        running, drafts = self._running[rid], scheduled.scheduled_spec_decode_tokens.get(rid, [])
        if self.layout.config.overlap_schedule:
            drafts = [*running.drafts, *[-1] * len(drafts)][: len(drafts)]
        start, end = running.computed, running.computed + count
        if len(inputs := [*running.tokens[start : end - len(drafts)], *drafts]) != count or count == len(drafts):
            raise TargetFault("batch", f"a step runs a request up to {end}, and its tokens do not reach that far")
        tables = {each.name: np.array(running.tables[self._groups[each.name]]) for each in self.layout.attending}
        positions, slots = np.arange(start, end), {}
        for each in self.layout.attending:
            columns, offsets = np.divmod(positions, each.block_tokens)
            slots[each.name] = tables[each.name][columns] * each.block_tokens + offsets
        states = [self._plan(running, each, count, len(drafts)) for each in self.layout.recurrent]
        running.last_end = end
        return Row(self.memory, rid, start, np.array(inputs, np.int64), 1 + len(drafts), tables, slots, states)

    def _plan(self, running: Running, layer: Layer, count: int, num_drafts: int) -> StatePlan:
        """The live state is in the column of the step's last token, and each draft's in one more."""
        table, start, size = running.tables[self._groups[layer.name]], running.computed, layer.block_tokens
        column, before, skip = (start + count - 1) // size, (running.last_end - 1) // size, running.num_kept - 1
        if start and before != column:
            self._pages[table[column]], skip = self._pages[table[before + skip]], 0
        blocks = {count - num_drafts + depth: table[column + depth] for depth in range(num_drafts + 1)}
        if (alignment := self.layout.config.prefill_checkpoint_alignment) and count - num_drafts > 1:
            hashed, aligned = self.cache_config.hash_block_size, self.cache_config.cache_hit_alignment_tokens
            [offset], [place] = their.compute_mamba_prefill_checkpoints(
                [start + count], [count], hashed, size, alignment, aligned, self._vllm_config.num_hash_lookahead_tokens
            )
            blocks |= {offset: table[place]} if offset and table[place] else {}
        source = Place(table[column + skip], 0, table[column + skip]) if start else None
        return StatePlan(source, {taken: Place(block, 0, block) for taken, block in blocks.items()})

    def _sample(self, row: Row) -> list[int]:
        running, sure = self._running[row.rid], row.end - row.num_kept + 1
        running.computed, running.num_kept, running.drafts = row.end, row.num_kept, []
        for layer in self.layout.recurrent:  # where the accepted drafts end a block, that state goes there
            table, size = running.tables[self._groups[layer.name]], layer.block_tokens
            if (edge := row.end - row.end % size) >= sure:
                self._pages[table[edge // size - 1]] = self._pages[table[(running.last_end - 1) // size + edge - sure]]
        if sure < len(running.tokens):
            return []
        running.tokens += row.tokens[: row.num_kept]
        if self.layout.config.mtp_step and self.forward.watcher:
            running.drafts = self.forward.watcher.draft(row.rid, len(running.tokens))
        return row.tokens[: row.num_kept]
