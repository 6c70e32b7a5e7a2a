"""The C128 compressor's unfinished group. It belongs to the request, and on a page boundary it is empty."""

import numpy as np
from numpy.typing import ArrayLike

from hybridcheck_engine.kinds.base import Copying
from hybridcheck_engine.kinds.rows import RowKind
from hybridcheck_engine.memory import Hardware, SlotAllocator, Slots
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import PageNode
from hybridcheck_reference.config import DeepseekV4Config, RowShape
from hybridcheck_reference.events import Pool


class RequestRing(RowKind):
    page_kind = "c128_ring"
    per_token = False
    is_cached = False

    def __init__(self, config: DeepseekV4Config, layout: dict[str, RowShape], hardware: Hardware) -> None:
        self._ratio = config.compress_ratios[1]
        rows = {"c128_ring": self._ratio + config.mtp_step}  # or a rejected draft could overwrite a row still needed
        super().__init__(config, layout, rows, config.running_max_req_size, hardware)
        self._allocator = SlotAllocator("request rows", config.running_max_req_size)
        self._row: dict[Sequence, int] = {}

    def resume(self, sequence: Sequence, node: PageNode | None) -> None:
        self._row[sequence] = self._allocator.allocate_one()

    def release(self, sequence: Sequence) -> None:
        if sequence in self._row:
            self.poison_pages([self._row[sequence]])
            self._allocator.free(self._row.pop(sequence))

    def can_rewind(self, sequence: Sequence, position: int) -> bool:
        """Inside a page, later tokens have overwritten this ring and the window page's."""
        return position % self.page_tokens == 0

    def locate(self, name: str, sequence: Sequence, start: int, end: int) -> tuple[Slots, Slots]:
        return np.full(end - start, self._row[sequence]), np.arange(start, end) % self.pools[name].rows_per_page

    def pages(self, sequence: Sequence, start: int, end: int) -> ArrayLike:
        return [self._row[sequence]]

    def live_rows(self, name: str, sequence: Sequence, start: int) -> tuple[int, int]:
        return max(start, sequence.position - sequence.position % self._ratio), sequence.position

    def last_pages(self, num_tokens: int) -> list[tuple[int, int]]:
        return [(num_tokens, num_tokens)] if num_tokens % self._ratio else []

    def ledgers(self, copying: Copying) -> list[Pool]:
        return [self._allocator.ledger({f"request {sequence.id}": [row] for sequence, row in self._row.items()})]
