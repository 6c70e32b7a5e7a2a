"""Which of LightLLM's two redesigns of its pools a tree has."""

from functools import cache
from typing import NamedTuple

from hybridcheck.session import Tree


class Shape(NamedTuple):
    is_paged: bool  # the scheduler enters slots in the request table, ahead of the steps that fill them
    has_states: bool  # the package `attention_state` has the pools

    def __str__(self) -> str:
        parts = {"paged KV": self.is_paged, "attention states": self.has_states}
        return " and ".join(name for name, is_present in parts.items() if is_present)


@cache
def shape_of(tree: Tree) -> Shape:
    return Shape(bool(tree.files_with("hold_kv_len")), bool(tree.files_with("att_state_manager")))
