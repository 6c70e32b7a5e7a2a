"""What each family of models keeps. That is its layout alone: what a cache does with it is a policy's business."""

from typing import Literal

from msgspec import Struct


class Component(Struct, frozen=True):
    name: str
    kind: Literal["token", "window", "compressed", "ring", "recurrent"]
    page_kind: str  # of the pages that carry it between tiers and workers
    level: int = 0  # of a compressed entry or a ring: which of the compression ratios is its own
    num_groups: int = 0  # of a ring: the whole groups that it keeps before the unfinished one
    num_rows: int = 0  # of a recurrent state


class Family(Struct, frozen=True):
    name: str
    components: tuple[Component, ...]
    default_policy: str  # of a case that names none

    @property
    def is_opaque(self) -> bool:
        """Whether nothing is known of its state, so that there is no reference for it."""
        return not self.components

    @property
    def resumes_anywhere(self) -> bool:
        """Whether a cache that has a prefix has every shorter one too."""
        return all(component.kind == "token" for component in self.components)


_KV = Component("kv", "token", "kv")

FULL = Family("full", (_KV,), "lightllm")
LINEAR_FULL = Family(
    "linear_full",
    (
        _KV,
        Component("conv", "recurrent", "linear_att_state", num_rows=3),
        Component("ssm", "recurrent", "linear_att_state", num_rows=1),
    ),
    "lightllm",
)
MLA = Family("mla", (_KV,), "sglang")
DEEPSEEK_V4 = Family(
    "deepseek_v4",
    (
        Component("window", "window", "swa"),
        Component("c4", "compressed", "kv"),
        Component("key", "compressed", "kv"),
        Component("c128", "compressed", "kv", level=1),
        Component("c4_ring", "ring", "swa", num_groups=1),
        Component("key_ring", "ring", "swa", num_groups=1),
        Component("c128_ring", "ring", "c128_ring", level=1),
    ),
    "sglang",
)
SERVER = Family("server", (), "lightllm")

FAMILIES = {family.name: family for family in (LINEAR_FULL, DEEPSEEK_V4, MLA, FULL, SERVER)}
