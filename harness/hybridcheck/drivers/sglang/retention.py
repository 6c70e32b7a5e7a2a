"""What SGLang's scheduler is sure to leave in each tier, and what it would leave but for a known defect."""

from typing import Any

from msgspec.structs import replace

from hybridcheck.session import declarations
from hybridcheck_reference.events import Event, Intends, Retains, Role

from .options import RADIX_OPTION, STATE_SLOTS_PER_REQUEST

LEAST_LOAD_TOKENS = 10  # its `load_back_threshold`


def retention(config: Any, role: Role, options: dict[str, Any]) -> list[Event]:
    if role == "decode" and not options.get(RADIX_OPTION):
        return [Retains(role, "device", capacity_tokens=0)]
    declared = list[Event]()
    for each in declarations(config, role):
        if config.recurrent and config.windowed and role == "decode":
            each = Retains(role, each.tier, one_per_path=True)
        elif config.recurrent and config.windowed and each.decode_every_tokens:
            each = _states(
                replace(each, at_prompt_end=False, at_output_end=True, decode_every_tokens=None, one_per_path=True),
                config,
                role,
            )
        elif config.recurrent and each.at_output_end:
            each = _states(each, config, role)
        elif config.windowed and role == "decode":
            if config.page_size > 1 and each.tier == "device":  # the window then comes with the handoff
                declared.append(Intends(role, replace(each, pins_sessions=False), "short-window"))
            # It stops short where less than a window is live before its limit, even of a hit that it gave before.
            each = replace(each, margin_tokens=2 * each.margin_tokens + config.page_size, one_per_path=True)
            each = each if config.page_size > 1 else Retains(role, each.tier)
        if config.mtp_step and config.speculative_algorithm == "EAGLE" and not config.recurrent:
            # A key is of pairs of tokens, so the last one that was computed has none.
            each = replace(each, margin_tokens=each.margin_tokens + 1, unkeyed_tokens=1)
        if each.tier != "device":
            each = replace(
                each,
                min_tokens=max(each.min_tokens, LEAST_LOAD_TOKENS),
                shares_loads=config.hicache_write_policy != "write_back",
            )
            each = (
                each
                if options.get("enable_hierarchical_cache") or not config.host_pages
                else Retains(role, each.tier, capacity_tokens=0)
            )
        each = replace(each, pins_sessions=False)
        if config.windowed and each.tier != "device":  # a node that has been backed up may gain a window later
            if each.tier == "host":
                declared.append(Intends(role, each, "late-window"))
            each = replace(each, keeps_shared_points=False)
        if each.tier == "storage" and config.hicache_write_policy == "write_back":
            declared.append(Intends(role, each, "unbacked-anchor"))
            each = replace(each, extends_device_hits=False)
        declared.append(each)
    return declared


def _states(retains: Retains, config: Any, role: Role) -> Retains:
    """Without `extra_buffer` the live state is published, and with it the last snapshot."""
    retains = replace(retains, capacity_points=config.max_mamba_cache_size // STATE_SLOTS_PER_REQUEST)
    strategy, interval = config.mamba_radix_cache_strategy, config.snapshot_interval_tokens
    if config.mtp_step:  # the last step's state may lie beyond the last token
        return replace(retains, at_output_end=False)
    if strategy == "no_buffer" or (strategy == "auto" and config.page_size == 1 and not config.overlap_schedule):
        return retains
    if config.enable_mixed_chunk:  # in whose batches a decoding request takes no snapshot
        return replace(retains, at_output_end=False)
    if interval == config.page_size and role != "decode":
        return retains
    return replace(retains, at_output_end=False, decode_every_tokens=interval)
