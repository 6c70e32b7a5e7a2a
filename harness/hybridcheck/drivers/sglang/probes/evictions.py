"""Empties a tier."""

from sglang.srt.mem_cache.base_prefix_cache import EvictParams

from hybridcheck.session import Probe, events

from ..node import Server

EVERYTHING = 1 << 30


class Evictions(Probe[Server]):
    def evict(self, tier: events.Tier) -> None:
        tree = self.node.scheduler.tree_cache
        if tier == "device":
            tree.evict(EvictParams(num_tokens=EVERYTHING))
        elif tier == "host" and self.node.has_host:
            tree.evict_host(EVERYTHING)
        elif self.node.has_host:
            tree.clear_storage_backend()


PROBE = Evictions
