"""Reads LightLLM's own bookkeeping into an audit, and shows all that it holds."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hybridcheck.core.errors import TargetFault, Undrivable
from hybridcheck.drivers.lightllm.node import Node, Rank
from hybridcheck.drivers.lightllm.requests import Requests
from hybridcheck.drivers.lightllm.tiers import Tiers
from hybridcheck_reference.events import Audit, Entry, Held, Pool, Role, Tally

STATE = "linear_att_state"


def audit(node: Node, tiers: Tiers | None, role: Role, requests: Requests) -> Audit:
    result = Audit(role, [], [], [])
    for index, rank in enumerate(node.ranks):
        entries = _add_rank(result, rank, requests, f" of rank {rank.number}" * (index > 0))
        if index and entries != result.entries:
            raise TargetFault("ranks-disagree", f"the tree of rank {rank.number} has other pages than the first rank's")
        result.entries[:] = entries
    tree, allocator = node.ranks[0].tree, node.ranks[0].allocator
    spare = allocator.can_use_mem_size + tree.get_tree_total_tokens_num() - tree.get_refed_tokens_num()
    result.tallies.append(
        Tally("tokens that the router takes to be in use", node.tokens_in_use(), int(allocator.size - spare))
    )
    if tiers:
        _add_host_tier(result, tiers, requests, node.config.big_page_tokens)
    return result


def contents(node: Node, tiers: Tiers | None, role: Role, requests: Requests) -> Iterator[Held]:
    """The ranks' trees are alike, as the audit has shown."""
    for twins in zip(*(_nodes(rank.tree) for rank in node.ranks), strict=True):
        (name, start, end), pairs = _span(twins[0], requests), [*zip(node.ranks, twins, strict=True)]
        kv = [
            rank.shard.read_kv(rank.shard.checked(each.token_mem_index_value.numpy(), "a node")) for rank, each in pairs
        ]
        yield Held(role, name, "device", "kv", start, end, np.concatenate(kv, None))
        slots = [(each.big_page_buffer_idx, each.small_page_buffer_idx) for each in twins]
        for words in _checkpoints(node, slots):
            yield Held(role, name, "device", STATE, end, end, words)
    for tracked in requests.admitted():
        infers = [rank.requests[tracked.number] for rank in node.ranks if tracked.number in rank.requests]
        for end in tracked.infer.linear_att_len_to_big_page_id:
            for words in _checkpoints(node, [(each.linear_att_len_to_big_page_id.get(end), None) for each in infers]):
                yield Held(role, tracked.request.id, "device", STATE, end, end, words)
        end = (len(tracked.request.prompt) - 1) // node.config.page_tokens * node.config.page_tokens
        for words in _checkpoints(node, [(None, each.tail_linear_att_small_page_buffer_id) for each in infers]):
            yield Held(role, tracked.request.id, "device", STATE, end, end, words)
    for index, page in enumerate(tiers.pages) if tiers else ():
        if tiers and page.is_data_ready():
            (name, end), size = requests.prefix(page.hash_key, "a host page"), node.config.big_page_tokens
            yield Held(role, name, "host", "kv", (end - 1) // size * size, end, words := tiers.words[index].copy())
            yield Held(role, name, "host", STATE, end, end, words)


def _checkpoints(node: Node, slots: list[tuple[int | None, int | None]]) -> Iterator[Any]:
    """`slots` are each rank's, in the big pool and in the small."""
    for size, places in enumerate(zip(*slots, strict=True)):
        pools = [rank.checkpoints[size] for rank in node.ranks]
        if all(slot in range(pool.size) for pool, slot in zip(pools, places, strict=False)):
            parts = (part for pool, slot in zip(pools, places, strict=False) for part in pool.get_state_cache(slot))
            yield np.concatenate([part.reshape(-1).view(torch.int32).numpy() for part in parts])


def _add_rank(result: Audit, rank: Rank, requests: Requests, suffix: str) -> list[Entry]:
    tree, allocator, marks = rank.tree, rank.allocator, rank.rows.marks
    slots = {"the free list": allocator.mem_state.numpy()[allocator.mark_start : allocator.mark_end].copy()}
    big, small = ({"the free list": _slots(*pool.free_list)} for pool in rank.checkpoints)
    rows = {"the free list": [row for row, is_taken in enumerate(marks) if not is_taken]}

    holders, readers = Counter[Any](), {}
    for number, request in rank.requests.items():
        owner, node = f"request {requests[number].request.id}", request.shared_kv_node
        rows[owner] = _slots(request.req_idx)
        readers[owner] = rank.shard.slots(request.req_idx, 0, request.cur_kv_len).copy()
        slots[owner] = readers[owner][node.node_prefix_total_len if node else 0 :]
        big[owner] = _slots(*request.linear_att_len_to_big_page_id.values())
        small[owner] = _listed(request.tail_linear_att_small_page_buffer_id)
        seen = set()
        while (
            node and node is not tree.root_node and node not in seen
        ):  # the root's count only grows, and harms nothing
            holders[node] += 1
            seen.add(node)
            node = node.parent

    entries, num_tokens, num_held = [], 0, 0
    for node in _nodes(tree):
        origin, start, end = _span(node, requests)
        owner = f"node [{start}, {end}) of {origin}"
        slots[owner] = node.token_mem_index_value.numpy()
        big[owner], small[owner] = _listed(node.big_page_buffer_idx), _listed(node.small_page_buffer_idx)
        entries.append(Entry("device", origin, start, end, bool(big[owner] or small[owner])))
        count = holders.pop(node, 0)
        if node.ref_counter != count:
            result.tallies.append(Tally(f"references to {owner}{suffix}", int(node.ref_counter), count))
        num_tokens, num_held = num_tokens + end - start, num_held + (end - start) * (count > 0)
    result.tallies.extend(
        [
            Tally(f"free KV slots{suffix}", int(allocator.can_use_mem_size), len(slots["the free list"])),
            Tally(f"tokens in the tree{suffix}", int(tree.get_tree_total_tokens_num()), num_tokens),
            Tally(f"referenced tokens{suffix}", int(tree.get_refed_tokens_num()), num_held),
            Tally(f"held nodes that are not in the tree{suffix}", 0, len(holders)),
        ]
    )
    big_pool, small_pool = rank.checkpoints
    result.pools.extend(
        [
            Pool(f"KV slots{suffix}", allocator.size, slots, readers),
            Pool(f"request rows{suffix}", len(marks), rows),
            Pool(f"big checkpoints{suffix}", big_pool.size - big_pool.keep_num, _used(big)),
            Pool(f"small checkpoints{suffix}", small_pool.size - small_pool.keep_num, _used(small)),
        ]
    )
    return entries


def _add_host_tier(result: Audit, tiers: Tiers, requests: Requests, page_tokens: int) -> None:
    pins, holders = tiers.pins(), []
    for index, page in enumerate(tiers.pages):
        if (count := page.ref_count) != pins[index]:
            result.tallies.append(Tally(f"references to host page ({index})", count, pins[index]))
        if count:
            holders.append(index)
        if not page.is_empty():
            origin, end = requests.prefix(page.hash_key, "a host page")
            start = (end - 1) // page_tokens * page_tokens
            result.entries.append(Entry("host", origin, start, end, bool(page.is_data_ready())))
    owners = {"the replacement queue": tiers.replacement_queue(), "its holders": holders}
    result.pools.append(Pool("host pages", len(tiers.pages), owners))


def _nodes(tree: Any) -> list[Any]:
    nodes = dict.fromkeys(pending := list(tree.root_node.children.values()))
    while pending:
        for child in pending.pop().children.values():
            if child in nodes:
                raise TargetFault("tree", "a node of the tree has two parents")
            nodes[child] = None
            pending.append(child)
    return [*nodes]


def _span(node: Any, requests: Requests) -> tuple[str, int, int]:
    if (slots := node.token_mem_index_value) is None:
        raise TargetFault("tree", "a node of the tree has no slots")
    if not isinstance(slots, torch.Tensor):
        raise Undrivable(f"a node of the tree keeps its slots in a {type(slots).__name__}, and not in a tensor")
    end = int(node.node_prefix_total_len)
    return requests.prefix(node.page_hash, "a node of the tree")[0], end - slots.shape[0], end


def _slots(*slots: Any) -> list[int]:
    """Anything but a number is outside every pool."""
    return [slot if isinstance(slot, int | np.integer) else -1 for slot in slots]  # type: ignore[misc]


def _listed(slot: object) -> list[int]:
    return [] if slot is None else _slots(slot)


def _used(owners: dict[str, list[int]]) -> dict[str, list[int]]:
    return {owner: slots for owner, slots in owners.items() if slots}
