"""The faults that `driver test` plants. None knows an engine, and each is seen only through some part of a driver."""

from collections.abc import Sequence
from typing import Any

from hybridcheck.execution.trace import Planted
from hybridcheck.session.node import Node
from hybridcheck.session.witness import Row
from hybridcheck.simulator.transfers import Transfer, scribble


class Planter:
    def __init__(self, fault: Planted | None) -> None:
        self._fault = fault

    def before_request(self, nodes: Sequence[Node[Any]]) -> None:
        for node in nodes:
            if self._fault == "lost hit":
                num_events = len(node.deployment.events)
                node.act("evict", "device")
                del node.deployment.events[num_events:]
            elif self._fault == "leaked slot":
                node.act("leak")

    def before_forward(self, rows: Sequence[Row]) -> None:
        if self._fault == "wrong KV":
            for row in rows:
                row.is_tainted = True

    def on_transfer(self, transfer: Transfer) -> None:
        if self._fault == "torn handoff" and transfer.kind == "network":
            transfer.listeners.append(lambda _: scribble((piece.target, piece.size) for piece in transfer.pieces))
