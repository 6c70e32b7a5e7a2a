"""A case's `config`, one class for each family and policy. Names and defaults are upstream's where upstream has one."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from msgspec import Meta, Struct

from hybridcheck_reference import families
from hybridcheck_reference.events import Role, Tier
from hybridcheck_reference.families import Component, Family

MAX_TOKENS = 1 << 24
MAX_HOST_TOKENS = 1 << 26

Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Threshold = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Count = Annotated[int, Meta(ge=0, le=1 << 16)]

Ranks = Annotated[int, Meta(ge=1, le=2)]  # the witness has two heads

ModelName = Literal["witness", "real"]
HostLayout = Literal["page_first", "page_first_direct", "page_first_kv_split"]

# Poison, as 32-bit words. Both are NaN in float32 and in bfloat16.
UNWRITTEN = 0x7FFF7FFF
FREED = 0x7FFE7FFE
TORN = 0x7FFD7FFD  # stands for a row of which only some bytes changed, where an adapter cannot return the bytes


class Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What every family can set."""

    family: ClassVar[Family]
    policy: ClassVar[str]
    recurrent: ClassVar[bool] = False
    windowed: ClassVar[bool] = False
    storage_switch: ClassVar[str]  # the setting that turns the storage tier on

    device_tokens: Tokens = 16384
    host_pages: Count = 0
    chunked_prefill_size: Tokens = 8192
    batch_max_tokens: Tokens | None = None
    max_req_total_len: Tokens | None = None
    running_max_req_size: Annotated[int, Meta(ge=1, le=4096)] = 256
    mtp_step: Annotated[int, Meta(ge=0, le=8)] = 0
    pd_kv_page_size: Tokens = 1024
    # GPUs, as upstream counts them: `dp` replicas share out `tp`, and each has at least one.
    tp: Ranks = 1
    decode_tp: Ranks | None = None
    dp: Ranks = 1

    def __post_init__(self) -> None:
        if self.has_storage and not self.host_pages:
            raise ValueError("the disk tier is reached through the host tier; set host_pages above 0")
        if self.prefill_batch_tokens < self.chunked_prefill_size:
            raise ValueError("a chunk does not fit in a batch; raise batch_max_tokens to chunked_prefill_size or more")
        if self.host_pages * self.big_page_tokens > MAX_HOST_TOKENS:
            raise ValueError(
                f"{self.host_pages} host pages of {self.big_page_tokens} tokens pass the limit of {MAX_HOST_TOKENS} "
                "tokens; lower host_pages or the page size (linear_att_page_block_num is huge by default)"
            )

    @classmethod
    def like(cls, other: "Config") -> Self:
        """The same sizes in this policy's keys, so that a cache can run a case that was written for another policy."""
        shared = {key: getattr(other, key) for key in Config.__struct_fields__}
        return cls(**shared, **cls._keys_for(other))

    @classmethod
    def _keys_for(cls, other: "Config") -> dict[str, Any]:
        raise NotImplementedError

    def tp_of(self, role: Role) -> int:
        return self.decode_tp or self.tp if role == "decode" else self.tp

    def live_rows(self, component: Component, start: int, end: int) -> range:
        """The rows that tokens [start, end) leave and that a later token could read."""
        return range(component.num_rows) if component.kind == "recurrent" else range(start, end)

    @property
    def page_tokens(self) -> int:
        """Prefixes are named, and hits counted, in pages of this size."""
        raise NotImplementedError

    @property
    def big_page_tokens(self) -> int:
        """The size of a big tree node and of a host page."""
        return self.page_tokens

    @property
    def pd_page_tokens(self) -> int:
        return self.pd_kv_page_size

    @property
    def chunk_tokens(self) -> int:
        return self.chunked_prefill_size

    @property
    def has_storage(self) -> bool:
        raise NotImplementedError

    @property
    def ssm_dtype(self) -> str:
        return "float32"

    @property
    def tiers(self) -> tuple[Tier, ...]:
        """Those in use, nearest first."""
        return get_args(Tier)[: 1 + bool(self.host_pages) + self.has_storage]

    @property
    def geometry(self) -> str:
        """For a report."""
        return f"page {self.page_tokens}, {self._own_span}chunk {self.chunk_tokens}"

    @property
    def _own_span(self) -> str:
        return ""

    @property
    def checkpoint_slots(self) -> int:
        """How many copies of the recurrent state the cache has room for."""
        return 0

    @property
    def prefill_batch_tokens(self) -> int:
        return self.batch_max_tokens or 2 * self.chunked_prefill_size

    @property
    def max_request_tokens(self) -> int:
        return self.max_req_total_len or self.device_tokens


class LightLLMConfig(Config, frozen=True, kw_only=True):
    """The families that follow LightLLM's policy."""

    policy: ClassVar[str] = "lightllm"
    storage_switch: ClassVar[str] = "enable_disk_cache: true"

    enable_disk_cache: bool = False

    # Constants or environment variables upstream. At their defaults a tiny schedule never leaves the device.
    cpu_cache_min_load_tokens: Tokens = 128
    cpu_cache_min_prompt_tokens: Threshold = 256
    disk_cache_prompt_limit_length: Threshold = 2048
    token_hash_list_size: Tokens = 2048

    @property
    def has_storage(self) -> bool:
        return self.enable_disk_cache


class FullConfig(LightLLMConfig, frozen=True, kw_only=True):
    """Plain attention: KV per token, and nothing else."""

    family: ClassVar[Family] = families.FULL

    page_size: Tokens = 16

    @classmethod
    def _keys_for(cls, other: Config) -> dict[str, Any]:
        return {"page_size": other.page_tokens, "enable_disk_cache": other.has_storage}

    @property
    def page_tokens(self) -> int:
        return self.page_size


class ServerConfig(FullConfig, frozen=True, kw_only=True):
    """Whatever a live server runs. Its sizes are its own: these keys are ignored, and only stored cases have them."""

    family: ClassVar[Family] = families.SERVER

    device_tokens: Tokens = MAX_TOKENS


class LinearFullConfig(LightLLMConfig, frozen=True, kw_only=True):
    """Linear-attention layers between full-attention ones, as LightLLM caches them."""

    family: ClassVar[Family] = families.LINEAR_FULL
    recurrent: ClassVar[bool] = True

    linear_att_hash_page_size: Tokens = 512
    linear_att_page_block_num: Tokens = 10_000_000
    linear_att_cache_size: Count = 512
    linear_att_ssm_data_type: Literal["float32", "bfloat16"] = "float32"
    disable_linear_att_small_page_cpu_cache: bool = False

    @classmethod
    def _keys_for(cls, other: Config) -> dict[str, Any]:
        return {
            "linear_att_hash_page_size": other.page_tokens,
            "linear_att_cache_size": other.checkpoint_slots,
            "linear_att_ssm_data_type": other.ssm_dtype,
            "enable_disk_cache": other.has_storage,
        } | ({"linear_att_page_block_num": 1} if other.host_pages else {})  # a host page is a big page

    @property
    def checkpoint_slots(self) -> int:
        return self.linear_att_cache_size

    @property
    def _own_span(self) -> str:
        return f"big page {self.big_page_tokens}, {self.checkpoint_slots} checkpoint slots, "

    @property
    def page_tokens(self) -> int:
        return self.linear_att_hash_page_size

    @property
    def big_page_tokens(self) -> int:
        return self.linear_att_hash_page_size * self.linear_att_page_block_num

    @property
    def ssm_dtype(self) -> str:
        return self.linear_att_ssm_data_type


class SGLangConfig(Config, frozen=True, kw_only=True):
    """The families that follow SGLang's policy."""

    policy: ClassVar[str] = "sglang"
    storage_switch: ClassVar[str] = "hicache_storage_backend: file"

    page_size: Tokens = 64
    hicache_write_policy: Literal["write_through", "write_through_selective", "write_back"] = "write_through"
    hicache_storage_backend: Literal["file"] | None = None
    hicache_storage_prefetch_policy: Literal["best_effort", "wait_complete", "timeout"] = "timeout"
    prefetch_threshold: Tokens = 256
    anchored_walk: Literal["decode", "always", "never"] = "decode"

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


class MlaConfig(SGLangConfig, frozen=True, kw_only=True):
    """Multi-head latent attention: one latent and one rotary key for each token and layer."""

    family: ClassVar[Family] = families.MLA

    hicache_mem_layout: HostLayout = "page_first"


class DeepseekV4Config(SGLangConfig, frozen=True, kw_only=True):
    """A sliding window beside compressed entries."""

    family: ClassVar[Family] = families.DEEPSEEK_V4
    windowed: ClassVar[bool] = True

    page_size: Tokens = 256
    sliding_window: Annotated[int, Meta(ge=2, le=MAX_TOKENS)] = 128
    compress_ratios: tuple[Tokens, Tokens] = (4, 128)  # of the overlapping C4 layers, and of the C128 layers
    window_tokens: Tokens | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        fine, coarse = self.compress_ratios
        if fine >= coarse:
            raise ValueError(f"compress_ratios are {fine} and {coarse}; give the smaller one first, as in [4, 128]")
        if self.page_size % fine or self.page_size % coarse:
            raise ValueError(
                f"a page of {self.page_size} tokens would split a compressed entry; make page_size a multiple of both "
                f"compress_ratios ({fine} and {coarse})"
            )
        if (missing := 1 + self.mtp_step - self._spare_window_tokens) > 0:
            needed = (self.num_window_pages - -missing // self.page_size) * self.page_size
            raise ValueError(f"one request's window does not fit in its pool; set window_tokens to {needed} or more")

    def live_rows(self, component: Component, start: int, end: int) -> range:
        ratio = self.compress_ratios[component.level]
        if component.kind == "compressed":
            return range(start // ratio, end // ratio)
        kept = self.sliding_window - 1 if component.kind == "window" else end % ratio + component.num_groups * ratio
        return range(max(start, end - kept), end)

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
        return self.device_tokens + self.sliding_window + 2 * self.page_size + self.mtp_step

    @property
    def _spare_window_tokens(self) -> int:
        """What is left for a step beside the window and the page that is being filled."""
        return (self.num_window_pages + -self.sliding_window // self.page_size - 1) * self.page_size


CONFIGS: dict[tuple[str, str], type[Config]] = {
    (kind.family.name, kind.policy): kind
    for kind in (LinearFullConfig, DeepseekV4Config, MlaConfig, FullConfig, ServerConfig, MambaConfig, RadixConfig)
}


def config_class(family: str, policy: str | None = None) -> type[Config]:
    return CONFIGS[family, policy or families.FAMILIES[family].default_policy]


def policies_of(family: str) -> list[str]:
    return [policy for name, policy in CONFIGS if name == family]


@dataclass(frozen=True)
class Layout:
    """How much state a model keeps, per layer, in 32-bit words."""

    kv_layers: int
    kv_words: int
    linear_layers: int = 0
    conv_columns: int = 0
    conv_words: int = 0
    ssm_words: int = 0
    rotary_words: int = 0  # in MLA, the last of a row's words; the rest are the latent


@dataclass(frozen=True)
class RowShape:
    """One sort of row that DeepSeek-V4 stores. A row is its data and then its block scales, in 32-bit words."""

    layers: int
    data_words: int
    scale_words: int = 0

    @property
    def words(self) -> int:
        return self.data_words + self.scale_words
