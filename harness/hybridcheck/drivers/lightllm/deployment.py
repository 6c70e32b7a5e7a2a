"""Starting a plan's servers, and in PD the part of the master between them."""

from functools import cache
from typing import Any

from msgspec.structs import replace

from hybridcheck.session import (
    Blame,
    Deployment,
    Plan,
    Stopped,
    Tree,
    Undrivable,
    current_node,
    events,
    replace_everywhere,
)
from hybridcheck.simulator.light_mem import Records
from hybridcheck.simulator.stdlib import Queue
from hybridcheck.simulator.transfers import Transfer
from hybridcheck.simulator.world import world

from .node import Server

AMPLE_SLOTS = 1 << 16


class Single(Deployment[Server]):
    def __init__(self, plan: Plan, tree: Tree, extra_slots: list[int]) -> None:
        super().__init__(plan)
        config: Any = plan.config
        for role, count in zip(plan.roles, extra_slots, strict=True):
            self.nodes.append(Server(self, role, tree, {"max_total_token_num": config.pool_tokens + count}))
            self.nodes[-1].listen()

    def evict(self, tier: events.Tier) -> None:
        if tier == "storage":
            world.shared(Records).clear()
        super().evict(tier)

    def damage_storage(self, bit: int) -> None:
        """Finding damage is the storage library's job, so all that LightLLM sees of it is a read that fails."""
        if self.nodes[0].has_host:
            (records := world.shared(Records)).update(dict.fromkeys(records))
            self.nodes[0].emit(events.Damaged(self.nodes[0].role))


class Pair(Single):
    reports: Queue  # of the decode server, when it has made room for a request

    def __init__(self, plan: Plan, tree: Tree, extra_slots: list[int]) -> None:
        _take_over_reports()
        # Pages queue for a few buffers. Unless the case delays some, that queue too is gone by the next step.
        self._is_slow = any(any(request.delay.get("pd", ())) for request in plan.requests.values())
        self._is_moving_pages = False
        super().__init__(plan, tree, extra_slots)

    def route(self, request: events.Request) -> None:
        self.nodes[1].submit(request)

    def step(self) -> None:
        self._is_moving_pages = True
        for process in self.nodes[0].process.children + self.nodes[1].process.children:
            process.wake_pollers()  # which wait for the ranks to take their last news, or for a timeout
        super().step()

    def take_turns(self) -> None:
        (prefill, decode), self._is_moving_pages = self.nodes, False
        decode.step()
        while not self.reports.empty():
            report = self.reports.get()
            tracked = decode.with_id(report.group_request_id)
            needs_prefill = tracked.is_receiving or not tracked.infer
            if needs_prefill and not tracked.is_aborted:
                prefill.submit(replace(tracked.request, max_new_tokens=1), report.pd_kv_trans_params)
        prefill.step()

    def on_transfer(self, transfer: Transfer) -> None:
        if transfer.kind == "network" and self._is_moving_pages and not self._is_slow:
            transfer.num_steps = -1
        super().on_transfer(transfer)


def start(plan: Plan, tree: Tree) -> Single:
    """With as many KV slots free as the case says, whatever LightLLM reserves for itself."""

    def attempt(extra_slots: list[int]) -> Single:
        world.end()
        with Blame(0, (tree.folder,)):
            return (Pair if plan.mode == "pd" else Single)(plan, tree, extra_slots)

    try:
        deployment = attempt([0] * len(plan.roles))
    except Stopped as error:
        # It may only have asked for more than a tiny pool has. If not, it fails in the same way again.
        deployment = attempt([AMPLE_SLOTS] * len(plan.roles))
        if not any(_reserved(deployment)):
            raise Undrivable("it starts only with a larger KV pool than the case has") from error
    return attempt(reserved) if any(reserved := _reserved(deployment)) else deployment


def _reserved(deployment: Single) -> list[int]:
    allocators = (node.ranks[0].shard.storage.allocator for node in deployment.nodes)
    return [max(0, int(each.size - each.can_use_mem_size)) for each in allocators]


@cache
def _take_over_reports() -> None:
    """A process of the decode server would send them to the master."""
    from lightllm.server.router.model_infer.mode_backend.pd.decode_node_impl.up_status import start_up_kv_status_process

    def watch(*arguments: Any, **keywords: Any) -> None:
        queues = (each for each in (*arguments, *keywords.values()) if isinstance(each, Queue))
        current_node().deployment.reports = next(queues)

    replace_everywhere(start_up_kv_status_process, watch)
