"""What vLLM is sure to leave in each tier, and what it would leave but for a known defect."""

from msgspec.structs import replace

from hybridcheck_reference.events import Event, Intends, Retains, Role

from .layout import Layout


def retention(layout: Layout, role: Role, longest: int) -> list[Event]:
    config, device, intended = layout.config, _device(layout, role, longest), list[Event]()
    has_short_blocks = layout.shortest_block_tokens < config.block_size
    if config.recurrent and config.prefill_checkpoint_alignment and has_short_blocks and device.at_prompt_end:
        # The scheduler plans checkpoints by the shortest block, and the cache by the state's.
        intended.append(Intends(role, device, "untaken-checkpoint"))
        device = replace(device, page_tokens=config.block_size, at_prompt_end=False)
    has_own_rules = not config.connector and (config.kv_connector_extra_config or config.secondary_tier)
    if has_own_rules or config.store_threshold > 1 or config.async_init or config.store_trigger != "on_compute":
        return [device, *intended]
    chunk = config.big_page_tokens
    host = Retains(role, "host", chunk, capacity_tokens=config.host_pages * chunk, min_tokens=chunk)
    if config.family.resumes_anywhere:
        host = replace(
            host, every_tokens=chunk, margin_tokens=chunk + config.lookahead_tokens if device.margin_tokens else 0
        )
    elif device.at_prompt_end and device.page_tokens == chunk:
        # The connector asks for a whole window, which can take one block more than the device has kept of it.
        if all((layer.window - 1) % layer.block_tokens for layer in layout.layers if layer.window):
            host = replace(host, at_prompt_end=True)
        else:
            intended.append(Intends(role, replace(host, at_prompt_end=True), "whole-window"))
    return [device, host, *intended]


def _device(layout: Layout, role: Role, longest: int) -> Retains:
    config, unit = layout.config, _hit_unit(layout)
    block, has_head = config.block_size, config.lookahead_tokens > 0
    # A draft head's cell depends on the next token, so the last block of a match is dropped, or its key is longer.
    repeats = Retains(role, "device", block, margin_tokens=block + config.lookahead_tokens if has_head else 0)
    repeats = replace(repeats, capacity_tokens=layout.spare_tokens(longest))
    if role == "prefill" and config.lookahead_tokens > 1:  # its prompt is cut short, so its last keys have no lookahead
        repeats = replace(repeats, unkeyed_tokens=config.lookahead_tokens)
    is_dense = config.prefix_cache_retention_interval is None and not config.recurrent
    if config.family.resumes_anywhere or (is_dense and role != "decode"):
        return replace(repeats, every_tokens=block, in_output=True)
    if config.recurrent and (role == "decode" or config.host_pages):
        # Where a load brings the state, a hit may be one of attention alone. And a load replaces a partial hit.
        repeats = replace(repeats, one_per_path=True)
        if unit < block:
            return repeats
    if role == "decode" or has_head or (role == "prefill" and config.recurrent):  # whose prompt is cut short
        return repeats
    return replace(repeats, page_tokens=unit, at_prompt_end=True)


def _hit_unit(layout: Layout) -> int:
    """Keys are as short as the shortest block, and a state can be hit at any key."""
    config = layout.config
    if config.recurrent:
        return int(getattr(config, "prefix_match_unit", None) or layout.shortest_block_tokens)
    return int(config.block_size)
