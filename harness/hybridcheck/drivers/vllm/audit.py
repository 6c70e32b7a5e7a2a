"""Who holds each block of a node, and what the keyed ones contain."""

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridcheck.drivers.vllm.source import their
from hybridcheck.session.hooks import before
from hybridcheck.session.kv_events import Subscriber
from hybridcheck_reference.config import FREED
from hybridcheck_reference.events import Audit, Entry, Held, Pool, Tally

if TYPE_CHECKING:
    from hybridcheck.drivers.vllm.node import Node


class Auditor:
    def __init__(self, node: "Node") -> None:
        self._node, manager = node, node.scheduler.kv_cache_manager
        self._pool, self._managers = manager.block_pool, manager.coordinator.single_type_managers
        self._were_unkeyed = {*block_ids(self._pool.blocks)}
        self._by_key: dict[bytes, Entry] = {}
        self._router: Subscriber | None = None
        if node.layout.config.enable_kv_cache_events:
            self._router = Subscriber(node.role, node.tell)
            before(node.scheduler.kv_event_publisher, "publish", self._router.hear)

    def audit(self) -> Audit:
        """A connector may pin blocks in ways of its own, so with one the counts must be exact only at rest."""
        node, pool = self._node, self._pool
        free = pool.free_block_queue.get_all_free_blocks()
        held = Counter(block_ids(*(own for manager in self._managers for own in manager.req_to_blocks.values())))
        counts = held + Counter(block_ids(self.deferred()))
        del held[0], counts[0]
        is_exact, free_ids = not node.scheduler.connector or node.is_idle(), block_ids(free)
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
        if self._router and not pool.kv_event_queue:
            keys = len(pool.cached_block_hash_to_block)
            tallies.insert(0, Tally("blocks that its KV events announce", self._router.num_device_blocks, keys))
        if is_exact and not node.executor.in_flight:  # or stale bytes could pass for restored ones
            unkeyed = {each.block_id for each in free if each.block_hash is None}
            node.runner.memory.fill([*unkeyed - self._were_unkeyed], FREED)
            self._were_unkeyed = unkeyed
        entries = self._entries() if node.deployment.plan.with_entries else []
        return Audit(node.role, [Pool("blocks", len(pool.blocks), owners)], tallies[:3], entries)

    def _entries(self) -> list[Entry]:
        """A block that is hit in part has several keys."""
        keys = [block.block_hash for block in self._pool.blocks if block.block_hash is not None]
        keys += [key for more in getattr(self._pool, "cached_block_hashes_by_block", {}).values() for key in more]
        if new := {*keys} - self._by_key.keys():
            self._name(new)
        entries = [self._by_key[key] for key in keys if key in self._by_key]
        return entries + self._node.host.entries() if self._node.host else entries

    def _name(self, keys: set[bytes]) -> None:
        """After the first request that has each, since hashes may be seeded anew in each process."""
        node, ends = self._node, dict[bytes, tuple[str, int]]()
        for tracked in reversed(node.known.values()):
            for index, own in enumerate(tracked.theirs.block_hashes, 1):
                ends[own] = tracked.request.id, index * self._pool.hash_block_size
        layers = {node.executor.groups[layer.name]: layer for layer in node.layout.layers}
        for key in keys:
            if found := ends.get(their.get_block_hash(key)):
                (name, end), layer = found, layers[their.get_group_id(key)]
                start = end - 1 - (end - 1) % layer.block_tokens
                self._by_key[key] = Entry("device", name, start, end, False, layer.page_kind)

    def deferred(self) -> list[Any]:
        """Those that are freed once a step in flight has run."""
        return [block for _, blocks in getattr(self._node.scheduler, "deferred_frees", ()) for block in blocks]

    def blocks_of(self, rid: str) -> list[list[Any]]:
        """By group."""
        return [[*manager.req_to_blocks.get(rid, ())] for manager in self._managers]

    def cached(self) -> Iterator[Held]:
        """A block is keyed as it is scheduled, so nothing may be in flight."""
        node, layout = self._node, self._node.layout
        # V4's window and its compressors' states are in different groups, and a page of that kind has them all.
        attending = layout.attending[:1] if layout.config.family.is_compressed else layout.attending
        kinds = {"swa" if layer.window else "kv": [layer] for layer in attending}
        kinds |= {"linear_att_state": layout.recurrent} if layout.recurrent else {}
        for key, (name, end) in self._prefixes().items() if not node.executor.in_flight else ():
            for kind, layers in kinds.items():
                if found := self._pool.get_cached_block(key, [node.executor.groups[each.name] for each in layers]):
                    words = np.concatenate([*map(node.runner.memory.page, layers, block_ids(found))])
                    start = end - 1 - (end - 1) % layers[0].block_tokens
                    yield Held(node.role, name, "device", kind, start, end, words, node.hazards.of(block_ids(found)))

    def _prefixes(self) -> dict[bytes, tuple[str, int]]:
        """By key. A prefill node's prompt may be cut short, and then what follows it is not the request's."""
        prefixes, unit = dict[bytes, tuple[str, int]](), self._pool.hash_block_size
        for tracked in self._node.known.values():
            keys = tracked.theirs.block_hashes
            keys = keys[: tracked.theirs.num_prompt_tokens // unit] if self._node.role == "prefill" else keys
            prefixes |= {key: (tracked.request.id, index * unit) for index, key in enumerate(keys, 1)}
        return prefixes


def block_ids(*lists: list[Any]) -> list[int]:
    return [block.block_id for blocks in lists for block in blocks]
