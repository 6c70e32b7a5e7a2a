"""The sidecars of a Full page: C4 entries, indexer keys and C128 entries. A Full slot itself holds nothing."""

from numpy.typing import ArrayLike

from hybridcheck_engine.kinds.rows import RowKind
from hybridcheck_engine.memory import Hardware, Slots
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import PageNode
from hybridcheck_reference.config import DeepseekV4Config, RowShape


class Compressed(RowKind):
    page_kind = "kv"
    per_token = True

    def __init__(self, config: DeepseekV4Config, layout: dict[str, RowShape], hardware: Hardware) -> None:
        fine, coarse = config.compress_ratios
        self._ratios = {"c4": fine, "key": fine, "c128": coarse}
        rows_per_page = {name: config.page_tokens // ratio for name, ratio in self._ratios.items()}
        super().__init__(config, layout, rows_per_page, -(-config.device_tokens // config.page_tokens), hardware)

    def locate(self, name: str, sequence: Sequence, start: int, end: int) -> tuple[Slots, Slots]:
        """An entry is addressed by the slot of its group's last token."""
        ratio = self._ratios[name]
        entries = sequence.slots[(start + 1) * ratio - 1 : end * ratio : ratio] // ratio
        return divmod(entries, self.pools[name].rows_per_page)

    def pages(self, sequence: Sequence, start: int, end: int) -> ArrayLike:
        return sequence.slots[start : end : self.page_tokens] // self.page_tokens

    def live_rows(self, name: str, sequence: Sequence, start: int) -> tuple[int, int]:
        return start // self._ratios[name], sequence.position // self._ratios[name]

    def page_of(self, node: PageNode) -> int:
        return int(node.slots[0]) // self.page_tokens

    def evict(self, node: PageNode) -> None:
        self.before_eviction(self, node)

    def poison(self, slots: Slots) -> None:
        self.poison_pages(slots[:: self.page_tokens] // self.page_tokens)
