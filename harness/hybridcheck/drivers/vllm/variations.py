"""The options of vLLM's scheduler and cache."""

from argparse import ArgumentParser
from dataclasses import fields
from typing import Any

from vllm.config import CacheConfig, SchedulerConfig
from vllm.engine.arg_utils import get_kwargs

from hybridcheck.session import variations_of
from vllm import EngineArgs


def variations() -> dict[str, Any]:
    parser, names = ArgumentParser(), {each.name for each in fields(EngineArgs)}
    definitions = get_kwargs(SchedulerConfig) | get_kwargs(CacheConfig)
    return variations_of(
        parser.add_argument(f"--{name}", **definitions[name]) for name in sorted(names & {*definitions})
    )
