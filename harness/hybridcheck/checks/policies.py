"""The cache policies that are known exactly, and so can be predicted."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from hybridcheck_reference.config import (
    MAX_TOKENS,
    Config,
    DeepseekV4Config,
    LightLLMConfig,
    MambaConfig,
    SGLangConfig,
    WindowConfig,
)
from hybridcheck_reference.events import Role
from hybridcheck_reference.rules.base import Rules
from hybridcheck_reference.rules.lightllm.cache import LightLLMRules
from hybridcheck_reference.rules.prompts import Prompts
from hybridcheck_reference.rules.sglang.cache import SGLangRules

Span = tuple[str, int, int]  # a kind of page, and its tokens


class Policy(ABC):
    traits: frozenset[str]  # which some paths need
    caches_output: bool
    holds_until_offloaded: bool  # whether a request keeps its memory until its offload has ended

    def has_rules(self, config: Config) -> bool:
        return True

    @abstractmethod
    def rules(self, config: Config, role: Role, prompts: Prompts, paths: Counter[str]) -> Rules: ...

    def handoff_pages(self, config: Config, first: int, length: int) -> Iterator[Span]:
        """With the `first` tokens that the decode worker restored itself, these tile the prompt."""
        size = config.pd_page_tokens
        yield from (("kv", start, min(start + size, length)) for start in range(first, length, size))
        kinds = {component.page_kind for component in config.family.components if component.kind == "recurrent"}
        yield from ((kind, length, length) for kind in kinds)

    def with_ample_memory(self, config: Config) -> Config:
        """With pools that never run out, and the same in all else."""
        host_pages = min(MAX_TOKENS // config.big_page_tokens, 1 << 16) if config.host_pages else 0
        sizes = {"chunked_prefill_size": config.chunk_tokens, "max_req_total_len": config.max_request_tokens}
        return replace(config, device_tokens=MAX_TOKENS, host_pages=max(host_pages, config.host_pages), **sizes)


class LightLLMPolicy(Policy):
    traits, caches_output, holds_until_offloaded = frozenset({"big pages"}), False, True

    def rules(self, config: Config, role: Role, prompts: Prompts, paths: Counter[str]) -> Rules:
        assert isinstance(config, LightLLMConfig)
        return LightLLMRules(config, role, prompts, paths)


class SGLangPolicy(Policy):
    traits, caches_output, holds_until_offloaded = frozenset({"hicache"}), True, False

    def has_rules(self, config: Config) -> bool:
        return not isinstance(config, MambaConfig)

    def rules(self, config: Config, role: Role, prompts: Prompts, paths: Counter[str]) -> Rules:
        assert isinstance(config, SGLangConfig)
        return SGLangRules(config, role, prompts, paths)

    def handoff_pages(self, config: Config, first: int, length: int) -> Iterator[Span]:
        yield from super().handoff_pages(config, first, length)
        if isinstance(config, WindowConfig):
            tail_start = max(0, length - 1 - max(config.sliding_window, config.page_size))
            yield "swa", tail_start - tail_start % config.page_size, length
        if isinstance(config, DeepseekV4Config) and length % config.compress_ratios[1]:
            yield "c128_ring", length, length

    def with_ample_memory(self, config: Config) -> Config:
        ample = super().with_ample_memory(config)
        return replace(ample, window_tokens=None) if isinstance(config, WindowConfig) else ample


class VllmPolicy(Policy):
    """Only its keys are known here. vLLM itself is held to what it declares that it retains."""

    traits, caches_output, holds_until_offloaded = frozenset(), True, False

    def has_rules(self, config: Config) -> bool:
        return False

    def rules(self, config: Config, role: Role, prompts: Prompts, paths: Counter[str]) -> Rules:
        raise NotImplementedError


POLICIES: dict[str, Policy] = {"lightllm": LightLLMPolicy(), "sglang": SGLangPolicy(), "vllm": VllmPolicy()}
