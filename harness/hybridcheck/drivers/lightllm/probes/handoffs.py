"""Tells which page of which request each of the prefill server's writes carries."""

from typing import Any

from hybridcheck.session import Probe, Undrivable, before, events
from hybridcheck.simulator.transfers import Transfer

from ..node import Server


class Handoffs(Probe[Server]):
    def applies(self) -> bool:
        return self.role == "prefill"

    def attach(self) -> None:
        from lightllm.server.router.model_infer.mode_backend.pd.nixl_kv_transporter import NixlKVTransporter

        self._task: Any = None  # whose page is about to be sent
        before(NixlKVTransporter, "write_blocks_paged", self._on_write)

    def on_transfer(self, transfer: Transfer) -> bool:
        if transfer.kind != "network":
            return False
        task, self._task = self._task, None
        if task is None:
            raise Undrivable("it starts a write that is not the one write of a page's task")
        request, decode = self.node.with_id(task.request_id).request, self.node.deployment.nodes[1]
        page = "kv" if task.page_kind == "kv" else "linear_att_state", int(task.start_kv_index), int(task.end_kv_index)
        self.node.schedule(transfer, request)
        transfer.listeners.append(lambda is_ok: decode.emit(events.Moved("decode", request.id, "pd", is_ok, *page)))
        return True

    def _on_write(self, trans_task: Any) -> None:
        self._task = trans_task


PROBE = Handoffs
