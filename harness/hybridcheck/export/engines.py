"""What an export must know of each engine's server: its command, its defaults, and its routes."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hybridcheck.schedule.case import Case
from hybridcheck_reference.config import Config

Route = tuple[str, dict[str, Any]]  # to post to, and the body
RECURRENT_BLOCK_TOKENS = 1024  # vLLM raises the block size until a block is as large as a state


@dataclass(frozen=True)
class ExportedEngine:
    command: str  # in which `$MODEL` stands for the checkpoint
    defaults: Callable[[Config], dict[str, Any]]  # as config keys, where the engine's differ from a case's
    page_key: str
    flag: Callable[[str, Any], list[str]]
    environment: Mapping[str, str] = field(default_factory=dict)
    pause: tuple[Route, ...] = ()
    pause_in_batch: Mapping[str, str] = field(default_factory=dict)  # the variables that do it, if the routes do not
    evict: Callable[[Config, str], Route | None] = lambda config, tier: None  # with None, filler prompts must do it
    router: str = ""  # in front of a PD pair. Without one, the script calls the two nodes itself

    def pause_variables(self, case: Case) -> Mapping[str, str]:
        has_pause = any(action.pause for action in case.actions())
        return self.pause_in_batch if has_pause and len(case.submits()) > 1 else {}

    def flags(self, options: Mapping[str, Any]) -> Iterator[list[str]]:
        return filter(None, (self.flag(name, value) for name, value in options.items()))


def _flag(name: str, value: Any) -> list[str]:
    if value is None or value is False:
        return []
    if value is True:
        return [f"--{name}"]
    return [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]


def _vllm_flag(name: str, value: Any) -> list[str]:
    name = name.replace("_", "-")
    return [f"--no-{name}"] if value is False else _flag(name, "None" if value is None else value)


def _vllm_defaults(config: Config) -> dict[str, Any]:
    defaults = {"async_scheduling": True, "kv_load_failure_policy": "fail"}
    return defaults | {"block_size": RECURRENT_BLOCK_TOKENS} if config.recurrent else defaults


def _sglang_defaults(config: Config) -> dict[str, Any]:
    defaults = {"overlap_schedule": True, "disaggregation_decode_enable_radix_cache": False}
    return defaults if config.family.is_compressed else defaults | {"page_size": 1}


def _sglang_eviction(config: Config, tier: str) -> Route | None:
    """One flush empties the device and the host."""
    if tier == "storage":
        return "/hicache/storage-backend/clear", {}
    return None if tier == "device" and config.host_pages else ("/flush_cache", {})


ENGINES = {
    "vLLM": ExportedEngine(
        'vllm serve "$MODEL"',
        _vllm_defaults,
        "block_size",
        _vllm_flag,
        {"VLLM_SERVER_DEV_MODE": "1"},
        pause=(("/reset_prefix_cache?reset_running_requests=true", {}),),
        evict=lambda config, tier: (f"/reset_prefix_cache?reset_external={str(tier == 'host').lower()}", {}),
    ),
    "SGLang": ExportedEngine(
        'python -m sglang.launch_server --model-path "$MODEL"',
        _sglang_defaults,
        "page_size",
        lambda name, value: _flag(name.replace("_", "-"), value),
        pause=(("/pause_generation", {"mode": "retract"}), ("/continue_generation", {})),
        pause_in_batch={"SGLANG_TEST_RETRACT": "1"},  # the route first waits for the step in flight
        evict=_sglang_eviction,
        router="python -m sglang_router.launch_router --pd-disaggregation --prefill {prefill} 8998 --decode {decode}",
    ),
    "LightLLM": ExportedEngine(
        'python -m lightllm.server.api_server --model_dir "$MODEL"',
        lambda config: {},
        "linear_att_hash_page_size",
        _flag,
        router='python -m lightllm.server.api_server --model_dir "$MODEL" --run_mode pd_master',
    ),
}
