"""Empties a tier."""

from sglang.srt.mem_cache.base_prefix_cache import EvictParams

from hybridcheck.session import Probe, after, events

from ..node import Server

EVERYTHING = 1 << 30


class Evictions(Probe[Server]):
    def attach(self) -> None:
        self._tree = self.node.scheduler.tree_cache
        self._is_cleared = not self.node.connector
        if self.node.connector and self.node.has_host:
            after(self._tree.cache_controller.storage_backend, "clear", self._on_cleared)

    def evict(self, tier: events.Tier) -> None:
        if self.node.connector:
            self.node.connector.before_eviction(tier)
        if tier == "device":
            self._tree.evict(EvictParams(num_tokens=EVERYTHING))
        elif tier == "host" and self.node.has_host:
            self._tree.evict_host(EVERYTHING)
        elif self.node.has_host:
            self._tree.clear_storage_backend()
        self.emit(events.Flushed(self.role, tier, self._is_emptied(tier)))

    def _is_emptied(self, tier: events.Tier) -> bool:
        if tier == "device" and self.node.has_host and self.config.hicache_write_policy == "write_back":
            return not self._tree.full_evictable_size()  # a page stays if the host has no room for it
        return tier != "storage" or self._is_cleared

    def _on_cleared(self, result: object) -> None:
        """SGLang takes any answer for success, even None from a backend that has no `clear` of its own."""
        assert self.node.connector
        self._is_cleared = result is True and self.node.connector.is_emptied_by_reset


PROBE = Evictions
