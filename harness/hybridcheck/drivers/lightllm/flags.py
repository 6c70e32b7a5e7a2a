"""For `export`: the options with which a user would start a node on a real model."""

from typing import Any

from hybridcheck.session import Plan, events

from . import options as ours

SIZES = ("linear_att_hash_page_size", "linear_att_page_block_num", "chunked_prefill_size", "batch_max_tokens")
PASSED_ON = (
    *SIZES,
    "run_mode",
    "tp",
    "dp",
    "page_size",
    "enable_cpu_cache",
    "enable_disk_cache",
    "mtp_mode",
    "mtp_step",
)
POOLS = ("max_total_token_num", "linear_att_cache_size")
SPARE_TOKENS = 16
PD = {"pd_master_ip": "127.0.0.1", "pd_master_port": 30000, "pd_trans_mode": "nixl", "host": "127.0.0.2"}


def options_for(plan: Plan, role: events.Role, with_pools: bool) -> dict[str, Any]:
    config: Any = plan.config
    options, defaults = ours.options_for(config, role, plan), ours.default_options()
    names = [name for name in (*PASSED_ON, *(POOLS if with_pools else ())) if name in options and name in defaults]
    chosen = {name: options[name] for name in names if options[name] != defaults[name]}
    if with_pools:  # so that the router admits more than will fit, as it does on a busy server
        chosen["router_token_ratio"] = 1.0
        longest = max(len(request.prompt) + request.max_new_tokens for request in plan.requests.values())
        chosen["max_req_total_len"] = config.max_req_total_len or longest + SPARE_TOKENS
    if role != "main":  # a PD node refuses 127.0.0.1
        chosen |= PD | {"pd_kv_page_size": config.pd_kv_page_size}
    return chosen | dict(config.engine_options)
