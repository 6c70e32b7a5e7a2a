"""Reads the ranks' own bookkeeping into an audit, and shows all that the device holds."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hybridcheck.session import Probe, TargetFault, Undrivable, after
from hybridcheck_reference.events import Audit, Entry, Held, Pool, Tally

from ..node import Server
from ..prefixes import Prefixes
from ..ranks import Rank
from ..requests import Served
from ..storage import as_slots
from .steps import Steps

STATE = "linear_att_state"


class Auditor(Probe[Server]):
    needs = ("steps",)

    def attach(self) -> None:
        self._prefixes, self._steps, self._tree_tokens = Prefixes(), self.node.needed(Steps), 0
        self._tree, self._allocator = self.node.ranks[0].backend.radix_cache, self.node.ranks[0].shard.storage.allocator
        self._reserved_tokens = self._tokens_in_use()
        after(self.node, "receive", self._on_received)

    def leak(self) -> None:
        with self.node.ranks[0].process:
            self._allocator.alloc(1)

    def after_step(self) -> None:
        self.node.note_use("device_tokens", self._tokens_in_use() - self._reserved_tokens)
        if (tree_tokens := self._tree.get_tree_total_tokens_num()) != self._tree_tokens:
            self._tree_tokens = tree_tokens
            self.node.note_change()

    def audit(self, audit: Audit) -> None:
        node = self.node
        first, *others = (self._add_rank(audit, rank) for rank in node.ranks)
        if any(entries != first for entries in others):
            raise TargetFault("ranks-disagree", "the tree of another rank has other pages than the first rank's")
        audit.entries.extend(first)
        in_use = int(node.router.get_used_tokens(self.config.dp - 1))  # which it sees through shared memory
        audit.tallies.append(Tally("tokens that the router takes to be in use", in_use, self._tokens_in_use()))
        if node.plan.with_contents:
            self.show_cache()
            for tracked in node.admitted():
                if tracked.infer.cur_kv_len and not tracked.is_receiving:
                    self._steps.show(tracked, "held", 0, tracked.num_drafted > 0)

    def show_cache(self) -> None:
        self.node.deployment.events += self._held()

    def _tokens_in_use(self) -> int:
        evictable = self._tree.get_tree_total_tokens_num() - self._tree.get_refed_tokens_num()
        return int(self._allocator.size - self._allocator.can_use_mem_size - evictable)

    def _on_received(self, tracked: Served) -> None:
        for page, key in enumerate(tracked.shm.linear_att_token_hash_list.get_all(), 1):
            self._prefixes.setdefault(key, (tracked.name, page * self.config.page_tokens))

    def _held(self) -> Iterator[Held]:
        """The ranks' trees are alike, as the audit has shown."""
        ranks, page = self.node.ranks, self.config.page_tokens
        for twins in zip(*(_nodes(rank.backend.radix_cache) for rank in ranks), strict=True):
            (name, start, end), kv = self._span(twins[0]), []
            for rank, each in zip(ranks, twins, strict=True):
                kv.append(rank.shard.read_kv(rank.shard.checked(each.token_mem_index_value.numpy(), "a node")))
            yield Held(self.role, name, "device", "kv", start, end, np.concatenate(kv, None))
            yield from self._states(name, end, 0, [each.big_page_buffer_idx for each in twins])
            yield from self._states(name, end, 1, [each.small_page_buffer_idx for each in twins])
        for tracked in self.node.admitted():
            infers = [table[tracked.id] for table in self._steps.tables.values() if tracked.id in table]
            for end in tracked.infer.linear_att_len_to_big_page_id:
                slots = [each.linear_att_len_to_big_page_id.get(end) for each in infers]
                yield from self._states(tracked.name, end, 0, slots)
            slots = [each.tail_linear_att_small_page_buffer_id for each in infers]
            yield from self._states(tracked.name, (len(tracked.request.prompt) - 1) // page * page, 1, slots)

    def _states(self, name: str, end: int, size: int, slots: list[int | None]) -> Iterator[Held]:
        """`slots` are each rank's, in its big pool of checkpoints or in its small one."""
        places = [*zip((rank.shard.checkpoints[size] for rank in self.node.ranks), slots, strict=False)]
        if places and all(slot in range(pool.capacity) for pool, slot in places):
            parts = (part for pool, slot in places for part in pool.parts(slot))
            words = np.concatenate([part.reshape(-1).view(torch.int32).numpy() for part in parts])
            yield Held(self.role, name, "device", STATE, end, end, words)

    def _add_rank(self, audit: Audit, rank: Rank) -> list[Entry]:
        suffix = "" if rank is self.node.ranks[0] else f" of rank {rank.number}"
        tree, allocator = rank.backend.radix_cache, rank.shard.storage.allocator
        big_pool, small_pool = rank.shard.checkpoints
        marks = rank.backend.model.req_manager.req_list.marks
        slots = {"the free list": rank.shard.storage.free_slots()}
        big, small = ({"the free list": as_slots(*pool.free_list())} for pool in (big_pool, small_pool))
        rows = {"the free list": [row for row, is_taken in enumerate(marks) if not is_taken]}

        holders, readers = Counter[Any](), {}
        for number, request in self._steps.tables[rank].items():
            owner, node, seen = f"request {self.node.with_id(number).name}", request.shared_kv_node, set()
            rows[owner] = as_slots(request.req_idx)
            readers[owner] = rank.shard.slots(request.req_idx, 0, request.cur_kv_len).copy()
            end = request.hold_kv_len if self.node.shape.is_paged else request.cur_kv_len
            slots[owner] = rank.shard.slots(request.req_idx, 0, end)[node.node_prefix_total_len if node else 0 :].copy()
            big[owner] = as_slots(*request.linear_att_len_to_big_page_id.values())
            small[owner] = _listed(request.tail_linear_att_small_page_buffer_id)
            while node and node is not tree.root_node and node not in seen:  # the root's count only grows, harmlessly
                holders[node] += 1
                seen.add(node)
                node = node.parent

        entries, num_tokens, num_held = [], 0, 0
        for node in _nodes(tree):
            origin, start, end = self._span(node)
            owner = f"node [{start}, {end}) of {origin}"
            slots[owner] = node.token_mem_index_value.numpy()
            big[owner], small[owner] = _listed(node.big_page_buffer_idx), _listed(node.small_page_buffer_idx)
            entries.append(Entry("device", origin, start, end, bool(big[owner] or small[owner])))
            if node.ref_counter != (count := holders.pop(node, 0)):
                audit.tallies.append(Tally(f"references to {owner}{suffix}", int(node.ref_counter), count))
            num_tokens, num_held = num_tokens + end - start, num_held + (end - start if count else 0)
        tallies = [
            Tally(f"free KV slots{suffix}", int(allocator.can_use_mem_size), len(slots["the free list"])),
            Tally(f"tokens in the tree{suffix}", int(tree.get_tree_total_tokens_num()), num_tokens),
            Tally(f"referenced tokens{suffix}", int(tree.get_refed_tokens_num()), num_held),
            Tally(f"held nodes that are not in the tree{suffix}", 0, len(holders)),
        ]
        pools = [
            Pool(f"KV slots{suffix}", allocator.size, slots, readers),
            Pool(f"request rows{suffix}", len(marks), rows),
            Pool(f"big checkpoints{suffix}", big_pool.capacity, _used(big)),
            Pool(f"small checkpoints{suffix}", small_pool.capacity, _used(small)),
        ]
        audit.tallies.extend(tallies)
        audit.pools.extend(pools)
        return entries

    def _span(self, node: Any) -> tuple[str, int, int]:
        if (slots := node.token_mem_index_value) is None:
            raise TargetFault("tree", "a node of the tree has no slots")
        if not isinstance(slots, torch.Tensor):
            raise Undrivable(f"a node of the tree keeps its slots in a {type(slots).__name__}, and not in a tensor")
        end = int(node.node_prefix_total_len)
        return self._prefixes.of(node.page_hash, "a node of the tree")[0], end - slots.shape[0], end


def _nodes(tree: Any) -> list[Any]:
    nodes = dict.fromkeys(pending := list(tree.root_node.children.values()))
    while pending:
        for child in pending.pop().children.values():
            if child in nodes:
                raise TargetFault("tree", "a node of the tree has two parents")
            nodes[child] = None
            pending.append(child)
    return [*nodes]


def _listed(slot: object) -> list[int]:
    return [] if slot is None else as_slots(slot)


def _used(owners: dict[str, list[int]]) -> dict[str, list[int]]:
    return {owner: slots for owner, slots in owners.items() if slots}


PROBE = Auditor
