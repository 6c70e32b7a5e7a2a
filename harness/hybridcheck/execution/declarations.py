"""What a cache with LightLLM's or SGLang's policy says that it retains, for the targets that have one."""

from collections.abc import Iterator

from msgspec.structs import replace

from hybridcheck_reference.config import Config, LightLLMConfig, MambaConfig, SGLangConfig, WindowConfig
from hybridcheck_reference.events import Retains, Role


def declarations(config: Config, role: Role) -> list[Retains]:
    if isinstance(config, LightLLMConfig):
        return [*_lightllm(config, role)]
    assert isinstance(config, SGLangConfig)
    return [*_sglang(config, role)]


def _lightllm(config: LightLLMConfig, role: Role) -> Iterator[Retains]:
    page, big_page = config.page_tokens, config.big_page_tokens
    keyed_tokens = config.token_hash_list_size * page  # a longer prompt's end has no key
    device = Retains(role, "device", page, big_page, True, capacity_tokens=min(config.device_tokens, keyed_tokens))
    if config.recurrent:
        device = replace(device, capacity_points=config.checkpoint_slots)
    if role == "decode":  # which is sent no state that it could keep as a checkpoint, and has no other tier
        yield replace(device, every_tokens=None, at_prompt_end=False) if config.recurrent else device
        return
    host = replace(
        device,
        tier="host",
        at_prompt_end=not getattr(config, "disable_linear_att_small_page_cpu_cache", False),
        capacity_tokens=min(config.host_pages * big_page, keyed_tokens),
        capacity_points=config.host_pages,
        min_tokens=max(config.cpu_cache_min_load_tokens, config.cpu_cache_min_prompt_tokens),
    )
    storage = replace(host, tier="storage", min_tokens=max(host.min_tokens, config.disk_cache_prompt_limit_length))
    yield from (device, host, storage)


def _sglang(config: SGLangConfig, role: Role) -> Iterator[Retains]:
    page = config.page_tokens
    device = Retains(role, "device", page, page, in_output=True)
    if isinstance(config, MambaConfig):
        slots = config.checkpoint_slots  # and `mamba_path_state_cap` is 1 by default
        device = Retains(role, "device", page, at_output_end=True, capacity_points=slots, one_per_path=True)
    elif isinstance(config, WindowConfig) and role == "decode":  # the window always comes with the handoff
        device = replace(device, margin_tokens=max(config.sliding_window, page))
    elif isinstance(config, WindowConfig):
        capacity = min(config.device_tokens, config.window_tokens or config.device_tokens)
        device = Retains(role, "device", page, at_prompt_end=True, at_output_end=True, capacity_tokens=capacity)
        if interval := config.checkpoint_interval_tokens:
            device = replace(
                device, at_output_end=False, decode_every_tokens=interval, capacity_points=config.checkpoint_slots
            )
    host = replace(device, tier="host", capacity_tokens=config.host_pages * page)
    if config.hicache_write_policy == "write_through_selective":  # which keeps only what was hit
        host = Retains(role, "host", variant="selective")
    storage = replace(host, tier="storage", min_tokens=config.prefetch_threshold, variant="")
    if config.hicache_storage_prefetch_policy == "best_effort":  # which does not wait for it
        storage = Retains(role, "storage")
    yield device
    for outer in (host, storage):
        yield replace(outer, fills_on_eviction=config.hicache_write_policy == "write_back")
