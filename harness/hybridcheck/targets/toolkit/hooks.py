"""Watching an engine's own calls, without changing what they do."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from hybridcheck_reference.config import FREED


def after(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Calls `hook(result, *arguments)` after every call of one object's method."""
    method = getattr(owner, name)

    def hooked(*arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        hook(result, *arguments, *keywords.values())
        return result

    setattr(owner, name, hooked)


def words(tensor: Tensor, num_leading_dims: int) -> Tensor:
    """A view of any dtype as 32-bit words."""
    return tensor.view(*tensor.shape[:num_leading_dims], -1).view(torch.int32)


def poison_freed(owner: Any, name: str, pools: Iterable[Tensor]) -> None:
    """The method frees the slots that it is given. Each pool is [layer, slot, word]."""

    def poison(_: object, slots: Any) -> None:
        for pool in pools:
            pool[:, slots] = FREED

    after(owner, name, poison)
