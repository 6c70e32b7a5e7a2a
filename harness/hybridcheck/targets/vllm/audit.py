"""Who holds each block of a node, and what the keyed ones contain."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from hybridcheck.targets.vllm.layout import Layer
from hybridcheck_reference.config import FREED
from hybridcheck_reference.events import Audit, Held, Pool, Tally

if TYPE_CHECKING:
    from hybridcheck.targets.vllm.node import Node


class Auditor:
    def __init__(self, node: "Node") -> None:
        self._node, manager = node, node.scheduler.kv_cache_manager
        self._pool, self._managers = manager.block_pool, manager.coordinator.single_type_managers

    def audit(self) -> Audit:
        """A connector may pin blocks in ways of its own, so with one the counts must be exact only at rest."""
        node, pool = self._node, self._pool
        free = pool.free_block_queue.get_all_free_blocks()
        held = Counter(each.block_id for manager in self._managers for own in manager.req_to_blocks.values() for each in own)
        deferred = Counter(each.block_id for _, own in getattr(node.scheduler, "deferred_frees", ()) for each in own)
        counts = held + deferred
        del held[0], counts[0]
        is_exact = not node.scheduler.connector or node.is_idle()
        pinned = [] if is_exact else [each.block_id for each in pool.blocks[1:] if each.ref_cnt > counts[each.block_id]]
        owners = {
            "the null block": [0],
            "the free list": [each.block_id for each in free],
            "requests": [*held],
            "steps and copies in flight": [*{*counts, *pinned} - held.keys()],
        }
        tallies = [Tally("free blocks", pool.get_num_free_blocks(), len(free))]
        for each in (*free, *(pool.blocks[number] for number in counts.keys() - pinned)):
            if each.ref_cnt != counts[each.block_id]:
                tallies.append(Tally(f"references to a block ({each.block_id})", each.ref_cnt, counts[each.block_id]))
        if is_exact and not node.executor.in_flight:  # or stale bytes could pass for restored ones
            node.runner.memory.fill([each.block_id for each in free if each.block_hash is None], FREED)
        return Audit(node.role, [Pool("blocks", len(pool.blocks), owners)], tallies[:2], [])

    def cached(self) -> Iterator[Held]:
        """A block is keyed as it is scheduled, so nothing may be in flight."""
        node, unit, seen = self._node, self._pool.hash_block_size, set()
        layout = node.layout
        # V4's window and its compressors' states are in different groups, and a page of that kind has them all.
        shown = layout.attending[:1] if layout.config.family.is_compressed else layout.attending
        for tracked in node.known.values() if not node.executor.in_flight else ():
            for index, key in enumerate(tracked.theirs.block_hashes, 1):
                if key in seen:
                    continue
                seen.add(key)
                for layers in (*([layer] for layer in shown), *[layout.recurrent] * layout.config.recurrent):
                    if blocks := self._pool.get_cached_block(key, [node.executor.groups[each.name] for each in layers]):
                        pages = [node.runner.memory.page(*pair) for pair in zip(layers, [b.block_id for b in blocks], strict=True)]
                        end, size = index * unit, layers[0].block_tokens
                        kind, words = self._page_kind(layers[0]), np.concatenate(pages)
                        yield Held(node.role, tracked.request.id, "device", kind, (end - 1) // size * size, end, words)

    @staticmethod
    def _page_kind(layer: Layer) -> str:
        return "linear_att_state" if layer.is_recurrent else "swa" if layer.window else "kv"
