"""Watching an engine's own calls, without changing what they do."""

import dis
import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from hybridcheck.session.names import spelling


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


def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Calls `hook(method, *arguments, **keywords)` in its place."""
    method = getattr(owner, name := spelling(owner, name))
    setattr(owner, name, lambda *arguments, **keywords: hook(method, *arguments, **keywords))


def attributes_set_by(owner: type, methods: list[str]) -> set[str]:
    """By those methods in any of its bases, and by the others of its methods that they name."""
    attributes, pending, seen = set[str](), list(methods), set(methods)
    while pending:
        name = pending.pop()
        for method in (vars(base).get(name) for base in owner.__mro__):
            if inspect.isfunction(method):
                code = inspect.unwrap(method).__code__
                attributes.update(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR")
                pending += set(code.co_names) - seen
                seen.update(code.co_names)
    return attributes


def modules_of(package: str) -> list[Any]:
    return [module for name, module in sys.modules.items() if name.startswith(f"{package}.")]


def replace_everywhere(package: str, their: SimpleNamespace, replacements: dict[str, object]) -> None:
    """In every module that has imported one."""
    by_id = {id(getattr(their, name)): value for name, value in replacements.items() if hasattr(their, name)}
    for module in modules_of(package):
        vars(module).update({name: by_id[id(value)] for name, value in vars(module).items() if id(value) in by_id})
    vars(their).update({name: value for name, value in replacements.items() if hasattr(their, name)})
