"""Hearing of the exceptions that a target catches and logs. Its logging is otherwise left as it is."""

import logging
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

Listener = Callable[[Exception], None]

METHODS = ("exception", "error", "critical")

_listeners: list[Listener] = []
_originals: dict[str, Callable[..., None]] = {}


def listen(listener: Listener) -> None:
    """Until `stop_listening`, it alone is told. A handler would not do, since targets turn logging off."""
    if not _listeners:
        for name in METHODS:
            _originals[name] = getattr(logging.Logger, name)
            setattr(logging.Logger, name, _emitting(_originals[name]))
    _listeners.append(listener)


def stop_listening() -> None:
    _listeners.pop()
    if not _listeners:
        for name, method in _originals.items():
            setattr(logging.Logger, name, method)


def _emitting(method: Callable[..., None]) -> Callable[..., None]:
    @wraps(method)
    def log(*arguments: Any, **keywords: Any) -> None:
        if _listeners and isinstance(error := sys.exc_info()[1], Exception):
            _listeners[-1](error)
        method(*arguments, **keywords | {"stacklevel": keywords.get("stacklevel", 1) + 1})

    return log
