"""Blocks that vLLM was seen to put at risk, followed through each copy.

A hazard is no finding. It names one, if a cell of that block then is wrong, so that accepting it hides no other.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from hybridcheck.session import Probe, TargetFault, Wrapper, after, before, wrap
from hybridcheck.simulator.world import world

from ..layout import Layer
from ..memory import BatchRow
from ..node import Engine
from ..requests import Served
from .steps import Steps

CHAINED = "copy-of-a-copy"
UNSCHEDULED = "keyed-and-never-run"
OVERWRITING = "checkpoint-over-live-state"
STEPPED_BACK = "window-of-repeated-token"
UNCUT_PROMPT = "uncut-short-prompt"
UNCUT_STATE = "uncut-state"
PADDED = "padded-first-token"
MAX_REFUSALS = 50  # in a row, of a request's blocks while nothing could make room


class Hazards(Probe[Engine]):
    needs = ("steps",)

    def attach(self) -> None:
        self._steps = steps = self.node.needed(Steps)
        self._blocks: dict[int, str] = {}
        self._served: set[Served] = set()  # with blocks, in the step that is being scheduled
        self._refusals = Counter[Served]()
        self._pool = steps.scheduler.kv_cache_manager.block_pool
        self.renewed: set[int] = set()  # for that step
        steps.hazard_of = self._of_row
        after(self._pool, "get_new_blocks", self._renew)
        wrap(steps.scheduler.kv_cache_manager, "allocate_slots", self._allocate)
        before(steps.scheduler, "_preempt_request", self._on_preempted)
        before(self.node.core.model_executor, "execute_model", self._follow_copies)

    def of(self, blocks: Iterable[int]) -> str:
        return next(filter(None, map(self._blocks.get, blocks)), "") if self._blocks else ""

    def mark(self, blocks: Iterable[int], hazard: str) -> None:
        """With none, they are sound again."""
        for block in filter(None, blocks):
            if hazard:
                self._blocks[block] = hazard
            else:
                self._blocks.pop(block, None)

    def before_forward(self, rows: Sequence[BatchRow]) -> None:
        """A chunk that is cut by shorter blocks than a state's can begin inside that block, and run past its end.

        The block is then cached with the state from where that chunk began.
        """
        shortest = min(layer.block_tokens for layer in self.node.layout.layers)
        for row in rows:
            for layer, plan in zip(self.node.layout.recurrent, row.states, strict=True):
                column, offset = divmod(row.start, layer.block_tokens)
                num_left = layer.block_tokens - offset
                is_past_end = len(row.inputs) - row.num_candidates >= num_left and num_left not in plan.keeps
                if offset and is_past_end and shortest < layer.block_tokens:
                    self.mark([row.tracked.blocks[self._steps.groups[layer.name]][column]], UNCUT_STATE)

    def _of_row(self, row: BatchRow, layer: Layer | None) -> str:
        if not layer:
            live = len(row.inputs) - row.num_candidates + 1  # a state that has taken in fewer is a checkpoint
            if any(live not in plan.keeps for plan in row.states):
                return PADDED
            kept = ((taken, place, plan) for plan in row.states for taken, place in plan.keeps.items())
            return OVERWRITING if any(taken < live and place == plan.keeps[live] for taken, place, plan in kept) else ""
        if layer.window and row.tracked.arrived == row.start + 1:
            column, offset = divmod(row.start + 1 - layer.window, layer.block_tokens)
            if column >= 0 and offset + 1 == layer.block_tokens and not row.tables[layer.name][column]:
                return STEPPED_BACK
        is_short = len(row.tracked.request.prompt) < self.config.lookahead_tokens
        if layer.is_recurrent and is_short and row.tracked.arrived == row.start + 1:
            return UNCUT_PROMPT
        first_read = max(0, row.start + 1 - layer.window) // layer.block_tokens if layer.window else 0
        return self.of(row.tracked.blocks[self._steps.groups[layer.name]][first_read:])

    def _renew(self, result: list[Any]) -> None:
        self.mark(blocks := [block.block_id for block in result], "")
        self.renewed.update(blocks)

    def _allocate(self, request: Any, num_new_computed_tokens: int, reserved_blocks: int) -> Wrapper:
        tracked, blocks = self._steps.of(request.request_id), (yield)
        if blocks is not None:
            self._served.add(tracked)
        stall = None if blocks is not None else self._stall(request, num_new_computed_tokens, reserved_blocks)
        self._refusals[tracked] = self._refusals[tracked] + 1 if stall else 0
        if stall and self._refusals[tracked] > MAX_REFUSALS:
            raise stall
        return blocks

    def _stall(self, request: Any, num_hit_tokens: int, reserved_blocks: int) -> TargetFault | None:
        """Each of these hangs has a signature of its own, so that accepting it hides no other."""
        size, is_empty = self.config.block_size, self._pool.get_num_free_blocks() == len(self._pool.blocks) - 1
        if is_empty and reserved_blocks:
            return TargetFault("own-reservation", "every block is free, and a request waits for its own reservation")
        if is_empty and num_hit_tokens % size:
            return TargetFault("no-room-for-hit", "every block is free, and that is too few to copy a partial hit")
        scheduler = self._steps.scheduler
        awaits_decode = self.role == "prefill" and any(each.is_finished() for each in scheduler.requests.values())
        is_at_rest = not (scheduler.running or world.is_busy or awaits_decode)
        if is_at_rest and request.num_computed_tokens % size:
            return TargetFault(
                "unreserved-copy", "nothing runs, and a loaded request has no room to copy its last block"
            )
        if is_at_rest and request.num_computed_tokens and self.config.windowed:
            return TargetFault("unreserved-window", "nothing runs, and a loaded request has no room for its window")
        if is_at_rest and not request.num_computed_tokens and scheduler.finished_recving_kv_req_ids:
            return TargetFault("blocked-loads", "nothing runs, and ended loads wait behind a request that has no room")
        return None

    def _on_preempted(self, request: Any) -> None:
        if (tracked := self._steps.of(request.request_id)) in self._served:
            for layer in self.node.layout.layers:
                blocks = self._steps.blocks_of(tracked)[self._steps.groups[layer.name]]
                self.mark(blocks[request.num_computed_tokens // layer.block_tokens :], UNSCHEDULED)

    def _follow_copies(self, scheduler_output: Any) -> None:
        copies = scheduler_output.kv_cache_block_copies or ()
        targets = {target for _, target in copies}
        for source, target in copies:
            self.mark([target], CHAINED if source in targets else self.of([source]))
        self._served, self.renewed = set(), set()


PROBE = Hazards
