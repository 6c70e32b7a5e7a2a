"""The bytes that a case stores, and guarded memory to hold them."""

import hashlib
import mmap
from dataclasses import dataclass
from itertools import product

from hybridcheck_reference.store import StoreSpec

PAGE_BYTES = 4096
ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}
SENTINEL = b"\x5a"
# They differ, or a store that reads past a source and writes past a destination would put back what was there.
SOURCE_GUARD, DESTINATION_GUARD = b"\xa5", b"\xc3"


@dataclass(frozen=True)
class Geometry:
    """A host pool as SGLang lays it out. Without MLA, a page is a K and a V tensor, each `latent` wide."""

    mla: bool = True
    layout: str = "page_first"
    model: str = "model-a"
    dtype: str = "bfloat16"
    tp_rank: int = 0
    layers: int = 2
    page_size: int = 4
    latent: int = 192
    rotary: int = 64
    shards: int = 1
    misalign: int = 0  # how many bytes past a 4 KiB boundary each tensor starts

    @property
    def tensor_widths(self) -> list[dict[str, int]]:
        """For each tensor, the elements that each component has in a row."""
        latent, rotary = {"latent": self.latent}, {"rotary": self.rotary}
        if not self.mla:
            return [{"k": self.latent}, {"v": self.latent}]
        return [latent, rotary] if self.layout == "page_first_kv_split" else [latent | rotary]

    @property
    def tensor_sizes(self) -> tuple[int, ...]:
        rows = self.layers * self.page_size * ELEMENT_BYTES[self.dtype]
        return tuple(rows * sum(widths.values()) for widths in self.tensor_widths)

    @property
    def meaning(self) -> tuple[object, ...]:
        """Pools that agree in this hold the same values, whatever their layout."""
        return self.model, self.dtype, 0 if self.mla else self.tp_rank

    def spec(self, folder: str, options: dict[str, object]) -> StoreSpec:
        names = (self.model, self.dtype, self.layout, self.page_size, self.mla)
        return StoreSpec(folder, self.tensor_sizes, self.shards, *names, tp_rank=self.tp_rank, options=options)

    def content(self, block: str, version: int, shard: int) -> list[bytes]:
        """Each tensor of a shard. Every cell depends on its block, layer, token and component."""
        cells = list(product(range(self.layers), range(self.page_size)))
        if self.layout == "page_first":
            cells.sort(key=lambda cell: cell[::-1])
        name, size = (self.meaning, block, version, shard), ELEMENT_BYTES[self.dtype]
        return [
            b"".join(
                hashlib.shake_128(repr((name, cell, component)).encode()).digest(width * size)
                for cell in cells
                for component, width in widths.items()
            )
            for widths in self.tensor_widths
        ]


def key_of(block: str) -> bytes:
    return hashlib.sha256(block.encode()).digest()[:16]


def aligned_bytes(count: int) -> memoryview:
    return memoryview(mmap.mmap(-1, count, mmap.MAP_PRIVATE))


class Arena:
    """Rows of tensors with a guard before and after each, wide enough to take in a whole stray shard."""

    def __init__(self, geometry: Geometry, num_rows: int, guard: bytes) -> None:
        sizes = geometry.tensor_sizes
        stride = (2 * sum(sizes) // PAGE_BYTES + 2) * PAGE_BYTES
        self._memory = aligned_bytes(stride * (num_rows * len(sizes) + 1))
        self._memory[:] = guard * len(self._memory)
        starts = iter(range(stride + geometry.misalign, len(self._memory), stride))
        self.rows = [[self._memory[next(starts) :][:size] for size in sizes] for _ in range(num_rows)]
        self.blank()

    def blank(self) -> None:
        for row in self.rows:
            for tensor in row:
                tensor[:] = SENTINEL * len(tensor)

    def snapshot(self) -> bytes:
        return self._memory.tobytes()
