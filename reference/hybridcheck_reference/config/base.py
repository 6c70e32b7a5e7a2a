"""The keys that every family has, under every policy."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from msgspec import Meta, Struct, field

from hybridcheck_reference.events import Role, Tier
from hybridcheck_reference.families import Component, Family

MAX_TOKENS = 1 << 24
MAX_HOST_TOKENS = 1 << 26

Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Threshold = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Count = Annotated[int, Meta(ge=0, le=1 << 16)]

Ranks = Annotated[int, Meta(ge=1, le=2)]  # the witness has two heads
Width = Annotated[int, Meta(ge=1, le=64)]
Module = Annotated[str, Meta(pattern=r"^[\w.]+$")]
LINEAR_LAYERS = 4  # of the witness
STATE_SHAPE_KEYS = ("linear_conv_kernel_dim", "conv_words", "ssm_words")

ModelName = Literal["witness", "real"]


class Windowed:
    """A config of any policy whose model has a sliding window."""

    __slots__ = ()
    sliding_window: int


class Compressed(Windowed):
    """And DeepSeek-V4's compressed entries."""

    __slots__ = ()
    compress_ratios: tuple[int, int]  # of the overlapping C4 layers, and of the C128 layers

    def check_ratios(self, key: str, page_tokens: int) -> None:
        fine, coarse = self.compress_ratios
        if fine >= coarse:
            raise ValueError(f"compress_ratios are {fine} and {coarse}; give the smaller one first, as in [4, 128]")
        if page_tokens % fine or page_tokens % coarse:
            raise ValueError(
                f"a page of {page_tokens} tokens would split a compressed entry; make {key} a multiple of both "
                f"compress_ratios ({fine} and {coarse})"
            )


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
    # How a transfer between workers fails. status: half of it lands, and it is then reported. raise: the call that
    # would start it raises. late: it is reported at once, and lands all the same, even after its handle is released.
    pd_fault: Literal["status", "raise", "late"] = "status"
    # GPUs, as upstream counts them: `dp` replicas share out `tp`, and each has at least one.
    tp: Ranks = 1
    decode_tp: Ranks | None = None
    dp: Ranks = 1
    overlap_schedule: bool = False
    # The sizes that a decode batch is padded to. Left out, they are the powers of two.
    cuda_graph_bs: Annotated[tuple[Width, ...], Meta(max_length=64)] | None = None
    # The witness's recurrent state, in each layer: a conv array for each of `conv_words`, and then the SSM's.
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2, le=16)] = 4
    conv_words: Annotated[tuple[Width, ...], Meta(min_length=1, max_length=8)] = (4,)
    ssm_words: Width | None = None
    engine_options: dict[str, Any] = field(default_factory=dict)  # an outside engine is given these as they are

    def __post_init__(self) -> None:
        if self.has_other_state_shapes and not self.recurrent:
            raise ValueError(f"this family has no recurrent state; drop {', '.join(STATE_SHAPE_KEYS)}")
        if self.has_storage and not self.host_pages:
            raise ValueError("the disk tier is reached through the host tier; set host_pages above 0")
        if self.prefill_batch_tokens < self.chunked_prefill_size:
            raise ValueError("a chunk does not fit in a batch; raise batch_max_tokens to chunked_prefill_size or more")
        if self.host_pages * self.big_page_tokens > MAX_HOST_TOKENS:
            raise ValueError(
                f"{self.host_pages} host pages of {self.big_page_tokens} tokens pass the limit of {MAX_HOST_TOKENS} "
                "tokens; lower host_pages or the page size (linear_att_page_block_num is huge by default)"
            )

    def __hash__(self) -> int:
        return hash(repr(self))  # some values are dicts

    @classmethod
    def like(cls, other: "Config") -> Self:
        """The same sizes in this policy's keys, so that a cache can run a case that was written for another policy."""
        shared = {key: getattr(other, key) for key in Config.__struct_fields__}
        return cls(**shared | cls._keys_for(other))

    @classmethod
    def spelled(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """With this policy's names for the keys that all share."""
        names = dict(zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True))
        return {names.get(key, key): value for key, value in values.items()}

    @classmethod
    def _keys_for(cls, other: "Config") -> dict[str, Any]:
        raise NotImplementedError

    def tp_of(self, role: Role) -> int:
        return self.decode_tp or self.tp if role == "decode" else self.tp

    def live_rows(self, component: Component, start: int, end: int) -> range:
        """The rows that tokens [start, end) leave and that a later token could read."""
        if component.kind == "recurrent":
            return range(self.linear_conv_kernel_dim - 1 if component.name == "conv" else 1)
        if component.kind == "window" and isinstance(self, Windowed):
            return range(max(start, end - self.sliding_window + 1), end)
        if isinstance(self, Compressed):
            ratio = self.compress_ratios[component.level]
            if component.kind == "compressed":
                return range(start // ratio, end // ratio)
            return range(max(start, end - end % ratio - component.num_groups * ratio), end)
        return range(start, end)

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        """The arrays of the witness's recurrent state, in 32-bit words: [layer, column, word], then [layer, word]."""
        conv = [(LINEAR_LAYERS, self.linear_conv_kernel_dim - 1, words) for words in self.conv_words]
        ssm = (LINEAR_LAYERS, self.ssm_words or (8 if self.ssm_dtype == "float32" else 4))
        return [*conv, ssm] if self.recurrent else []

    @property
    def has_other_state_shapes(self) -> bool:
        return (self.linear_conv_kernel_dim, self.conv_words, self.ssm_words) != (4, (4,), None)

    @property
    def page_tokens(self) -> int:
        """Prefixes are named, and hits counted, in pages of this size."""
        raise NotImplementedError

    @property
    def big_page_tokens(self) -> int:
        """The size of a big tree node and of a host page."""
        return self.page_tokens

    @property
    def has_paged_kv(self) -> bool:
        """Whether slots are taken in pages that are smaller than those in which hits are counted."""
        return False

    def paged_pool_tokens(self, longest: int) -> int:
        """The smallest pool in which a cache that can page its KV so finishes a request of that length."""
        return 0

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
    def connector(self) -> str:
        """What runs in place of the engine's own host or storage tier: `module:Class`, or the engine's name for it."""
        return ""

    @property
    def may_share_tiers(self) -> bool:
        """Whether one worker of a pair may be given what only the other has computed."""
        return self.has_storage

    @property
    def failed_load_ends_request(self) -> bool:
        """If not, the request computes what it could not load."""
        return False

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
    def checkpoint_interval_tokens(self) -> int:
        """Decoding takes a checkpoint at each multiple of this. 0 if it takes none."""
        return 0

    @property
    def prefill_batch_tokens(self) -> int:
        return self.batch_max_tokens or 2 * self.chunked_prefill_size

    @property
    def max_request_tokens(self) -> int:
        return self.max_req_total_len or self.device_tokens
