"""Whether a file may no longer import, or not to the same effect. A run must then import it."""

import ast
import builtins
import sys
from collections.abc import Iterator, Set
from importlib import import_module

from hybridcheck.changes.fates import Fates, closure
from hybridcheck.changes.logs import LOGGER_FACTORIES
from hybridcheck.changes.marks import Mark, position_of
from hybridcheck.changes.needs import Need, Side
from hybridcheck.changes.renames import WORD, respell
from hybridcheck.changes.sources import MISSING, Definition, Source, SourceTree, bound_by
from hybridcheck.changes.statements import Function

# Importing these does nothing, so it is enough that they have the name.
INERT_MODULES = {"__future__", "abc", "collections", "collections.abc", "logging", "typing", "warnings"}
NEVER_IMPORTED = "no run imported this file"


class Importing:
    def __init__(self, old: SourceTree, new: SourceTree, changed: Set[str], fates: Fates) -> None:
        self._old, self._new, self._changed, self._fates = old, new, changed, fates
        self._known_before = {fates.moved(origin) for path in changed for origin in _origins(old, path)}
        self._known_after = {origin for path in changed for origin in _origins(new, path)}
        self._former_places = {now: was for was, now in fates.moves.items()}
        self._links = {path: {each.partition(":")[0] for each, _ in _imported(new, new[path])} for path in changed}

    def needs(self, path: str) -> Iterator[Need]:
        old, new = self._old[self._former_places.get(path, path)], self._new[path]
        yield from self._imports(old, new)
        if path in self._changed:
            known = {respell(text, self._fates.renames) for _, text in self._doubtful(self._old, old)}
            doubts = self._doubtful(self._new, new)
            yield from (file_need("tree", new, node) for node, text in doubts if text not in known)

    def _imports(self, old: Source, new: Source) -> Iterator[Need]:
        """What an import binds shows in the code that uses it. This is about whether it works, and what it sets off."""
        before = {(self._fates.moved(origin), len(each.guards)): each for origin, each in _imported(self._old, old)}
        after = {(origin, len(each.guards)): each for origin, each in _imported(self._new, new)}
        for (origin, depth), each in after.items():
            if (origin, depth) not in before and (depth or not self._is_safe_to_import(origin, new.path)):
                proof = Mark(new.path, "statement", position_of(each.node))
                yield Need("tree", new.path, each.node.lineno, (proof,), is_import=True)
        words = WORD.findall(old.text)
        for (gone, _), each in before.items():
            is_library = str(gone).partition(".")[0] in sys.stdlib_module_names
            is_for_effect = words.count(each.name) == 1  # or for other files, since this one did not use it
            if is_for_effect and gone not in self._known_after and not is_library and new.path in self._changed:
                yield file_need("base", old, each.node)

    def _is_safe_to_import(self, origin: str, importer: str) -> bool:
        module, _, name = origin.rpartition(".")
        if origin in INERT_MODULES or (module in INERT_MODULES and hasattr(import_module(module), name)):
            return True
        path, _, name = origin.partition(":")
        if name in LOGGER_FACTORIES and self._new[path].defines(name):
            return True
        if importer in closure([path], self._links):  # a cycle, as when the halves of a split file import each other
            return False
        is_new_file = not name and path in self._changed and (self._new.root / path).exists()
        return is_new_file or (origin in self._known_before and (not name or self._exists(origin)))

    def _exists(self, origin: str) -> bool:
        path, _, name = origin.partition(":")
        return not name.endswith(MISSING) and (path not in self._changed or bool(self._new.origin(path, name)))

    def _doubtful(self, tree: SourceTree, source: Source) -> Iterator[tuple[ast.stmt, str]]:
        """The parts that are evaluated as the file is imported, and may raise wherever else they stand."""
        first = {(each.owner, each.name): each.node for each in reversed(source.definitions)}
        for each in source.definitions:
            hints = [] if "annotations" in source.bindings else _hints(each.node)  # from __future__
            for node in (node for hint in hints for node in ast.walk(hint)):
                if isinstance(node, ast.expr) and self._may_fail_as_hint(tree, source, node):
                    yield each.node, ast.unparse(node)
            for node in _evaluated([*hints, *_header(each.node)]):
                binders = [first[key] for key in ((each.owner, node.id), ("", node.id)) if key in first]
                is_bound = any((binder.end_lineno or 0) < node.lineno for binder in binders)
                is_starred = not binders and "*" in source.bindings
                if not (is_bound or is_starred or hasattr(builtins, node.id) or node.id in source.nested_names):
                    yield each.node, node.id

    def _may_fail_as_hint(self, tree: SourceTree, source: Source, node: ast.expr) -> bool:
        match node:
            case ast.BinOp(ast.Constant(str()), _, _) | ast.BinOp(_, _, ast.Constant(str())) | ast.Call():
                return True
            case ast.Attribute(attr=name):
                return not self._fates.is_known(name)
            case ast.Subscript(ast.Name(name)):  # of a class that may not be generic
                return ":" in (tree.origin(source.path, name) or "")
        return False


def file_need(side: Side, source: Source, node: ast.stmt) -> Need:
    return Need(side, source.path, node.lineno, (Mark(source.path, "file"),), NEVER_IMPORTED, is_import=True)


def _imported(tree: SourceTree, source: Source) -> Iterator[tuple[str, Definition]]:
    for each in source.definitions:
        if isinstance(each.node, ast.Import | ast.ImportFrom):
            for alias in (alias for alias in each.node.names if bound_by(alias) == each.name):
                yield tree.imported(source.path, each.node, alias), each


def _origins(tree: SourceTree, path: str) -> Iterator[str]:
    yield from (origin for origin, _ in _imported(tree, tree[path]))
    yield from (f"{path}:{name}" for name in tree[path].bindings if tree[path].defines(name))


def _hints(node: ast.stmt) -> list[ast.expr]:
    hints = [getattr(node, name, None) for name in ("annotation", "returns")]
    if isinstance(node, Function):
        hints += [each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg)]
    return [hint for hint in hints if hint]


def _header(node: ast.stmt) -> list[ast.AST]:
    """All but its hints and what a later call runs."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return [*node.decorator_list, *node.args.defaults, *filter(None, node.args.kw_defaults)]
        case ast.ClassDef():
            return [*node.decorator_list, *node.bases, *node.keywords]
        case ast.AnnAssign(value=value):
            return [value] if value else []
    return [node]


def _evaluated(pending: list[ast.AST]) -> Iterator[ast.Name]:
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield node
        elif not isinstance(node, ast.Lambda | Function):
            pending += ast.iter_child_nodes(node)
