"""Tells whose each PD transfer is, and which of the decode node's pages it fills."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

from hybridcheck.session import Probe, TargetFault, Wrapper, after, before, events, wrap
from hybridcheck.simulator.transfers import Transfer
from hybridcheck.simulator.world import world

from ..memory import BatchRow
from ..metadata import metadata_of
from ..node import Engine
from ..requests import Served, number_of
from .hazards import Hazards
from .steps import Steps

MOONCAKE = "vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector"
UNSAVED = "half-saved-block"
MAX_WAIT_SECONDS = 600  # which is longer than any of NIXL's timeouts


class Handoffs(Probe[Engine]):
    needs = ("steps", "hazards")

    def applies(self) -> bool:
        return self.role != "main"

    def attach(self) -> None:
        self._steps = self.node.needed(Steps)
        self._pages: dict[int, list[int]] = {}  # by request, where those of the full group begin
        self._receivers: dict[int, int] = {}  # by block, the request that has last asked for it
        self._asked_with: dict[int, list[Served]] = {}  # those that fail if that request's transfer does
        self._hopeless: dict[Served, float] = {}  # since when each has waited for a write that cannot come
        self._failed: set[Served] = set()  # on any rank, whatever the others have received
        self.unsaved: set[int] = set()  # blocks that have been written since they were copied to NIXL's host buffer
        before(self.node.worker, "execute_model", self._on_step)
        if self.role == "prefill" and self.config.kv_buffer_device == "cpu":  # a load may write a new block
            after(self._steps.scheduler, "schedule", lambda: self.unsaved.update(self.node.needed(Hazards).renewed))
        if self.role == "decode" and (self.config.pd_connector, self.config.mooncake_mode) == ("mooncake", "layerwise"):
            self._dropped: list[Served] = []  # whose pulls shared a message with an empty one, whose answer raised
            wrap(import_module(MOONCAKE).MooncakeConnectorWorker, "process_pulling_result", self._read_answer)
            before(self._steps.scheduler, "update_from_output", self._check_dropped)

    def after_forward(self, rows: Sequence[BatchRow]) -> None:
        if self.role == "prefill" and self.config.kv_buffer_device == "cpu":
            self.unsaved |= {block for row in rows for block in row.written_blocks()} - self._saved

    def on_transfer(self, transfer: Transfer) -> bool:
        if transfer.kind != "network":
            return False
        receiver = self.node.deployment.nodes[1].needed(Handoffs)
        for number in receiver.owners_of(transfer):
            longest = transfer.num_steps
            self.node.schedule(transfer, self.node.deployment.by_number[number])
            transfer.num_steps = max(longest, transfer.num_steps)
            transfer.listeners.append(partial(receiver.on_ended, number))
        return True

    def owners_of(self, transfer: Transfer) -> list[int]:
        """NIXL's note to the peer begins with the request's ID. Mooncake has none, and moves several at once."""
        if transfer.note:
            return [number_of(transfer.note.decode().partition(":")[0])]
        spans = product(self.node.memories, transfer.pieces)
        blocks = {block for memory, piece in spans for block in memory.blocks_at(piece.target, piece.size)}
        if not blocks <= self._receivers.keys():
            raise TargetFault("stray-page", "a transfer lands in a block that no request has asked for")
        return sorted({self._receivers[block] for block in blocks})

    def on_ended(self, number: int, is_ok: bool) -> None:
        tracked, size = self.node.known[number], self.config.block_size
        if not is_ok:
            for each in self._asked_with.get(number, [tracked]):
                self.emit(events.Moved("decode", each.name, "pd", False))
            self._hopeless.setdefault(tracked, world.now_seconds)
            self._failed.add(tracked)
            return
        for start in self._pages.pop(number, ()):
            self.emit(events.Moved("decode", tracked.name, "pd", True, "kv", start, start + size))

    def after_step(self) -> None:
        """This hang has a signature of its own, so that accepting it hides no other."""
        if self.role != "decode" or self.config.nixl_mode != "push":
            return
        for tracked in self.node.requests.values():
            if tracked.is_handed_over and tracked.number not in self.node.deployment.nodes[0].requests:
                self._hopeless.setdefault(tracked, world.now_seconds)
            waited = world.now_seconds - self._hopeless.get(tracked, world.now_seconds)
            is_waiting = tracked.number in self._pages or tracked in self._failed
            if tracked.is_handed_over and is_waiting and waited > MAX_WAIT_SECONDS:
                message = f"request {tracked.name} waits for ever for a write that the prefill node has given up"
                raise TargetFault("write-never-comes", message)

    def _read_answer(self, response: Any, pull_metas: dict[str, Any]) -> Wrapper:
        answered = [pull_metas[each] for each in response.ok_reqs or () if each in pull_metas]
        try:
            return (yield)
        except Exception:  # Mooncake then fails every pull of that message
            if not all(pull.local_block_ids for pull in answered):
                self._dropped += [self._steps.of(pull.d_req_id) for pull in pull_metas.values() if pull.local_block_ids]
            raise

    def _check_dropped(self) -> None:
        """What the pull's writes then overwrite would show under many signatures."""
        if self._dropped:
            message = f"the pull of request {self._dropped[0].name} fails, since it was sent with a pull of no blocks"
            raise TargetFault("empty-pull", message)

    def _on_step(self, scheduler_output: Any) -> None:
        prefill, size = self.node.deployment.nodes[0], self.config.block_size
        metadata = metadata_of(scheduler_output, 1 + bool(self.config.host_pages))[0]
        if self.config.kv_buffer_device == "cpu":
            saves = metadata.reqs_to_save.values()
            self._saved = {block for each in saves for own in each.local_block_ids for block in own}
            self.unsaved -= self._saved
        is_nixl = self.config.pd_connector == "nixl"
        receives = metadata.reqs_to_recv if is_nixl else metadata.reqs_to_recv.get("prefill", {})
        for request_id, asked in receives.items():
            tracked, groups = self._steps.of(request_id), asked.local_block_ids
            if tracked.ending or tracked.upstream.status.name != "WAITING_FOR_REMOTE_KVS":
                continue
            if not is_nixl and self.config.pd_fault == "raise":  # its answer is then one error for the whole message
                self._asked_with[tracked.number] = [*map(self._steps.of, receives)]
            tracked.is_handed_over = tracked.is_handed_over or any(groups) or (is_nixl and asked.awaiting_kvs)
            self._receivers |= {block: tracked.number for own in groups for block in own}
            for local, remote in zip(groups, prefill.known[tracked.number].blocks, strict=False):
                hazard = prefill.needed(Hazards).of(remote)
                is_saved = prefill.needed(Handoffs).unsaved.isdisjoint(remote)
                self.node.needed(Hazards).mark(local, hazard if is_saved else UNSAVED)
            full = self._steps.groups[self.node.layout.layers[0].name]
            own = {block: index * size for index, block in enumerate(self._steps.blocks_of(tracked)[full])}
            if not own.keys() >= {*(local := groups[full] if groups else ())}:
                raise TargetFault("stray-page", f"a block of request {tracked.name} is to land where it holds none")
            self._pages[tracked.number] = [own[block] for block in local]


PROBE = Handoffs
