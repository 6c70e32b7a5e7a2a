"""What each family of models keeps. That is its layout alone: what a cache does with it is a policy's business."""

from typing import Literal

from msgspec import Struct


class Component(Struct, frozen=True):
    name: str
    kind: Literal["token", "window", "compressed", "ring", "recurrent"]
    page_kind: str  # of the pages that carry it between tiers and workers
    level: int = 0  # of a compressed entry or a ring: which of the compression ratios is its own
    num_groups: int = 0  # of a ring: the whole groups that it keeps before the unfinished one


class Family(Struct, frozen=True):
    name: str
    components: tuple[Component, ...]
    default_policy: str  # of a case that names none
    has_real_model: bool = True

    @property
    def is_opaque(self) -> bool:
        """Whether nothing is known of its state, so that there is no reference for it."""
        return not self.components

    @property
    def is_compressed(self) -> bool:
        return any(component.kind == "compressed" for component in self.components)

    @property
    def resumes_anywhere(self) -> bool:
        """Whether a cache that has a prefix has every shorter one too."""
        return all(component.kind == "token" for component in self.components)


_KV = Component("kv", "token", "kv")
_WINDOW = Component("window", "window", "swa")
_STATE = (Component("conv", "recurrent", "linear_att_state"), Component("ssm", "recurrent", "linear_att_state"))

FULL = Family("full", (_KV,), "lightllm")
LINEAR_FULL = Family("linear_full", (_KV, *_STATE), "lightllm")
WINDOW_FULL = Family("window_full", (_KV, _WINDOW), "sglang", has_real_model=False)
LINEAR_WINDOW_FULL = Family("linear_window_full", (_KV, _WINDOW, *_STATE), "sglang", has_real_model=False)
MLA = Family("mla", (_KV,), "sglang")
DEEPSEEK_V4 = Family(
    "deepseek_v4",
    (
        _WINDOW,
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

FAMILIES = {
    family.name: family for family in (LINEAR_FULL, DEEPSEEK_V4, MLA, FULL, WINDOW_FULL, LINEAR_WINDOW_FULL, SERVER)
}
