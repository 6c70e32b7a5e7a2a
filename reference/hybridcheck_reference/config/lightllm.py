"""The keys of LightLLM's policy."""

from typing import Any, ClassVar, Literal

from hybridcheck_reference import families
from hybridcheck_reference.config.base import MAX_TOKENS, Config, Count, Threshold, Tokens
from hybridcheck_reference.families import Family

DECODE_HEADROOM_TOKENS = 8  # that a decode step takes beyond its need, so that the next ones take none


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

    @property
    def pool_tokens(self) -> int:
        """Those of `device_tokens` that can be allocated."""
        return self.device_tokens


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
    page_size: Tokens = 1  # of the KV pool's allocator

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("linear_att_hash_page_size", "pd_kv_page_size"):
            if getattr(self, key) % self.page_size:
                raise ValueError(f"{key} would split a page of KV; make it a multiple of page_size ({self.page_size})")

    @property
    def pool_tokens(self) -> int:
        return self.device_tokens - self.device_tokens % self.page_size

    @property
    def has_paged_kv(self) -> bool:
        return self.page_size > 1

    def paged_pool_tokens(self, longest: int) -> int:
        return (least := longest + self.paged_room_tokens) + -least % self.page_size

    @property
    def paged_room_tokens(self) -> int:
        """With paged KV, how far a request's slots may reach beyond its last token."""
        return 2 * (self.mtp_step + 1) + self.page_size + DECODE_HEADROOM_TOKENS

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
