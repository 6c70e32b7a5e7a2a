"""One engine, or two and the proxy's part between them."""

from copy import deepcopy
from typing import Any

from hybridcheck.session import Deployment, Plan, Tree, events
from hybridcheck.simulator.world import world

from .node import BOOTSTRAP_PORT, Engine
from .requests import Served

SURE_LEASE_SECONDS = 20  # of the 30 that the prefill node keeps a request's blocks for
MOONCAKE_TIMEOUT_SECONDS = 480  # after which either node gives a transfer up


class Single(Deployment[Engine]):
    step_seconds, quiet_seconds, quiet_steps = 0.01, 4.0, 2

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        for role in plan.roles:
            self.nodes.append(Engine(self, role))

    def close(self) -> None:
        for node in self.nodes:
            node.close()

    def evict(self, tier: events.Tier) -> None:
        self.finish_copies()
        super().evict(tier)


class NixlPair(Single):
    """NIXL's proxy sends a request to the decode node once the prefill node has answered."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.nodes[0].on_ending = self._on_prefilled
        self._held: set[str] = set()  # by the proxy

    def route(self, request: events.Request) -> None:
        self.nodes[0].submit(request, {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": request.id})

    def abort(self, request_id: str) -> None:
        if request_id in self._held:
            self._held.remove(request_id)
            self.events.append(events.Finished("decode", request_id, "abort", events.Hits()))
        super().abort(request_id)

    def step(self) -> None:
        """A step lasts a second while the proxy holds a request, so that a case can outlast a lease."""
        self.step_seconds = 1.0 if self._held else Single.step_seconds
        super().step()

    def _on_prefilled(self, tracked: Served, params: Any) -> None:
        request, (num_steps, _) = tracked.request, self.draw(tracked.request, "route")
        if tracked.ending not in events.COMPLETE:
            self.events.append(events.Finished("decode", request.id, tracked.ending or "error", events.Hits()))
            return

        def pass_on() -> None:
            if request.id in self._held:
                self._held.remove(request.id)
                if "route" in request.delay:
                    self.events.append(events.Moved("decode", request.id, "route", True))
                if num_steps > SURE_LEASE_SECONDS:
                    self.events.append(events.Moved("decode", request.id, "pd", False))
                self.nodes[1].submit(request, deepcopy(params) | {"transfer_id": request.id})

        self._held.add(request.id)
        if num_steps:
            world.later(num_steps - 1, pass_on)
        else:
            pass_on()


class MooncakePair(Single):
    """Mooncake's proxy sends a request to both nodes at once, under one transfer ID."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.nodes[0].on_ending, self.nodes[1].on_ending = self._on_prefilled, self._on_decoded
        self._routed_at_seconds: dict[str, float] = {}

    def route(self, request: events.Request) -> None:
        prefill, decode = self.nodes
        self._routed_at_seconds[request.id] = world.now_seconds
        prefill.submit(request, {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": request.id})
        source = {"remote_engine_id": "prefill", "remote_bootstrap_addr": f"http://127.0.0.1:{BOOTSTRAP_PORT}"}
        decode.submit(
            request, {"do_remote_decode": False, "do_remote_prefill": True, "transfer_id": request.id} | source
        )

    def _on_prefilled(self, tracked: Served, params: Any) -> None:
        if tracked.ending == "stop":  # so that accepting this defect hides no other error
            self.nodes[1].known[tracked.number].cause = "stopped-in-prefill"

    def _on_decoded(self, tracked: Served, params: Any) -> None:
        waited = world.now_seconds - self._routed_at_seconds[tracked.request.id]
        if tracked.ending == "error" and waited >= MOONCAKE_TIMEOUT_SECONDS:
            tracked.cause = tracked.cause or "timed-out"


def start(plan: Plan, tree: Tree) -> Single:
    if plan.mode == "normal":
        return Single(plan)
    config: Any = plan.config
    return NixlPair(plan) if config.pd_connector == "nixl" else MooncakePair(plan)
