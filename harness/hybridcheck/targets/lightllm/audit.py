"""Reads LightLLM's own bookkeeping into an audit."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from hybridcheck.targets.lightllm.checkout import get
from hybridcheck.targets.lightllm.deployment import Deployment
from hybridcheck_reference.events import Audit, Entry, Pool, Role, Tally

# By hash, a request with that prefix and the prefix's length.
Prefixes = dict[int, tuple[str, int]]


def audit(deployment: Deployment, role: Role, live: dict[str, Any], pins: list[int], prefixes: Prefixes) -> Audit:
    """`live` are the backend's requests by name, and `pins` the host pages that waiting requests have matched."""
    tree, table = deployment.tree, deployment.model.req_manager.req_to_token_indexs
    allocator, rows = deployment.model.mem_manager.allocator, deployment.model.req_manager.req_list
    big_pool, small_pool = get(tree, "linear_att_big_page_buffers"), get(tree, "linear_att_small_page_buffers")
    slots = {"the free list": allocator.mem_state[allocator.mark_start : allocator.mark_end].numpy().copy()}
    big, small = ({"the free list": list(pool.free_list)} for pool in (big_pool, small_pool))
    row_owners = {"the free list": [row for row, is_taken in enumerate(rows.marks) if not is_taken]}

    holders: Counter[Any] = Counter()
    for name, request in live.items():
        owner, node = f"request {name}", request.shared_kv_node
        slots[owner] = (
            table[request.req_idx, node.node_prefix_total_len if node else 0 : request.cur_kv_len].numpy().copy()
        )
        big[owner] = list(get(request, "linear_att_len_to_big_page_id").values())
        small[owner] = _listed(get(request, "tail_linear_att_small_page_buffer_id"))
        row_owners[owner] = [request.req_idx]
        while node and node is not tree.root_node:  # the root's count only ever grows, and harms nothing
            holders[node] += 1
            node = node.parent

    nodes, entries, tallies = list(_below(tree.root_node)), [], []
    for node in nodes:
        end, origin = int(node.node_prefix_total_len), prefixes[node.page_hash][0]
        start = end - len(node.token_mem_index_value)
        owner = f"node [{start}, {end}) of {origin}"
        slots[owner] = node.token_mem_index_value.numpy().copy()
        big[owner], small[owner] = _listed(node.big_page_buffer_idx), _listed(node.small_page_buffer_idx)
        entries.append(Entry("device", origin, start, end, bool(big[owner] or small[owner])))
        tallies.append(Tally(f"references to {owner}", node.ref_counter, holders[node]))
    tallies += [
        Tally("free KV slots", int(allocator.can_use_mem_size), len(slots["the free list"])),
        Tally("tokens in the tree", int(tree.get_tree_total_tokens_num()), _size(nodes)),
        Tally("referenced tokens", int(tree.get_refed_tokens_num()), _size(list(holders))),
    ]
    pools = [
        Pool("KV slots", allocator.size, slots),
        Pool("request rows", len(rows.marks), row_owners),
        Pool("big checkpoints", big_pool.size - big_pool.keep_num, big),
        Pool("small checkpoints", small_pool.size - small_pool.keep_num, small),
    ]
    result = Audit(role, pools, tallies, entries)
    if deployment.host:
        _add_host_tier(result, deployment, pins, prefixes)
    return result


def _add_host_tier(result: Audit, deployment: Deployment, pins: list[int], prefixes: Prefixes) -> None:
    client, page_tokens = deployment.host.cpu_cache_client, deployment.checkout.args.cpu_cache_token_page_size
    counted = Counter(pins)
    for task in deployment.host_module.cpu_cache_handle_queue:
        counted.update(task.page_indexes.tolist())
    pages = client.page_items.linked_items[: client.page_num]
    queue: list[int] = []
    page = client.page_items.head.get_next_item()
    while page is not client.page_items.tail and len(queue) <= len(pages):  # a damaged list may be a ring
        queue.append(page.self_index)
        page = page.get_next_item()
    owners = {"the replacement queue": queue, "its holders": [page.self_index for page in pages if page.ref_count]}
    result.pools.append(Pool("host pages", len(pages), owners))
    for page in pages:
        result.tallies.append(
            Tally(f"references to host page ({page.self_index})", page.ref_count, counted[page.self_index])
        )
        if not page.is_empty():
            origin, end = prefixes[page.hash_key]
            result.entries.append(
                Entry("host", origin, (end - 1) // page_tokens * page_tokens, end, page.is_data_ready())
            )


def _below(root: Any) -> Iterator[Any]:
    pending = list(root.children.values())
    while pending:
        yield (node := pending.pop())
        pending += node.children.values()


def _listed(slot: int | None) -> list[int]:
    return [] if slot is None else [slot]


def _size(nodes: list[Any]) -> int:
    return sum(len(node.token_mem_index_value) for node in nodes)
