"""Adding up what several jobs, seeds or checks have found."""

from collections.abc import Iterable
from copy import copy
from typing import Any


def added(a: Any, b: Any) -> Any:
    """Counts add, collections join, and of two other values the first that is there stands."""
    match a:
        case bool():
            return a or b
        case int() | float():
            return a + b
        case list():
            return a + b
        case set():
            return a | b
        case dict():
            joined = copy(a)
            for key, value in b.items():
                joined[key] = added(a[key], value) if key in a else value
            return joined
    return a or b


def add_fields(total: object, part: object, names: Iterable[str]) -> None:
    for name in names:
        setattr(total, name, added(getattr(total, name), getattr(part, name)))
