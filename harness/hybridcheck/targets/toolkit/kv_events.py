"""A router's view of a cache: what it knows from the KV events, which vLLM and SGLang publish in one format."""

from collections import Counter
from collections.abc import Callable
from typing import Any
from zlib import crc32

from hybridcheck_reference.events import Announced, Event, Role

DEVICE = "GPU"
Key = tuple[str, int | None, object]  # medium, group and hash


class Subscriber:
    def __init__(self, role: Role, tell: Callable[[Event], None]) -> None:
        self._role, self._tell = role, tell
        self._copies = Counter[Key]()  # vLLM announces each block that has a key, and several may have the same
        self._names: dict[Key, str] = {}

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
                self._names |= {key: _name(key, event, index) for index, key in enumerate(keys)}
            else:
                self._copies -= Counter(keys)
        stored, removed = (
            sorted(map(self._names.__getitem__, keys))
            for keys in (self._copies.keys() - before, before - self._copies.keys())
        )
        self._tell(Announced(self._role, stored, removed))


def _name(key: Key, event: Any, index: int) -> str:
    """By its tokens, since hashes may be seeded anew in each process."""
    medium, group, _ = key
    tokens = [*event.token_ids[index * event.block_size :][: event.block_size]]
    place = "first" if event.parent_block_hash is None and not index else "later"
    owner = medium if group is None else f"{medium} group {group}"
    return f"a {place} block of {owner} ({len(tokens)} tokens, CRC {crc32(repr(tokens).encode()):08x})"
