"""With paged KV: tells how far each request's slots reach, and sees that no forward pass writes beyond them."""

from collections.abc import Sequence
from typing import Any

from lightllm.server.router.model_infer.infer_batch import InferReq, g_infer_context

from hybridcheck.session import Probe, TargetFault, after, before, events
from hybridcheck.simulator.world import world

from ..model import BatchRow
from ..node import Server
from ..requests import Served


class Holds(Probe[Server]):
    needs = ("steps",)

    def applies(self) -> bool:
        return self.node.shape.is_paged

    def attach(self) -> None:
        """Taking slots may evict, so it is told before whatever the same pass does next to the tree."""
        self._ends: dict[Served, int] = {}
        first = self.node.ranks[0]
        before(InferReq, "_linear_match_radix_cache", self._emit)
        after(first.backend, "_init_reqs", self._emit)
        after(first.backend, "_get_classed_reqs", self._emit)
        after(self.node, "draft", self._on_drafted)
        with first.process:
            before(g_infer_context, "free_a_req_mem", self._on_releasing)

    def before_forward(self, rows: Sequence[BatchRow]) -> None:
        self._emit()
        for row in rows:
            _check_room(self.node.by_row[row.span.row], row.span.end)

    def _on_drafted(self, row: int, position: int) -> None:
        if tracked := self.node.by_row.get(row):
            _check_room(tracked, position - 1)

    def _on_releasing(self, req: Any) -> None:
        self._emit()
        self._ends.pop(self.node.with_id(req.req_id), None)

    def _emit(self) -> None:
        if world.process is not self.node.ranks[0].process:
            return
        for tracked in self.node.admitted():
            end = int(tracked.infer.hold_kv_len)
            if end > max(tracked.infer.cur_kv_len, self._ends.get(tracked, 0)):
                self._ends[tracked] = end
                self.emit(events.Holds(self.role, tracked.name, end))


def _check_room(tracked: Served, end: int) -> None:
    if end > (held := tracked.infer.hold_kv_len):
        raise TargetFault("unheld-slot", f"request {tracked.name} is run up to {end}, and has slots up to {held}")


PROBE = Holds
