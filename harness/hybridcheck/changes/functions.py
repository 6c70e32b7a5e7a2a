"""The functions that a change has edited. `check` plants mutants in each, to see whether what it does is checked."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from hybridcheck.changes.logs import is_log_call
from hybridcheck.changes.marks import Mark, position_of
from hybridcheck.changes.needs import Need, Side
from hybridcheck.changes.sources import SourceTree
from hybridcheck.changes.statements import Function

# In the name of a function, of its class or of its file. Such a name excuses only mutants that change nothing in a run.
REPORTING = {"log", "logs", "logger", "logging", "metric", "metrics", "observability", "stat", "stats"}


@dataclass(frozen=True)
class ChangedFunction:
    path: str
    name: str  # with its class's
    lines: range
    changed_lines: frozenset[int]
    deleted_lines: frozenset[int]  # of the base
    marks: tuple[Mark, ...]  # of its call and of each statement, so that no run has to be traced


def changed_functions(
    old: SourceTree, new: SourceTree, paths: Sequence[str], needs: Sequence[Need]
) -> Iterator[ChangedFunction]:
    """But for those that only log or count metrics. A nested function is part of the one around it."""
    for path in paths:
        before, after = (dict(_functions(tree.body) if (tree := side[path].tree) else ()) for side in (old, new))
        own = [need for need in needs if need.path == path and need.is_required]
        for name, node in after.items():
            if _only_reports(path, name, node) or (name in before and ast.dump(before[name]) == ast.dump(node)):
                continue
            changed, deleted = _needed(own, "tree", after, name), _needed(own, "base", before, name)
            if changed or deleted:
                statements = (each for part in node.body for each in ast.walk(part) if isinstance(each, ast.stmt))
                marks = [Mark(path, "statement", position_of(each)) for each in statements]
                call = Mark(path, "call", position_of(node))
                yield ChangedFunction(path, name, _lines(node), changed, deleted, (call, *marks))


def _functions(nodes: Sequence[ast.AST], prefix: str = "") -> Iterator[tuple[str, Function]]:
    for node in nodes:
        if isinstance(node, Function):
            is_setter = any(ast.unparse(each).endswith(".setter") for each in node.decorator_list)
            yield f"{prefix}{node.name}.setter" if is_setter else f"{prefix}{node.name}", node
        elif isinstance(node, ast.ClassDef):
            yield from _functions(node.body, f"{prefix}{node.name}.")
        else:
            yield from _functions([*ast.iter_child_nodes(node)], prefix)


def _lines(node: Function) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _needed(needs: Sequence[Need], side: Side, functions: Mapping[str, Function], name: str) -> frozenset[int]:
    lines = _lines(functions[name]) if name in functions else ()
    return frozenset(need.line for need in needs if need.side == side and need.line in lines)


def _only_reports(path: str, name: str, node: Function) -> bool:
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+", f"{PurePath(path).stem} {name}")}
    is_named_so = node.name in ("__repr__", "__str__") or not REPORTING.isdisjoint(words)
    return is_named_so or all(map(is_log_call, node.body))
