"""Who holds each block of a node, and what the keyed ones contain."""

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np
from vllm.v1.core.kv_cache_utils import get_block_hash, get_group_id

from hybridcheck.session import Probe, Subscriber, before
from hybridcheck_reference.config import FREED
from hybridcheck_reference.events import Audit, Entry, Held, Pool, Tally

from ..node import Engine
from .hazards import Hazards
from .steps import Steps


class Auditor(Probe[Engine]):
    needs = ("steps", "hazards")

    def attach(self) -> None:
        self._steps = self.node.needed(Steps)
        self._scheduler, self._groups = self._steps.scheduler, self._steps.groups
        manager = self._scheduler.kv_cache_manager
        self._pool, self._managers = manager.block_pool, manager.coordinator.single_type_managers
        self._were_unkeyed = {*_ids(self._pool.blocks)}
        self._by_key: dict[bytes, Entry] = {}
        self._router = Subscriber(self.role, self.emit)
        if self.config.enable_kv_cache_events:
            before(self._scheduler.kv_event_publisher, "publish", lambda events: self._router.hear(events))

    def leak(self) -> None:
        self._pool.get_new_blocks(1)

    def audit(self, audit: Audit) -> None:
        """A connector may pin blocks in ways of its own, so with one the counts must be exact only at rest."""
        node, pool = self.node, self._pool
        free = pool.free_block_queue.get_all_free_blocks()
        held = Counter(_ids(*(own for manager in self._managers for own in manager.req_to_blocks.values())))
        counts = held + Counter(_ids(*(own for _, own in self._scheduler.deferred_frees)))
        del held[0], counts[0]
        is_exact, free_ids = not self._scheduler.connector or node.is_idle(), _ids(free)
        used = [pool.blocks[number] for number in {*range(1, len(pool.blocks))}.difference(free_ids)]
        pinned = {each.block_id for each in used if each.ref_cnt > counts[each.block_id] and not is_exact}
        owners = {
            "the null block": [0],
            "the free list": free_ids,
            "requests": [*held],
            "steps and copies in flight": [*pinned.union(counts).difference(held)],
        }
        tallies = [Tally("free blocks", pool.get_num_free_blocks(), len(free))]
        for each in (*used, *filter(attrgetter("ref_cnt"), free)):
            if each.ref_cnt != counts[each.block_id] and each.block_id not in pinned:
                tallies.append(Tally(f"references to a block ({each.block_id})", each.ref_cnt, counts[each.block_id]))
        if self.config.enable_kv_cache_events and not pool.kv_event_queue:
            keys = len(pool.cached_block_hash_to_block)
            tallies.insert(0, Tally("blocks that its KV events announce", self._router.num_device_blocks, keys))
        if is_exact:  # or stale bytes could pass for restored ones
            unkeyed = {each.block_id for each in free if each.block_hash is None} - self._steps.offered_blocks()
            for memory in node.memories:
                memory.fill([*unkeyed - self._were_unkeyed], FREED)
            self._were_unkeyed = unkeyed
        audit.pools.append(Pool("blocks", len(pool.blocks), owners))
        audit.tallies.extend(tallies[:3])
        if node.plan.with_entries:
            audit.entries[:0] = self._entries()

    def show_cache(self) -> None:
        if not self.node.core.batch_queue:  # or a key may cover a token that the client has not had yet
            self.node.deployment.events += self._held()

    def _entries(self) -> list[Entry]:
        """A block that is hit in part has several keys."""
        keys = [block.block_hash for block in self._pool.blocks if block.block_hash is not None]
        keys += [key for more in self._pool.cached_block_hashes_by_block.values() for key in more]
        if new := {*keys} - self._by_key.keys():
            self._name(new)
        return [self._by_key[key] for key in keys if key in self._by_key]

    def _name(self, keys: set[bytes]) -> None:
        """After the first request that has each, since hashes may be seeded anew in each process."""
        ends = dict[bytes, tuple[str, int]]()
        for tracked in reversed(self.node.known.values()):
            for index, own in enumerate(tracked.upstream.block_hashes, 1):
                ends[own] = tracked.name, index * self._pool.hash_block_size
        layers = {self._groups[layer.name]: layer for layer in self.node.layout.layers}
        for key in keys:
            if found := ends.get(get_block_hash(key)):
                (name, end), layer = found, layers[get_group_id(key)]
                start = end - 1 - (end - 1) % layer.block_tokens
                self._by_key[key] = Entry("device", name, start, end, False, layer.page_kind)

    def _held(self) -> Iterator[Held]:
        layout, hazards = self.node.layout, self.node.needed(Hazards)
        # V4's window and its compressors' states are in different groups, and a page of that kind has them all.
        attending = layout.attending[:1] if self.config.family.is_compressed else layout.attending
        kinds = {"swa" if layer.window else "kv": [layer] for layer in attending}
        if layout.recurrent:
            kinds["linear_att_state"] = layout.recurrent
        for key, (name, end) in self._prefixes().items():
            for kind, layers in kinds.items():
                if found := self._pool.get_cached_block(key, [self._groups[each.name] for each in layers]):
                    words = np.concatenate([*map(self.node.memory.page, layers, _ids(found))])
                    start = end - 1 - (end - 1) % layers[0].block_tokens
                    yield Held(self.role, name, "device", kind, start, end, words, hazards.of(_ids(found)))

    def _prefixes(self) -> dict[bytes, tuple[str, int]]:
        """By key. A prefill node's prompt may be cut short, and then what follows it is not the request's."""
        prefixes, unit = dict[bytes, tuple[str, int]](), self._pool.hash_block_size
        for tracked in self.node.known.values():
            keys = tracked.upstream.block_hashes
            keys = keys[: tracked.upstream.num_prompt_tokens // unit] if self.role == "prefill" else keys
            prefixes |= {key: (tracked.name, index * unit) for index, key in enumerate(keys, 1)}
        return prefixes


def _ids(*lists: list[Any]) -> list[int]:
    return [block.block_id for blocks in lists for block in blocks]


PROBE = Auditor
