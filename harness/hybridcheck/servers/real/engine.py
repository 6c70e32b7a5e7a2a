"""All that the real model needs to know of an engine: the module that starts it, its flags and its routes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hybridcheck.schedule.case import Mode
from hybridcheck.schedule.features import Feature
from hybridcheck_reference.config import LinearFullConfig
from hybridcheck_reference.weights.qwen import qwen_layout

Flags = dict[str, Any]  # a flag that takes no value has True
LOOPBACK = "127.0.0.1"
MAX_RUNNING_REQUESTS = 8
SPARE_TOKENS = 32  # of the pool, beyond the longest request. A scheduler admits one only with some room left


class Role(NamedTuple):
    name: str
    host: str
    flags: Flags
    gpus: range
    words: tuple[str, ...] = ()  # before the flags


class Model(NamedTuple):
    folder: Path
    dtype: str | None  # or else the checkpoint's
    is_ours: bool


@dataclass(frozen=True)
class Engine:
    name: str  # which is also that of its API and of its policy
    module: str
    roles: Callable[[LinearFullConfig, Mode, str, Model], list[Role]]  # on a device. The first takes the requests
    # What it can run, if its sources have that text.
    features: Mapping[Feature | Mode, str]
    needs: tuple[str, ...] = ()  # packages, beside those that it was installed with
    environment: Mapping[str, str] = field(default_factory=dict)
    alive_route: str = "/health"
    ready_route: str | None = None
    load: tuple[str, str] | None = None  # a route and its field, which is 0 once all requests have entered the cache
    takes_text: bool = False  # in place of token IDs
    nests_text_config: bool = False  # whether it knows Qwen3.5 only as the published checkpoints lay it out


def longest_request(config: LinearFullConfig) -> int:
    return min(config.max_request_tokens, config.device_tokens - SPARE_TOKENS)


def most_requests(config: LinearFullConfig) -> int:
    return min(config.running_max_req_size, MAX_RUNNING_REQUESTS)


def host_bytes(config: LinearFullConfig) -> int:
    """Of `host_pages` big pages in float16, each with its checkpoint. Half a page more allows for alignment."""
    layout = qwen_layout(config)
    halves = config.big_page_tokens * (layout.kv_layers + bool(config.mtp_step)) * layout.kv_words
    halves += layout.linear_layers * (layout.conv_columns * layout.conv_words + 2 * layout.ssm_words)
    return (2 * config.host_pages + 1) * halves
