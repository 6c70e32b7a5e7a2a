"""Watching an engine's own calls, without changing what they do."""

from collections.abc import Callable
from typing import Any

from hybridcheck.targets.toolkit.names import spelling


def after(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Calls `hook(result, *arguments)` after every call of one object's method."""
    method = getattr(owner, name := spelling(owner, name))

    def hooked(*arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        hook(result, *arguments, *keywords.values())
        return result

    setattr(owner, name, hooked)


def before(owner: Any, name: str, hook: Callable[..., None]) -> None:
    method = getattr(owner, name := spelling(owner, name))

    def hooked(*arguments: Any, **keywords: Any) -> Any:
        hook(*arguments, *keywords.values())
        return method(*arguments, **keywords)

    setattr(owner, name, hooked)
