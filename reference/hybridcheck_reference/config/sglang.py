"""The keys of SGLang's policy."""

from math import lcm
from typing import Annotated, Any, ClassVar, Literal, get_args

from msgspec import Meta, field

from hybridcheck_reference import families
from hybridcheck_reference.config.base import MAX_TOKENS, Compressed, Config, Count, Module, Tokens, Windowed
from hybridcheck_reference.families import Family

HostLayout = Literal["page_first", "page_first_direct", "page_first_kv_split"]


class SGLangConfig(Config, frozen=True, kw_only=True):
    """The families that follow SGLang's policy."""

    policy: ClassVar[str] = "sglang"
    storage_switch: ClassVar[str] = "hicache_storage_backend: file"
    common_layouts: ClassVar[tuple[str, ...]] = ("page_first",)  # of the host, which any cache of the family has

    page_size: Tokens = 64
    hicache_write_policy: Literal["write_through", "write_through_selective", "write_back"] = "write_through"
    hicache_storage_backend: Annotated[str, Meta(pattern=r"^(file|[\w.]+:\w+)$")] | None = None
    hicache_storage_backend_extra_config: dict[str, Any] = field(default_factory=dict)
    connector_hooks: Module | None = None
    hicache_storage_prefetch_policy: Literal["best_effort", "wait_complete", "timeout"] = "timeout"
    prefetch_threshold: Tokens = 256
    anchored_walk: Literal["decode", "always", "never"] = "decode"
    hicache_mem_layout: HostLayout | Literal["layer_first", "page_head"] = "page_first"
    # Only SGLang's own scheduler has these, and the keys of its Mamba cache below.
    hicache_io_backend: Literal["kernel", "direct"] = "kernel"
    disaggregation_transfer_backend: Literal["mooncake", "nixl"] = "mooncake"
    speculative_algorithm: Literal["NGRAM", "EAGLE", "DFLASH"] = "NGRAM"
    enable_unified_memory: bool = False
    enable_mixed_chunk: bool = False
    enable_kv_cache_events: bool = False
    disaggregation_decode_enable_radix_cache: bool = True
    lift_decode_radix_refusal: bool = False  # runs what SGLang refuses at start-up, for whoever is building it
    node_order: Annotated[str, Meta(pattern="^(P+D[PD]*|D+P[PD]*)$", max_length=64)] = "PD"  # they step in these turns

    @classmethod
    def _keys_for(cls, other: Config) -> dict[str, Any]:
        return {"page_size": other.page_tokens, "hicache_storage_backend": "file" if other.has_storage else None}

    @property
    def page_tokens(self) -> int:
        return self.page_size

    @property
    def pd_page_tokens(self) -> int:
        return -(-self.pd_kv_page_size // self.page_size) * self.page_size

    @property
    def has_storage(self) -> bool:
        return self.hicache_storage_backend is not None

    @property
    def connector(self) -> str:
        return "" if self.hicache_storage_backend in (None, "file") else self.hicache_storage_backend

    @property
    def has_scheduler_layout(self) -> bool:
        """Whether only SGLang's own scheduler has its host layout."""
        return self.hicache_mem_layout not in self.common_layouts


class RadixConfig(SGLangConfig, frozen=True, kw_only=True):
    """Plain attention."""

    family: ClassVar[Family] = families.FULL

    page_size: Tokens = 1


class MambaConfig(SGLangConfig, frozen=True, kw_only=True):
    """Linear-attention layers between full-attention ones, as SGLang caches them."""

    family: ClassVar[Family] = families.LINEAR_FULL
    recurrent: ClassVar[bool] = True

    page_size: Tokens = 1
    max_mamba_cache_size: Count = 512
    mamba_ssm_dtype: Literal["float32", "bfloat16"] = "float32"
    mamba_radix_cache_strategy: Literal["auto", "no_buffer", "extra_buffer", "extra_buffer_lazy"] = "auto"
    hybrid_cache_checkpoints_level: Literal[2, 3] = 2
    mamba_track_interval: Tokens = 256
    mamba_chunk_size: Annotated[int, Meta(ge=4, le=MAX_TOKENS)] = 64  # the model's: the grid of its prefill's states

    @classmethod
    def _keys_for(cls, other: Config) -> dict[str, Any]:
        own = {"max_mamba_cache_size": other.checkpoint_slots, "mamba_ssm_dtype": other.ssm_dtype}
        return super()._keys_for(other) | own

    @property
    def checkpoint_slots(self) -> int:
        return self.max_mamba_cache_size

    @property
    def ssm_dtype(self) -> str:
        return self.mamba_ssm_dtype

    @property
    def snapshot_interval_tokens(self) -> int:
        """Where SGLang's scheduler tracks a state while it decodes."""
        return lcm(self.mamba_track_interval, self.mamba_chunk_size, self.page_size)


class MlaConfig(SGLangConfig, frozen=True, kw_only=True):
    """Multi-head latent attention: one latent and one rotary key for each token and layer."""

    family: ClassVar[Family] = families.MLA
    common_layouts: ClassVar[tuple[str, ...]] = get_args(HostLayout)


class WindowConfig(Windowed, SGLangConfig, frozen=True, kw_only=True):
    """Sliding-window layers between full-attention ones."""

    family: ClassVar[Family] = families.WINDOW_FULL
    windowed: ClassVar[bool] = True

    sliding_window: Annotated[int, Meta(ge=2, le=MAX_TOKENS)] = 128
    window_tokens: Tokens | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # A request keeps the window behind its last checkpoint too.
        if (missing := 1 + self.mtp_step + self.checkpoint_interval_tokens - self._spare_window_tokens) > 0:
            needed = (self.num_window_pages - -missing // self.page_size) * self.page_size
            raise ValueError(f"one request's window does not fit in its pool; set window_tokens to {needed} or more")

    @classmethod
    def _keys_for(cls, other: Config) -> dict[str, Any]:
        model = ("sliding_window", "compress_ratios")
        return super()._keys_for(other) | {key: getattr(other, key) for key in model if hasattr(other, key)}

    @property
    def chunk_tokens(self) -> int:
        return min(self.chunked_prefill_size, self._spare_window_tokens if self.window_tokens else MAX_TOKENS)

    @property
    def num_window_pages(self) -> int:
        """Left unset, the pool is too large ever to run out before the Full slots do."""
        return -(-(self.window_tokens or self._ample_window_tokens) // self.page_size)

    @property
    def _own_span(self) -> str:
        return f"window {self.sliding_window}, "

    @property
    def _ample_window_tokens(self) -> int:
        beyond = self.sliding_window + 2 * self.page_size + self.mtp_step + self.checkpoint_interval_tokens
        return self.device_tokens + beyond

    @property
    def _spare_window_tokens(self) -> int:
        """What is left for a step beside the window and the page that is being filled."""
        return (self.num_window_pages + -self.sliding_window // self.page_size - 1) * self.page_size


class LinearWindowConfig(WindowConfig, frozen=True, kw_only=True):
    """Linear-attention layers too."""

    family: ClassVar[Family] = families.LINEAR_WINDOW_FULL
    recurrent: ClassVar[bool] = True

    max_mamba_cache_size: Count = 512
    mamba_ssm_dtype: Literal["float32", "bfloat16"] = "float32"
    mamba_track_interval: Tokens = 256
    # SGLang's models of this family refuse `no_buffer`.
    mamba_radix_cache_strategy: Literal["extra_buffer", "extra_buffer_lazy"] = "extra_buffer"
    hybrid_cache_checkpoints_level: Literal[2, 3] = 2
    mamba_chunk_size: Annotated[int, Meta(ge=4, le=MAX_TOKENS)] = 4  # so that a prefill can leave a state at any page

    @property
    def checkpoint_slots(self) -> int:
        return self.max_mamba_cache_size

    @property
    def checkpoint_interval_tokens(self) -> int:
        return lcm(self.mamba_track_interval, self.page_size)

    @property
    def snapshot_interval_tokens(self) -> int:
        return lcm(self.checkpoint_interval_tokens, self.mamba_chunk_size)

    @property
    def ssm_dtype(self) -> str:
        return self.mamba_ssm_dtype

    @property
    def _own_span(self) -> str:
        checkpoints = f"{self.checkpoint_slots} checkpoint slots, interval {self.checkpoint_interval_tokens}"
        return f"window {self.sliding_window}, {checkpoints}, "


class DeepseekV4Config(Compressed, WindowConfig, frozen=True, kw_only=True):
    """A sliding window beside compressed entries."""

    family: ClassVar[Family] = families.DEEPSEEK_V4

    page_size: Tokens = 256
    compress_ratios: tuple[Tokens, Tokens] = (4, 128)

    def __post_init__(self) -> None:
        self.check_ratios("page_size", self.page_size)
        super().__post_init__()
