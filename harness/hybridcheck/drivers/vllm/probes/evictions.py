"""Empties a tier. vLLM's own reset is for an engine that holds no block."""

from collections import Counter

from hybridcheck.session import Probe, TargetFault, events

from ..node import Engine


class Evictions(Probe[Engine]):
    def evict(self, tier: events.Tier) -> None:
        scheduler = self.node.core.scheduler
        if self.node.connector:
            self.node.connector.before_eviction(tier)
        if tier == "device" and not self.node.engine.reset_prefix_cache():
            if self.node.is_idle():
                raise TargetFault("reset-refused", "no request is left, and the prefix cache cannot be reset")
            pool = scheduler.kv_cache_manager.block_pool
            free = {block.block_id for block in pool.free_block_queue.get_all_free_blocks()}
            deferred = Counter(block.block_id for _, own in scheduler.deferred_frees for block in own)
            # vLLM never evicts a block that a connector still holds, and the connector may rely on its hash.
            pool.evict_blocks(free | {each for each, count in deferred.items() if count == pool.blocks[each].ref_cnt})
        self.emit(events.Flushed(self.role, tier, tier != "host" or self._empty_host()))

    def _empty_host(self) -> bool:
        """Returns whether nothing can be left there."""
        scheduler, connector = self.node.core.scheduler, self.node.connector
        if not connector:
            return bool(scheduler.reset_connector_cache()) and not self.config.has_offload_files
        own = scheduler.connector if self.role == "main" else scheduler.connector._connectors[-1]
        # One that has no reset answers None, which the scheduler would take for success.
        return own.reset_cache() is True and connector.is_emptied_by_reset


PROBE = Evictions
