"""Times and fails the copies of a connector that a case names, and follows what its stores have read.

Nothing is known of the connector. A copy belongs to the request that holds its blocks, or else to those that could
have asked for it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hybridcheck.session import Probe, TargetFault, Wrapper, after, before, events, wrap
from hybridcheck.simulator.transfers import Transfer
from hybridcheck.simulator.world import world

from ..layout import Layer
from ..memory import BatchRow
from ..node import Engine
from ..requests import Served
from .hazards import Hazards
from .steps import LOADED, Steps

REUSED = "late-store"
NULL = "null-block-stored"
OTHER_ADAPTER = "other-adapter"
UNLOADED = "unloaded-window"
MAX_IDLE_STORES = 8  # steps that begin to store one block, since tokens were last scheduled
# Of one request at one position. The steps are fewer than those after which any hang is reported.
MAX_LONE_PREEMPTIONS, MAX_LONE_STEPS = 3, 128


@dataclass(frozen=True)
class Place:
    """What a block was given out for."""

    tracked: Served
    layer: Layer
    end: int


class Copies(Probe[Engine]):
    needs = ("steps", "hazards")

    def applies(self) -> bool:
        return bool(self.config.connector)

    def attach(self) -> None:
        self._steps, self._hazards = self.node.needed(Steps), self.node.needed(Hazards)
        self._places: dict[int, Place] = {}  # by block
        self._stored: list[tuple[Place, str]] = []  # each with its hazard, if any
        self._stored_nulls: set[bytes] = set()  # what the null block held in each layer, when a store read it
        self._scheduled: list[Served] = []
        self._other_hazard_of, self._steps.hazard_of = self._steps.hazard_of, self._hazard_of
        self._loading: set[Served] = set()
        self._ended_loading: set[str] = set()  # requests that had ended when their load did
        self._stored_in_step: set[int] = set()
        self._idle_stores = Counter[int]()
        self._lone_preemptions = defaultdict[tuple[str, int], list[int]](list)  # the step of each
        before(self._steps.scheduler, "_preempt_request", self._count_lone_preemptions)
        after(self._steps.scheduler, "schedule", self._on_scheduled)
        after(self._steps.scheduler, "schedule", self._count_idle_stores)
        after(self._steps.scheduler, "_update_from_kv_xfer_finished", self._on_reports)
        wrap(self._steps.scheduler, "_update_from_kv_xfer_finished", self._name_second_report)

    def on_transfer(self, transfer: Transfer) -> bool:
        if transfer.kind == "network":
            return False
        is_load = transfer.kind == "to device"
        blocks = self._blocks_of(transfer, is_load)
        if is_load:
            self._hazards.mark([block for block in blocks if self._hazards.of([block]) == UNLOADED], "")
        else:
            self._stored_in_step.update(blocks)
        places = {block: self._places[block] for block in blocks if block in self._places}
        owners = [*dict.fromkeys(place.tracked for place in places.values())] or self._likely_owners(is_load)
        if not owners:
            return False
        self.node.schedule(transfer, owners[0].request, "prefetch" if is_load else None)
        assert self.node.connector
        if not self.node.connector.handles_failed_copies:
            transfer.failure = None
        transfer.listeners.append(partial(self._on_ended, owners, "load" if is_load else "offload"))
        if not is_load:
            transfer.on_read = partial(self._on_read, places, 0 in blocks)
        return True

    def after_forward(self, rows: Sequence[BatchRow]) -> None:
        self._scheduled = [row.tracked for row in rows]

    def _on_reports(self, kv_connector_output: Any) -> None:
        """What the load then overwrites would show under many signatures, or not at all."""
        self._loading -= {*map(self._steps.of, kv_connector_output.finished_recving or ())}
        for tracked in map(self._steps.of, kv_connector_output.finished_sending or ()):
            if tracked in self._loading and not self.node.is_held(tracked):
                message = (
                    f"request {tracked.name} is reported as sent, which frees its blocks, before its load has ended"
                )
                raise TargetFault("freed-while-loading", message)

    def _name_second_report(self, kv_connector_output: Any) -> Wrapper:
        """This crash has a signature of its own, so that accepting it hides no other report of an unknown request."""
        requests, loaded = self._steps.scheduler.requests, kv_connector_output.finished_recving or ()
        self._ended_loading |= {each for each in loaded if each in requests and requests[each].is_finished()}
        try:
            return (yield)
        except AssertionError:
            if sent := self._ended_loading.intersection(kv_connector_output.finished_sending or ()):
                name = self._steps.of(min(sent)).name
                message = f"request {name} is in finished_sending, but finished_recving has already freed it"
                raise TargetFault("sent-after-freed", message) from None
            raise

    def _on_scheduled(self) -> None:
        scheduler = self._steps.scheduler
        for block in self._hazards.renewed:  # the target of a copy, for one, is in no request's table
            self._places.pop(block, None)
        for tracked in self.node.requests.values():
            if tracked.upstream and self.node.is_held(tracked):
                if _awaits_load(tracked) and tracked.upstream.request_id not in scheduler.finished_recving_kv_req_ids:
                    self._loading.add(tracked)
                    self._mark_before_window(tracked)
                blocks = self._steps.blocks_of(tracked)
                for layer in self.node.layout.layers:
                    for column, block in enumerate(blocks[self._steps.groups[layer.name]], 1):
                        old = self._places.get(block)
                        # vLLM moves a request's unused draft states to later columns.
                        if block and (old is None or (old.tracked is tracked and old.layer is layer)):
                            self._places[block] = Place(tracked, layer, column * layer.block_tokens)

    def _mark_before_window(self, tracked: Served) -> None:
        """vLLM may give a load more blocks than its window needs, and it hashes them all once the load has ended."""
        for layer in self.node.layout.layers:
            if layer.window:
                num_before = max(0, tracked.upstream.num_computed_tokens + 1 - layer.window) // layer.block_tokens
                blocks = self._steps.blocks_of(tracked)[self._steps.groups[layer.name]][:num_before]
                self._hazards.mark(self._hazards.renewed.intersection(blocks), UNLOADED)

    def _count_idle_stores(self, result: Any) -> None:
        """This hang has a signature of its own, so that accepting it hides no other."""
        self._idle_stores.update(self._stored_in_step)
        self._stored_in_step.clear()
        if result.total_num_scheduled_tokens:
            self._idle_stores.clear()
        if max(self._idle_stores.values(), default=0) > MAX_IDLE_STORES:
            raise TargetFault("endless-stores", "nothing runs, and the connector stores one block over and over")

    def _count_lone_preemptions(self, request: Any) -> None:
        """Names the hang of a request that runs alone, and lacks room because a store pins blocks that it has left."""
        scheduler, tracked = self._steps.scheduler, self._steps.of(request.request_id)
        if scheduler.running:
            return
        pool, own = scheduler.kv_cache_manager.block_pool, set[int]().union(*self._steps.blocks_of(tracked))
        left = [block for block, place in self._places.items() if place.tracked is tracked and block not in own]
        if any(pool.blocks[block].ref_cnt for block in left):
            steps = self._lone_preemptions[request.request_id, request.num_computed_tokens]
            steps.append(world.step)
            if len(steps) > MAX_LONE_PREEMPTIONS and world.step - steps[0] > MAX_LONE_STEPS:
                message = f"request {tracked.name} is preempted over and over, while the connector pins its old blocks"
                raise TargetFault("pinned-window", message)

    def _blocks_of(self, transfer: Transfer, is_load: bool) -> list[int]:
        blocks = set[int]()
        for memory in self.node.memories:
            for piece in transfer.pieces:
                blocks |= memory.blocks_at(piece.target if is_load else piece.source, piece.size)
        return sorted(blocks)

    def _likely_owners(self, is_load: bool) -> list[Served]:
        running = [each for each in self.node.requests.values() if each.upstream]
        if not is_load:
            return self._scheduled
        return [each for each in running if _awaits_load(each)] or running

    def _on_read(self, places: dict[int, Place], has_null: bool) -> None:
        if has_null:
            self._stored_nulls.update(self._content(layer, 0) for layer in self.node.layout.layers)
        for block, place in places.items():
            self._stored.append((place, self._hazards.of([block]) if self._places.get(block) == place else REUSED))

    def _content(self, layer: Layer, block: int) -> bytes:
        return b"".join(array[block].tobytes() for array in self.node.memory.arrays[layer.name])

    def _on_ended(self, owners: list[Served], link: events.Link, is_ok: bool) -> None:
        for tracked in owners:
            self.emit(events.Moved(self.role, tracked.name, link, is_ok))

    def _hazard_of(self, row: BatchRow, layer: Layer | None) -> str:
        if not layer or row.tracked.route != LOADED:
            return self._other_hazard_of(row, layer)
        span = layer.window - 1 if layer.window else 1 if layer.is_recurrent else row.start
        first, last = (position // layer.block_tokens + 1 for position in (max(0, row.start - span), row.start - 1))
        blocks = row.tracked.blocks[self._steps.groups[layer.name]]
        for column in range(first, last + 1):
            if hazard := self._hazard_at(Place(row.tracked, layer, column * layer.block_tokens), blocks[column - 1]):
                self._hazards.mark([blocks[column - 1]], hazard)
        return self._other_hazard_of(row, layer)

    def _hazard_at(self, wanted: Place, block: int) -> str:
        """Of what has been loaded into that block."""
        if block and self._content(wanted.layer, block) in self._stored_nulls:
            return NULL
        stores = [(place.tracked.request.lora, own) for place, own in self._stored if _is_same(place, wanted)]
        return max((own if lora == wanted.tracked.request.lora else OTHER_ADAPTER for lora, own in stores), default="")


def _awaits_load(tracked: Served) -> bool:
    return bool(tracked.upstream.status.name == "WAITING_FOR_REMOTE_KVS")


def _is_same(one: Place, other: Place) -> bool:
    tokens: Any = [[*each.tracked.upstream.all_token_ids[: each.end]] for each in (one, other) if one.end == other.end]
    return one.layer == other.layer and bool(tokens) and tokens[0] == tokens[1]


PROBE = Copies
