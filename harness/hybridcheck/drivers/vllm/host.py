"""What the offloading connector keeps on the host, for comparing two trees. It is read from the stores' own jobs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridcheck.drivers.vllm.layout import WORD_BYTES, Layer
from hybridcheck_reference.events import Entry, Stored

if TYPE_CHECKING:
    from hybridcheck.drivers.vllm.node import Node

Place = tuple[int, int]  # a host chunk, and which of its blocks


@dataclass(frozen=True)
class Piece:
    """One tensor's part of a block, as it was copied to the host."""

    place: Place
    address: int
    content: bytes


@dataclass(frozen=True)
class Source:
    entry: Entry
    layers: list[Layer]
    block: int


class HostContents:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._chunks: dict[int, list[Entry]] = {}
        self._jobs: dict[int, dict[Place, Source]] = {}

    def entries(self) -> list[Entry]:
        return [entry for entries in self._chunks.values() for entry in entries]

    def clear(self) -> None:
        self._chunks.clear()

    def begin_store(self, job_id: int, job: Any) -> None:
        """vLLM evicts a chunk only to give it to a store."""
        self._jobs[job_id] = sources = dict(self._sources(job))
        self._chunks |= {chunk: [] for chunk, _ in sources}
        for (chunk, _), source in sources.items():
            self._chunks[chunk].append(source.entry)

    def end_store(self, job_id: int, pieces: list[Piece], is_done: bool) -> Iterator[Stored]:
        for place, source in self._jobs.pop(job_id).items():
            if not is_done:
                self._chunks.pop(place[0], None)
                continue
            entry, content = source.entry, self._page(source, [each for each in pieces if each.place == place])
            yield Stored(self._node.role, entry.request, "host", entry.end, content, entry.page_kind)

    def _sources(self, job: Any) -> Iterator[tuple[Place, Source]]:
        node, device = self._node, job.src_spec
        blocks, first_chunk, name = iter(device.block_ids), 0, node.known[job.req_id].request.id
        per_chunk = node.layout.config.blocks_per_chunk
        for group, (count, first) in enumerate(zip(device.group_sizes, device.block_indices, strict=True)):
            layers = [each for each in node.layout.layers if node.executor.groups[each.name] == group]
            size, chunk = layers[0].block_tokens, -1
            for index, block in enumerate(islice(blocks, count), first):
                chunk = index // per_chunk - first // per_chunk
                entry = Entry("host", name, index * size, (index + 1) * size, True, layers[0].page_kind)
                place = int(job.dst_spec.block_ids[first_chunk + chunk]), index % per_chunk
                yield place, Source(entry, layers, int(block))
            first_chunk += chunk + 1

    def _page(self, source: Source, pieces: list[Piece]) -> bytes:
        """With zeros for padding, which holds whatever the block's last owner left there."""
        views = [view for layer in source.layers for view in self._node.runner.memory.written(layer, source.block)]
        addresses = np.concatenate([np.empty(0, np.int64), *map(_addresses, views)])
        page = b""
        for piece in pieces:
            words = np.frombuffer(piece.content, np.int32)
            is_written = np.isin(piece.address + WORD_BYTES * np.arange(len(words)), addresses, kind="sort")
            page += (words * is_written).tobytes()
        return page


def _addresses(view: Any) -> Any:
    rows, columns = (np.arange(count) * stride for count, stride in zip(view.shape, view.strides, strict=True))
    return (view.ctypes.data + rows[:, None] + columns).ravel()
