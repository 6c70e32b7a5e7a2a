"""A statement that still uses a name which the change has taken away is as good as changed."""

import ast
import re
from collections.abc import Iterator, Set

from hybridcheck.changes.renames import Modules, bound, members
from hybridcheck.changes.statements import Module, Statement

COMPOUND = re.compile(r"[^_]_[^_]|[a-z][A-Z]|^_[^_]")


def lost_members(before: Modules, after: Modules) -> set[str]:
    return set().union(*map(members, before.values())).difference(*map(members, after.values()))


def stale_uses(
    before: Modules, modules: Modules, lost: Set[str], renamed: Set[str]
) -> Iterator[tuple[str, list[Statement]]]:
    """`modules` are the new tree's that are changed, or that mention a lost member."""
    lost = set(lost).difference(*map(members, modules.values()))
    # After a dot, a plain word such as `size` may well be a library's.
    telling = {name for name in lost if name in renamed or COMPOUND.search(name)}
    for path, module in modules.items():
        old = before.get(path)
        unbound = bound(old, anywhere=False) - bound(module, anywhere=True) if old else set()
        lines = {*_lines(module, unbound, lost & members(old) if old else set(), telling)}
        if stale := [
            each for each in module.statements() if not lines.isdisjoint(range(each.line, each.last_line + 1))
        ]:
            yield path, stale


def _lines(module: Module, unbound: Set[str], own: Set[str], telling: Set[str]) -> Iterator[int]:
    for node in ast.walk(module.tree):
        match node:
            case ast.Name(name) if name in unbound:
                yield node.lineno
            case ast.Attribute(ast.Name("self" | "cls"), name) if name in own:
                yield node.lineno
            case ast.Attribute(attr=name) | ast.alias(name) if name in telling:
                yield node.lineno
