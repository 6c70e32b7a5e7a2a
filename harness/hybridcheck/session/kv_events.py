"""A router's view of a cache: what it knows from the KV events, which vLLM and SGLang publish in one format."""

from collections import Counter
from collections.abc import Callable
from typing import Any
from zlib import crc32

from hybridcheck_reference.events import Announced, Event, Role

DEVICE = "GPU"
Key = tuple[str, int | None, object]  # medium, group and hash


class Subscriber:
    def __init__(self, role: Role, emit: Callable[[Event], None]) -> None:
        self._role, self._emit = role, emit
        self._copies = Counter[Key]()  # vLLM announces each block that has a key, and several may have the same
        self._names: dict[Key, str] = {}
        self._contents: dict[object, str] = {None: "nothing"}  # by hash

    @property
    def num_device_blocks(self) -> int:
        return sum(medium == DEVICE for medium, *_ in self._copies)

    def hear(self, batch: Any) -> None:
        before = {*self._copies}
        for event in batch.events:
            if not hasattr(event, "block_hashes"):
                self._copies.clear()
                continue
            medium, group = getattr(event.medium, "value", event.medium), getattr(event, "group_idx", None)
            keys = [(medium, group, each) for each in event.block_hashes]
            if hasattr(event, "token_ids"):
                self._copies.update(keys)
                self._name(keys, event)
            else:
                self._copies -= Counter(keys)
        stored, removed = (
            sorted(map(self._names.__getitem__, keys))
            for keys in (self._copies.keys() - before, before - self._copies.keys())
        )
        self._emit(Announced(self._role, stored, removed))

    def _name(self, keys: list[Key], event: Any) -> None:
        """By their tokens and their parents', since hashes may be seeded anew in each process."""
        parent = self._contents.get(event.parent_block_hash, "an unannounced block")
        for index, (medium, group, own) in enumerate(keys):
            tokens = [*event.token_ids[index * event.block_size :][: event.block_size]]
            self._contents[own] = content = f"{len(tokens)} tokens with CRC {crc32(repr(tokens).encode()):08x}"
            owner = medium if group is None else f"{medium} group {group}"
            self._names[medium, group, own], parent = f"{content} after {parent} ({owner})", content
