"""Blocks that vLLM was seen to put at risk, followed through each copy.

A hazard is no finding. It names one, if a cell of that block then is wrong, so that accepting it hides no other.
"""

from collections.abc import Iterable
from typing import Any

CHAINED = "copy-of-a-copy"
UNSCHEDULED = "keyed-and-never-run"
REUSED = "stored-after-reuse"
OVERWRITING = "checkpoint-over-live-state"
STEPPED_BACK = "window-of-repeated-token"


class Hazards:
    def __init__(self) -> None:
        self._blocks: dict[int, str] = {}
        self._chunks: dict[int, str] = {}  # of the host tier
        self._stores: dict[int, Any] = {}  # by job
        self._renewed: set[int] = set()  # for the step that is being scheduled

    def renew(self, blocks: list[int]) -> None:
        self.mark(blocks, "")
        self._renewed.update(blocks)

    def of(self, blocks: Iterable[int]) -> str:
        return next(filter(None, map(self._blocks.get, blocks)), "") if self._blocks else ""

    def mark(self, blocks: Iterable[int], hazard: str) -> None:
        """With none, they are sound again."""
        for block in filter(None, blocks):
            if hazard:
                self._blocks[block] = hazard
            else:
                self._blocks.pop(block, None)

    def follow(self, scheduled: Any, connectors: list[Any]) -> None:
        copies = getattr(scheduled, "kv_cache_block_copies", None) or ()
        targets = {target for _, target in copies}
        for source, target in copies:
            self.mark([target], CHAINED if source in targets else self.of([source]))
        # The runner zeroes and copies into its new blocks first, and only then waits for their stores.
        overwritten, self._renewed = self._renewed, set()
        for metadata in (each for each in connectors if hasattr(each, "jobs_to_flush")):
            for job in metadata.store_jobs.values():
                self._chunks |= dict.fromkeys(job.dst_spec.block_ids, self.of(job.src_spec.block_ids))
            self._stores |= metadata.store_jobs
            for job in filter(None, map(self._stores.get, metadata.jobs_to_flush or ())):
                if not overwritten.isdisjoint(job.src_spec.block_ids):
                    self._chunks |= dict.fromkeys(job.dst_spec.block_ids, REUSED)
            for job in metadata.load_jobs.values():
                self.mark(job.dst_spec.block_ids, next(filter(None, map(self._chunks.get, job.src_spec.block_ids)), ""))
