"""How many states a running request holds, beside the most that SGLang sizes its pool for."""

from collections import Counter
from collections.abc import Sequence

from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

from hybridcheck.session import Probe, Row, after, events

from ..node import Server


class Limits(Probe[Server]):
    """A locked state names no owner, so only a request that is alone on its node is counted."""

    def __init__(self, node: Server) -> None:
        super().__init__(node)
        self._limit, self._peaks = 0, Counter[str]()
        after(KVCacheConfigurator, "_calculate_mamba_ratio", self._on_sized)

    def applies(self) -> bool:
        """A copy to the host locks states too, and a decode node's pool is sized in another way."""
        return bool(self.config.recurrent and not self.config.host_pages and self.role != "decode")

    def before_forward(self, rows: Sequence[Row]) -> None:
        if not self._limit or len(self.node.requests) != 1:
            return
        [tracked] = self.node.requests.values()
        count = self.node.memory.num_taken("state") - self.node.scheduler.tree_cache.mamba_evictable_size()
        if count > self._peaks[tracked.name]:
            self._peaks[tracked.name] = count
            self.emit(events.Peak(self.role, tracked.name, "states", count, self._limit))

    def _on_sized(self, result: int) -> None:
        self._limit = result


PROBE = Limits
