"""What a node's tree holds on the device and the host. Only the Python core can be walked."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from hybridcheck.session import Probe, TargetFault, Wrapper, before, wrap
from hybridcheck_reference.events import Audit, Entry, Stored, Tier, WroteBack

from ..memory import page_kind_of
from ..node import Server
from ..requests import Served

# V4's compressor states are left out, since most of a ring is whatever its page's last owner left there.
HOST_POOLS = {
    "kv": ("kv", "deepseek_v4_c4", "deepseek_v4_c4_indexer", "deepseek_v4_c128"),
    "swa": ("swa",),
    "linear_att_state": ("mamba",),
}


class Contents(Probe[Server]):
    needs = ("steps",)

    def applies(self) -> bool:
        return self.node.deployment.lists_cache and (self.node.plan.with_entries or self._writes_back)

    def attach(self) -> None:
        self._tree, self._page_tokens = self.node.scheduler.tree_cache, self.config.page_tokens
        self._requests: dict[Served, None] = {}
        self._entries: dict[tuple[object, ...], list[Entry]] = {}  # most nodes outlive many audits
        self._shown: set[tuple[Entry, int]] = set()  # host pages, each with its first slot
        before(
            self.node.scheduler, "_add_request_to_queue", lambda req: self._requests.setdefault(self.node.of(req.rid))
        )
        if self._writes_back:
            wrap(self._tree, "_evict", self._evict)

    def audit(self, audit: Audit) -> None:
        if self.node.plan.with_entries:
            audit.entries.extend([*self._listed("device"), *self._listed("host")])
        if self.node.has_host and self.node.plan.with_pages:
            self.node.deployment.events += self._new_pages()

    @property
    def _writes_back(self) -> bool:
        """Another option may say that some of it is not to be."""
        is_set = self.config.hicache_write_policy == "write_back" and not self.config.engine_options
        return self.node.has_host and is_set

    def _evict(self) -> Wrapper:
        cached = self._listed("device")
        has_room = self._host_has_room_for(cached)
        result = yield
        kept = {*self._listed("device")}
        if has_room and (evicted := [entry for entry in cached if entry not in kept]):
            self.emit(WroteBack(self.role, evicted, self._listed("host")))
        return result

    def _host_has_room_for(self, entries: list[Entry]) -> bool:
        pools = {str(each.name): each.host_pool for each in self._tree.cache_controller.mem_pool_host.entries}
        needs = Counter[str]()
        for entry in entries:
            needs[HOST_POOLS[entry.page_kind][0]] += max(1, entry.end - entry.start)
        return all(name in pools and pools[name].available_size() >= count for name, count in needs.items())

    def _listed(self, tier: Tier) -> list[Entry]:
        return [entry for entries, _ in self._held(tier) for entry in entries]

    def _new_pages(self) -> Iterator[Stored]:
        """The bytes of each host page that has not been shown yet, as a storage backend would be given them."""
        controller = self._tree.cache_controller
        if controller.write_queue or controller.ack_write_queue:
            return
        pools = {str(entry.name): entry.host_pool for entry in controller.mem_pool_host.entries}
        shown, self._shown = self._shown, set()
        for entries, slots in self._held("host"):
            for entry, slot in zip(entries, slots[:: self._page_tokens].tolist(), strict=True):
                self._shown.add((entry, slot))
                if (entry, slot) not in shown:
                    parts = (pools[name].get_data_page(slot) for name in HOST_POOLS[entry.page_kind] if name in pools)
                    content = b"".join(part.view(torch.uint8).numpy().tobytes() for part in parts if len(part))
                    yield Stored(self.role, entry.request, "host", entry.end, content, entry.page_kind)

    def _held(self, tier: Tier) -> Iterator[tuple[list[Entry], Any]]:
        """The pages of each component of each node, with their slots."""
        core = self._tree.tree_core
        kinds = [(each, page_kind_of(each)) for each in core.component_types]
        pending = [(child, 0) for child in core.root_node.children.values()]
        while pending:
            node, start = pending.pop()
            end = start + len(node.key)
            pending += [(child, end) for child in node.children.values()]
            for component, kind in kinds:
                data = node.component_data[component]
                if (slots := data.value if tier == "device" else data.host_value) is not None:
                    if (key := (node.id, end, len(slots), tier, kind)) not in self._entries:
                        self._entries[key] = self._pages(self._owner(node), end, len(slots), tier, kind)
                    yield self._entries[key], slots

    def _pages(self, request: str, end: int, num_slots: int, tier: Tier, kind: str) -> list[Entry]:
        """A page at a time, so that it makes no difference where nodes are split."""
        page, is_resumable = self._page_tokens, tier == "host"
        if kind == "linear_att_state":
            return [Entry(tier, request, end, end, is_resumable, kind)]
        starts = range(end - num_slots, end, page)
        return [Entry(tier, request, start, start + page, is_resumable, kind) for start in starts]

    def _owner(self, node: Any) -> str:
        """The first request whose tokens begin with the node's path."""
        tokens, namespace = list[int](), (node.key.extra_key, node.key.cache_salt)
        while node.parent is not None:
            # With EAGLE a key is of pairs: each token and the next.
            tokens[:0] = (first for first, _ in node.key) if node.key.is_bigram else node.key
            node = node.parent
        for tracked in self._requests:
            req = tracked.req
            own = [*req.origin_input_ids, *req.output_ids]
            if (req.extra_key, req.cache_salt or None) == namespace and own[: len(tokens)] == tokens:
                return tracked.request.id
        raise TargetFault("foreign-prefix", f"the tree holds a prefix of {len(tokens)} tokens that no request has had")


PROBE = Contents
