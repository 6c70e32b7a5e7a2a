"""All optional methods. From this folder: hybridcheck fuzz --target serving_adapter:ServingAdapter"""

from collections import Counter
from collections.abc import Iterator

from hybrid_adapter import HybridAdapter
from serving_cache import ServingCache

from hybridcheck import Bytes, Config, Pool, Tally, events


class ServingAdapter(HybridAdapter):
    features = frozenset({"overlap", "lora", "media", "state-shapes"})

    def reset(self, config: Config, row_bytes: int, state_bytes: int) -> None:
        super().reset(config, row_bytes, state_bytes)
        page = config.page_tokens
        self.cache = ServingCache(config.device_tokens // page, page, config.checkpoint_slots, state_bytes)
        self.keys, self.committed, self.origins = {}, {}, {}

    # Keys that are not tokens

    def announce_keys(self, request: str, lora: str, media: tuple[events.Media, ...]) -> None:
        self.keys[request] = lora, media

    def match(self, request: str, tokens: list[int], namespace: str) -> int:
        return self.cache.admit(request, self.keyed(request, tokens), salt=repr((namespace, self.keys[request][0])))

    def commit(self, request: str, tokens: list[int]) -> None:
        self.committed[request] = self.keyed(request, tokens)
        self.cache.publish(request, self.committed[request])
        for index, key in enumerate(self.cache._hashes(self.committed[request], self.cache.sequences[request].salt), 1):
            self.origins.setdefault(key, (request, index * self.cache.block_size))

    def keyed(self, request: str, tokens: list[int]) -> list:
        """Each placeholder gives way to its item."""
        items = {item.start + offset: item for item in self.keys[request][1] for offset in range(item.length)}
        return [items.get(position, token) for position, token in enumerate(tokens)]

    # Drafts

    def write_draft_states(self, request: str, states: Bytes) -> None:
        self.cache.draft_states[request] = states

    def reject_drafts(self, request: str, count: int) -> None:
        self.cache.drop_drafts(request, count)

    # Sessions

    def pin_session(self, request: str, session: str) -> None:
        self.cache.keep(request, self.committed[request], session)

    def close_session(self, session: str) -> None:
        self.cache.let_go(session)

    # PD

    def decode_cache(self) -> "ServingAdapter":
        return type(self)()

    def send_rows(self, request: str, start: int, end: int) -> tuple[Bytes, Bytes | None]:
        is_last = end == len(self.committed[request])
        return self.kv[self.cache.slots(request, start, end)], self.read_state(request).copy() if is_last else None

    def receive_rows(self, request: str, start: int, end: int, page: tuple[Bytes, Bytes | None]) -> None:
        self.write(request, start, page[0])
        if page[1] is not None:
            self.write_state(request, page[1])

    # Inspection

    def show_pages(self) -> Iterator[events.Held]:
        cache, size = self.cache, self.cache.block_size
        for key, block in cache.blocks.by_hash.items():
            request, end = self.origins[key]
            yield events.Held("main", request, "device", "kv", end - size, end, self.kv[block * size :][:size])
        for key, slot in cache.checkpoints.by_hash.items():
            request, end = self.origins[key]
            yield events.Held("main", request, "device", "linear_att_state", end, end, cache.states[slot])

    def audit(self) -> Iterator[Pool | Tally]:
        cache = self.cache
        tables = {f"request {name}": sequence.blocks for name, sequence in cache.sequences.items()}
        for name, pool, readers in (("blocks", cache.blocks, tables), ("checkpoints", cache.checkpoints, {})):
            kept = Counter(slot for held in cache.sessions.values() for owner, slot in held if owner is pool)
            used = Counter(slot for slots in readers.values() for slot in slots)
            owners = {"the unused": list(pool.unused), "sessions": list(kept), "requests": list(used.keys() - kept)}
            yield Pool(name, pool.size, owners, readers)
            users = kept + used
            yield from (
                Tally(f"users of {name} ({slot})", pool.users[slot], users[slot]) for slot in pool.users | users
            )
