"""One server, or two and the router's part between them. They share a storage folder."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from hybridcheck.session import Damage, Deployment, Plan, Tree, Undrivable, events, scratch_folder

from . import tree_core
from .files import all_files, files_of
from .node import Server
from .options import RADIX_OPTION
from .requests import Served

# By family, host tier and drafts: why SGLang has refused each of the decode node's caches. Each try costs a start-up.
_refusals: dict[tuple[str, bool, bool, str], list[str]] = {}


class Single(Deployment[Server]):
    step_seconds, quiet_seconds, quiet_steps = 1e-6, 10.0, 12

    def __init__(self, plan: Plan, tree: Tree) -> None:
        super().__init__(plan)
        self.storage, self._damage = scratch_folder(), Damage()
        self.lists_cache = tree_core(tree) == "python"
        self.prefill_hits: dict[int, int] = {}  # by request, in all tiers
        self.nodes.append(Server(self, plan.prefill_role))

    def route(self, request: events.Request) -> None:
        for node in self.nodes:
            node.submit(request)

    def evict(self, tier: events.Tier) -> None:
        """The copies that it starts are let end, so that the next tier can be emptied too."""
        super().evict(tier)
        self.finish_copies()

    def close_session(self, name: str) -> None:
        for node in self.nodes:
            node.close_session(name)

    def damage_storage(self, bit: int) -> None:
        self._damage.flip(all_files(self.storage), bit)
        self.events += [events.Damaged(node.role) for node in self.nodes]

    def lose_storage(self, component: events.StoredComponent) -> None:
        if not (connector := self.nodes[0].connector):
            files = files_of(self.storage, component)
        elif connector.files_of:
            files = connector.files_of(component)
        else:
            raise Undrivable("`lose_storage` needs a backend whose hooks set `files_of`", part="options")
        for path in files:
            path.unlink()
        self.events += [events.Lost(node.role, component) for node in self.nodes]

    def step(self) -> None:
        for node in self.nodes:
            for rank in node.ranks:
                rank.process.wake_pollers()
        super().step()


class Pair(Single):
    prefill: Server  # which sets this as it starts

    def __init__(self, plan: Plan, tree: Tree) -> None:
        super().__init__(plan, tree)
        self.nodes.append(self._decode_node())
        self._first_hits: dict[int, events.Hits] = {}  # of the prefill node, which may be sent a request again
        for node, other in (self.nodes, self.nodes[::-1]):
            node.on_finished = partial(self._on_finished, node, other)

    def take_turns(self) -> None:
        for letter in self.nodes[0].config.node_order:
            self.nodes[1 if letter == "D" else 0].step()

    def _decode_node(self) -> Server:
        """With as much of its cache as SGLang accepts for this model."""
        config: Any = self.plan.config
        if not getattr(config, RADIX_OPTION):
            return Server(self, "decode", False, False)
        tries = [(True, False), (False, False)]
        if config.host_pages:
            tries.insert(0, (True, True))
        key = config.family.name, bool(config.host_pages), config.mtp_step > 0, config.speculative_algorithm
        refusals = [] if config.lift_decode_radix_refusal or config.engine_options else _refusals.setdefault(key, [])
        while True:
            has_radix, has_tiers = tries[len(refusals)]
            try:
                node = Server(self, "decode", has_radix, has_tiers)
                break
            except (ValueError, Undrivable) as error:
                if not has_radix or RADIX_OPTION.replace("_", "-") not in str(error):
                    raise
                if config.lift_decode_radix_refusal:
                    raise Undrivable(f"this refusal cannot be lifted: {error}", part="options") from None
                refusals.append(str(error))
        if refusals:
            what = "decode_host_tier" if has_radix else "decode_cache"
            self.events.append(events.Omitted("decode", what, "in the set-ups where SGLang refuses to start with it"))
        return node

    def _on_finished(self, node: Server, other: Server, tracked: Served, event: events.Finished) -> None:
        if node is self.prefill:
            event = replace(event, hits=self._first_hits.setdefault(tracked.number, event.hits))
        node.emit(event)
        if event.reason == "error" and (twin := other.requests.get(tracked.number)) and not twin.ending:
            twin.cause = twin.cause or tracked.cause
            other.cancel(twin)  # as the router does when one of its two requests fails


def start(plan: Plan, tree: Tree) -> Single:
    return Single(plan, tree) if plan.mode == "normal" else Pair(plan, tree)
