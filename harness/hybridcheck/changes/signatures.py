"""How a function must be called."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, Literal

from hybridcheck.changes.sources import Source
from hybridcheck.changes.statements import Function

Manner = Literal["plain", "property", "coroutine", "generator"]


@dataclass(frozen=True)
class Signature:
    positional: tuple[str, ...]
    keywords: frozenset[str]
    required: frozenset[str]
    takes_any: bool
    manner: Manner = "plain"

    def bind(self, num_positional: int, keywords: Sequence[str]) -> tuple[str, ...] | None:
        """The parameters that a call's positional arguments go to, or None if it does not fit."""
        given = self.positional[:num_positional]
        fits = self.takes_any or (len(given) == num_positional and self.keywords.issuperset(keywords))
        return given if fits and self.required <= {*given, *keywords} else None

    def extends(self, earlier: "Signature") -> bool:
        """Whether every call of that one means the same to this one."""
        has_all = earlier.positional == self.positional[: len(earlier.positional)] and earlier.keywords <= self.keywords
        return has_all and self.required <= earlier.required and self.manner == earlier.manner

    def renamed(self, renames: Mapping[str, str], but: Set[str]) -> "Signature":
        def spelled(names: Iterable[str]) -> list[str]:
            return [name if name in but else renames.get(name, name) for name in names]

        keywords, required = frozenset(spelled(self.keywords)), frozenset(spelled(self.required))
        return replace(self, positional=tuple(spelled(self.positional)), keywords=keywords, required=required)


def signatures_of(source: Source) -> dict[tuple[str, str], Signature]:
    """By class and name. A class with fields and no `__init__` is called with those."""
    signatures: dict[tuple[str, str], Signature] = {}
    fields: dict[str, list[Any]] = defaultdict(list)
    for each in source.definitions:
        if isinstance(each.node, Function):
            arguments = each.node.args
            is_bound = bool(each.owner) and "staticmethod" not in map(ast.unparse, each.node.decorator_list)
            positional = [one.arg for one in (*arguments.posonlyargs, *arguments.args)][is_bound:]
            required = positional[: len(positional) - len(arguments.defaults)]
            named = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
            signatures[each.owner, each.name] = Signature(
                tuple(positional),
                frozenset([*positional, *(one.arg for one in arguments.kwonlyargs)]),
                frozenset([*required, *(one.arg for one, default in named if not default)]),
                bool(arguments.vararg or arguments.kwarg),
                _manner(each.node),
            )
        elif isinstance(each.node, ast.AnnAssign) and each.owner:
            fields[each.owner].append(each)
    for owner, own in fields.items():
        names = tuple(each.name for each in own)
        required = [each.name for each in own if not each.node.value]
        signatures.setdefault((owner, "__init__"), Signature(names, frozenset(names), frozenset(required), True))
    return signatures


def _manner(function: Function) -> Manner:
    if any(ast.unparse(each).endswith(("property", ".setter", ".deleter")) for each in function.decorator_list):
        return "property"
    if isinstance(function, ast.AsyncFunctionDef):
        return "coroutine"
    return "generator" if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(function)) else "plain"
