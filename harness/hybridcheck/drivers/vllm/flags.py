"""For `export`: the options with which a user would start a node on a real model."""

from typing import Any

from hybridcheck.session import Plan, events

from .layout import Layout
from .options import engine_arguments, offloading_options

OURS = ("model", "worker_cls", "load_format", "enforce_eager", "dtype", "distributed_executor_backend")
POOLS = ("num_gpu_blocks_override", "max_model_len")
HOST_BYTES = 4 << 30  # since the witness's blocks are far smaller than a real model's


def options_for(plan: Plan, role: events.Role, with_pools: bool) -> dict[str, Any]:
    config: Any = plan.config
    layout, requests = Layout(config), plan.requests.values()
    longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
    host_options = config.kv_connector_extra_config
    if not config.connector:
        host_options = offloading_options(layout) | {"cpu_bytes_to_use": HOST_BYTES}
    options = engine_arguments(layout, role, longest, len(requests), host_options)
    # A run sizes these by its few requests, and a server by the config alone.
    options |= {"max_num_batched_tokens": config.chunked_prefill_size, "enable_prompt_tokens_details": True}
    options["max_num_seqs"] = min(config.running_max_req_size, config.chunked_prefill_size)
    if config.mtp_step:
        options["speculative_config"]["method"] = config.speculative_method
    if any(request.priority for request in requests):
        options["scheduling_policy"] = "priority"
    defaults = {"long_prefill_token_threshold": 0, "prefix_match_unit": None, "tensor_parallel_size": 1}
    defaults |= {"enable_mamba_shared_prefix_checkpoint": False, "enable_chunked_prefill": True}
    left_out = [*OURS, *(name for name, value in defaults.items() if options.get(name) == value)]
    if not with_pools:
        left_out += POOLS
    return {name: value for name, value in options.items() if name not in left_out} | dict(config.engine_options)
