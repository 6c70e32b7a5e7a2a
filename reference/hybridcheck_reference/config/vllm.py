"""The keys of vLLM's policy. It has names of its own for some that all policies share."""

from math import gcd
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field

from hybridcheck_reference import families
from hybridcheck_reference.config.base import MAX_TOKENS, Compressed, Config, Module, Threshold, Tokens, Windowed
from hybridcheck_reference.families import Family

# By its bare name, vLLM would put a connector of its own in the place of one that it cannot import.
FULL_NAMES = {"LMCacheMPConnector": "lmcache.integration.vllm.lmcache_mp_connector:LMCacheMPConnector"}


class VllmConfig(Config, frozen=True, kw_only=True):
    """Plain attention."""

    family: ClassVar[Family] = families.FULL
    policy: ClassVar[str] = "vllm"
    storage_switch: ClassVar[str] = "policy: sglang"

    chunked_prefill_size: Tokens = field(default=8192, name="max_num_batched_tokens")
    max_req_total_len: Tokens | None = field(default=None, name="max_model_len")
    running_max_req_size: Annotated[int, Meta(ge=1, le=4096)] = field(default=256, name="max_num_seqs")
    mtp_step: Annotated[int, Meta(ge=0, le=8)] = field(default=0, name="num_speculative_tokens")
    overlap_schedule: bool = field(default=False, name="async_scheduling")

    block_size: Tokens = 16
    num_gpu_blocks_override: Annotated[int, Meta(ge=2, le=1 << 20)] | None = None  # or it follows from device_tokens
    long_prefill_token_threshold: Threshold = 0
    prefix_cache_retention_interval: Threshold | None = 0
    speculative_method: Literal["mtp", "multi_module_mtp", "ngram"] = "mtp"
    enable_kv_cache_events: bool = False
    # Of the offloading connector, or of the one that is named as `module:Class` in its place.
    kv_connector: Annotated[str, Meta(pattern=r"^([\w.]+:)?\w+$")] | None = None
    kv_connector_extra_config: dict[str, Any] = field(default_factory=dict)
    connector_hooks: Module | None = None
    blocks_per_chunk: Annotated[int, Meta(ge=1, le=64)] = 1
    offload_prompt_only: bool = True
    kv_load_failure_policy: Literal["recompute", "fail"] = "recompute"
    eviction_policy: Literal["lru", "arc"] = "lru"
    store_threshold: Annotated[int, Meta(ge=0, le=16)] = 0
    async_init: bool = False
    store_trigger: Literal["on_compute", "on_preemption"] = "on_compute"
    secondary_tier: Literal["fs"] | None = None  # behind the host's memory. A schedule sees the two as one tier
    pd_connector: Literal["nixl", "mooncake"] = "nixl"
    mooncake_mode: Literal["push", "pull", "layerwise"] = "push"
    # NIXL's.
    nixl_mode: Literal["pull", "push"] = "pull"
    kv_buffer_device: Literal["cuda", "cpu"] = "cuda"

    def __post_init__(self) -> None:
        if self.batch_max_tokens:
            raise ValueError("vLLM has one budget for a batch; set max_num_batched_tokens, and drop batch_max_tokens")
        super().__post_init__()
        if (self.kv_connector or self.kv_connector_extra_config) and not self.host_pages:
            raise ValueError("a connector is run as the host tier; set host_pages above 0")
        if self.pd_connector != "nixl" and (self.nixl_mode, self.kv_buffer_device) != ("pull", "cuda"):
            raise ValueError("nixl_mode and kv_buffer_device are NIXL's; drop them, or pd_connector")
        if (self.prefix_cache_retention_interval or 0) % self.block_size:
            raise ValueError("states are kept at the ends of blocks; make the retention interval a multiple of one")

    @classmethod
    def _keys_for(cls, other: Config) -> dict[str, Any]:
        own = {"mamba_ssm_cache_dtype": other.ssm_dtype} if cls.recurrent else {}
        in_production = {"overlap_schedule": True, "kv_load_failure_policy": "fail"}
        return {"block_size": other.page_tokens, "batch_max_tokens": None, **in_production, **own}

    @property
    def lookahead_tokens(self) -> int:
        """How many later tokens a draft head's cell depends on."""
        if self.speculative_method == "multi_module_mtp":
            return self.mtp_step
        return int(self.mtp_step > 0 and self.speculative_method == "mtp")

    @property
    def failed_load_ends_request(self) -> bool:
        return self.kv_load_failure_policy == "fail"

    @property
    def ssm_dtype(self) -> str:
        return getattr(self, "mamba_ssm_cache_dtype", "float32")

    @property
    def page_tokens(self) -> int:
        return self.block_size

    @property
    def big_page_tokens(self) -> int:
        return self.block_size * self.blocks_per_chunk

    @property
    def pd_page_tokens(self) -> int:
        return self.block_size

    @property
    def has_storage(self) -> bool:
        return False

    @property
    def connector(self) -> str:
        if self.kv_connector in (None, "OffloadingConnector"):
            return ""
        return FULL_NAMES.get(self.kv_connector, self.kv_connector)

    @property
    def has_offload_files(self) -> bool:
        return bool(self.secondary_tier) or "secondary_tiers" in self.kv_connector_extra_config

    @property
    def may_share_tiers(self) -> bool:
        return self.kv_connector is not None or self.has_offload_files


class VllmMambaConfig(VllmConfig, frozen=True, kw_only=True):
    """Linear-attention layers between full-attention ones."""

    family: ClassVar[Family] = families.LINEAR_FULL
    recurrent: ClassVar[bool] = True

    mamba_ssm_cache_dtype: Literal["float32", "bfloat16"] = "float32"
    prefix_match_unit: Tokens | None = None
    enable_mamba_shared_prefix_checkpoint: bool = False
    prefill_checkpoint_alignment: Tokens | None = None  # the layer's: where its kernel can export a state in a chunk
    mamba_checkpoint_backoff: bool = False  # the PD connector's
    num_mamba_groups: Literal[1, 2, 4] = 1  # the model's: its recurrent layers for each full-attention one

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block_size % (self.prefix_match_unit or 1):
            raise ValueError("prefix_match_unit must divide block_size")


class VllmWindowConfig(Windowed, VllmConfig, frozen=True, kw_only=True):
    """Sliding-window layers between full-attention ones."""

    family: ClassVar[Family] = families.WINDOW_FULL
    windowed: ClassVar[bool] = True

    sliding_window: Annotated[int, Meta(ge=2, le=MAX_TOKENS)] = 128
    window_block_size: Tokens | None = None  # of the window's group

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block_size % (self.window_block_size or 1):
            raise ValueError("window_block_size must divide block_size")

    @classmethod
    def _keys_for(cls, other: Config) -> dict[str, Any]:
        assert isinstance(other, Windowed)
        return super()._keys_for(other) | {"sliding_window": other.sliding_window}

    @property
    def _own_span(self) -> str:
        return f"window {self.sliding_window}, "


class VllmMambaWindowConfig(VllmWindowConfig, frozen=True, kw_only=True):
    """Linear-attention layers too."""

    family: ClassVar[Family] = families.LINEAR_WINDOW_FULL
    recurrent: ClassVar[bool] = True

    mamba_ssm_cache_dtype: Literal["float32", "bfloat16"] = "float32"
    prefix_match_unit: Tokens | None = None
    enable_mamba_shared_prefix_checkpoint: bool = False
    prefill_checkpoint_alignment: Tokens | None = None
    mamba_checkpoint_backoff: bool = False
    num_mamba_groups: Literal[1, 2, 4] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prefix_match_unit not in (None, self.window_block_size or self.block_size):
            raise ValueError("a window is hit only in whole blocks; set window_block_size to prefix_match_unit")


class VllmV4Config(Compressed, VllmWindowConfig, frozen=True, kw_only=True):
    """A sliding window beside compressed entries. Each compressor's state is a window group too."""

    family: ClassVar[Family] = families.DEEPSEEK_V4

    block_size: Tokens = 256
    compress_ratios: tuple[Tokens, Tokens] = (4, 128)

    def __post_init__(self) -> None:
        self.check_ratios("block_size", self.block_size)
        super().__post_init__()

    @classmethod
    def _keys_for(cls, other: Config) -> dict[str, Any]:
        assert isinstance(other, Compressed)
        own = {"compress_ratios": other.compress_ratios, "window_block_size": gcd(other.page_tokens, 64)}
        return super()._keys_for(other) | own
