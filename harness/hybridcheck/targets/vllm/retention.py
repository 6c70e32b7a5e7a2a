"""What vLLM is sure to leave in each tier."""

from msgspec.structs import replace

from hybridcheck.targets.vllm.layout import Layout
from hybridcheck_reference.events import Retains, Role


def retention(layout: Layout, role: Role, longest: int) -> list[Retains]:
    config = layout.config
    block, has_head = config.block_size, config.mtp_step > 0 and config.speculative_method == "mtp"
    # A draft head's cell depends on the next token, so the last block of a match is dropped, or its key is longer.
    nothing = Retains(role, "device", block, margin_tokens=has_head * (block + 1))
    device = nothing = replace(nothing, capacity_tokens=layout.spare_tokens(longest))
    is_dense = config.prefix_cache_retention_interval is None and not config.recurrent
    if config.family.resumes_anywhere or (is_dense and role != "decode"):
        device = replace(device, every_tokens=block, in_output=True)
    elif role != "decode" and not has_head and not (role == "prefill" and config.recurrent):  # which is cut short
        device = replace(device, page_tokens=getattr(config, "prefix_match_unit", None) or block, at_prompt_end=True)
    chunk = config.big_page_tokens
    host = replace(nothing, tier="host", page_tokens=chunk, capacity_tokens=config.host_pages * chunk)
    if config.kv_connector or config.kv_connector_extra_config:
        return [device]
    if config.family.resumes_anywhere:
        host = replace(host, every_tokens=chunk, margin_tokens=has_head * (chunk + 1))
    elif device.at_prompt_end and device.page_tokens == chunk:
        host = replace(host, at_prompt_end=True)
    return [device, host]
