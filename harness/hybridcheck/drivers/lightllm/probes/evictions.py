"""Empties the device's tree."""

from lightllm.server.router.model_infer.infer_batch import g_infer_context

from hybridcheck.session import Probe, events

from ..node import Server


class Evictions(Probe[Server]):
    def evict(self, tier: events.Tier) -> None:
        if tier == "device":
            for rank in self.node.ranks:
                with rank.process:  # `flush_cache` asserts that nothing is held, so ask for all that can be had
                    tree = rank.backend.radix_cache
                    tree.free_radix_cache_to_get_enough_token(g_infer_context.get_can_alloc_token_num())


PROBE = Evictions
