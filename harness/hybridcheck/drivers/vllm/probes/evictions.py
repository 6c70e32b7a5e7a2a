"""Empties a tier. vLLM's own reset is for an engine that holds no block."""

from hybridcheck.session import Probe, TargetFault, events

from ..node import Engine


class Evictions(Probe[Engine]):
    def evict(self, tier: events.Tier) -> None:
        scheduler = self.node.core.scheduler
        if tier == "device" and not self.node.engine.reset_prefix_cache():
            if self.node.is_idle():
                raise TargetFault("reset-refused", "no request is left, and the prefix cache cannot be reset")
            pool, deferred = (
                scheduler.kv_cache_manager.block_pool,
                (each for _, own in scheduler.deferred_frees for each in own),
            )
            pool.evict_blocks({block.block_id for block in (*pool.free_block_queue.get_all_free_blocks(), *deferred)})
        elif tier == "host":
            was_reset = scheduler.reset_connector_cache()
            # A connector that has no reset passes for one that has done it, and files outlive a reset.
            if not was_reset or self.config.kv_connector or self.config.secondary_tier:
                return
        self.emit(events.Flushed(self.role, tier))


PROBE = Evictions
