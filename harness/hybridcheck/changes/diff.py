"""Comparing two trees, definition by definition. All that cannot be shown to be harmless is a change."""

import ast
import builtins
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from importlib import import_module

from hybridcheck.changes.bodies import Bodies
from hybridcheck.changes.constants import is_field, is_only_a_type, reads_of, uses_of_class
from hybridcheck.changes.fates import Fates
from hybridcheck.changes.logs import LOGGER_FACTORIES, only_logs
from hybridcheck.changes.marks import Mark
from hybridcheck.changes.meaning import UNPROVEN, BaseReader, Reader
from hybridcheck.changes.needs import Need, Side, entry_of
from hybridcheck.changes.renames import WORD
from hybridcheck.changes.sources import MISSING, Definition, Source, SourceTree, bound_by
from hybridcheck.changes.statements import Function

# Importing these does nothing, so it is enough that they have the name.
INERT_MODULES = {"__future__", "abc", "collections", "collections.abc", "logging", "typing", "warnings"}
NEVER_IMPORTED = "no run imported this file"
Located = tuple[Source, Definition]


class Diff:
    def __init__(self, old: SourceTree, new: SourceTree, paths: Sequence[str], fates: Fates) -> None:
        """`paths` are the Python files that differ, and that both sides can parse."""
        self._old, self._new, self._fates, self._changed = old, new, fates, {*paths}
        self._paths = [*paths, *fates.users()]
        self._touched = {path: fates.touched(path) for path in self._paths}
        self._known_before = {fates.moved(origin) for path in paths for origin in _origins(old, path)}
        self._known_after = {origin for path in paths for origin in _origins(new, path)}

    def needs(self) -> Iterator[Need]:
        unmatched: dict[Hashable, list[Located]] = defaultdict(list)
        for source in map(self._old.__getitem__, self._paths):
            for definition in source.definitions:
                if not definition.is_import:
                    unmatched[self._due_place(source, definition)].append((source, definition))
        for source in map(self._new.__getitem__, self._paths):
            pairs = []
            for definition in source.definitions:
                if not definition.is_import:
                    alike = unmatched[self._place(source, definition)]
                    pairs.append((alike.pop(0) if alike else None, definition))
                    yield from self._compare(pairs[-1][0], (source, definition))
            yield from self._reordered(source, [(old, new) for old, new in pairs if old])
            yield from self._imports(self._old[source.path], source)
            yield from _broken_annotations(self._old[source.path], source)
        for old in (each for alike in unmatched.values() for each in alike):
            yield from self._compare(old, None)

    def _place(self, source: Source, definition: Definition) -> Hashable:
        """A statement that binds no name is known only by what it says."""
        reader = Reader(self._new, source, definition, self._fates)
        return source.path, definition.owner, definition.name or reader.whole(definition.node), reader.guards()

    def _due_place(self, source: Source, definition: Definition) -> Hashable:
        """Where a definition of the base should be in the tree."""
        top, dot, inner = (definition.owner or definition.name).partition(".")
        path, _, top = str(self._fates.moved(f"{source.path}:{top}" if top else source.path)).partition(":")
        reader = BaseReader(self._old, source, definition, self._fates)
        name: Hashable = top
        if not definition.name:
            name = reader.whole(definition.node)
        elif definition.owner:
            fate = self._fates.members.get(definition.name)
            is_renamed = fate and fate.new_name and definition.owner.rpartition(".")[2] in fate.classes
            name = fate.new_name if fate and is_renamed else definition.name
        return path, f"{top}{dot}{inner}" if definition.owner else "", name, reader.guards()

    def _compare(self, old: Located | None, new: Located | None) -> Iterator[Need]:
        if old and new and self._is_plainly_the_same(old, new):
            return
        base = BaseReader(self._old, *old, self._fates) if old else None
        tree = Reader(self._new, *new, self._fates) if new else None
        if base and tree and _kind(base) is not _kind(tree):
            yield from self._compare(old, None)
            yield from self._compare(None, new)
            return
        if base and tree:
            base.expect(tree)
        reader = tree or base
        assert reader
        side: Side = "tree" if tree else "base"
        if _kind(reader) is ast.ClassDef:
            if not (base and tree) or base.meaning(base.definition.node) != tree.meaning(tree.definition.node):
                yield _class_need(side, reader.source, reader.definition, reader.definition.node.lineno)
        elif _kind(reader) is ast.Assign:
            yield from self._constant(base, tree, reader, side)
        elif _kind(reader) is ast.FunctionDef:
            yield from Bodies(base, tree).compare()
            if base and tree and base.source.path != tree.source.path:
                yield from _lost_globals(tree)
        elif not (base and tree) and not only_logs(reader.definition.node, reader):
            yield from Bodies(base, tree).compare()
            if name := _mutated(reader):
                proof = Mark(reader.source.path, "use", name=name)
                yield Need(side, proof.path, reader.definition.node.lineno, (proof,), f"nothing read `{name}`")

    def _is_plainly_the_same(self, old: Located, new: Located) -> bool:
        """Most of a changed file is, and reading for meaning is slow."""
        text = new[0].segment(new[1].node)
        if old[0].path != new[0].path or old[0].segment(old[1].node) != text:
            return False
        words = WORD.findall(text)
        may_construct = "__init__" in self._fates.signatures and ("cls" in words or ".__init__" in text)
        return self._touched[new[0].path].isdisjoint(words) and not may_construct

    def _constant(self, base: Reader | None, tree: Reader | None, reader: Reader, side: Side) -> Iterator[Need]:
        source, definition = reader.source, reader.definition
        node, name = definition.node, definition.name
        assert isinstance(node, ast.Assign | ast.AnnAssign)
        if name == "__all__" or (only_logs(node, reader) and not (base and tree and not _is_log(base))):
            return
        if not (base and tree) and is_only_a_type(source, definition):
            return
        if is_field(source, definition) and not (base and tree and _field_type(base) == _field_type(tree)):
            yield _class_need(side, source, definition, node.lineno)
        if base and tree and _value(base) == _value(tree):
            return
        if not node.value and base and _value(base) is not None:
            reader, side = base, "base"  # it has lost its value
            source, definition = reader.source, reader.definition
        elif not node.value:
            return
        yield Need(side, source.path, definition.node.lineno, reads_of(source, definition), f"nothing read `{name}`")
        if side == "tree":
            yield from Bodies(base, tree).arms([base.definition.node] if base else [], [node])

    def _reordered(self, source: Source, pairs: list[tuple[Located, Definition]]) -> Iterator[Need]:
        """A plain function may stand anywhere. All else runs as its file is imported, and a field has a position."""
        by_owner: dict[tuple[str, str], list[tuple[int, Definition]]] = defaultdict(list)
        for (old_source, old), new in pairs:
            if not isinstance(new.node, Function) or new.node.decorator_list:
                by_owner[old_source.path, new.owner].append((old.node.lineno, new))
        for ordered in by_owner.values():
            lines = [line for line, _ in ordered]
            for tag, _, _, start, stop in SequenceMatcher(None, sorted(lines), lines, autojunk=False).get_opcodes():
                for _, each in ordered[start:stop]:
                    if tag != "equal" and each.owner and not isinstance(each.node, Function):
                        yield _class_need("tree", source, each, each.node.lineno)
                    elif tag != "equal":
                        yield _file_need("tree", source, each.node)

    def _imports(self, old: Source, new: Source) -> Iterator[Need]:
        """What an import binds shows in the code that uses it. This is about whether it works, and what it sets off."""
        before = {(self._fates.moved(origin), len(each.guards)): each for origin, each in _imported(self._old, old)}
        after = {(origin, len(each.guards)): each for origin, each in _imported(self._new, new)}
        for (origin, depth), each in after.items():
            if (origin, depth) not in before and (depth or not self._is_safe_to_import(origin)):
                reader = Reader(self._new, new, each, self._fates)
                yield Need("tree", new.path, each.node.lineno, (entry_of(reader, each.node),), is_import=True)
        words = WORD.findall(old.text)
        for (gone, _), each in before.items():
            is_library = str(gone).partition(".")[0] in sys.stdlib_module_names
            is_for_effect = words.count(each.name) == 1  # or for other files, since this one did not use it
            if is_for_effect and gone not in self._known_after and not is_library and new.path in self._changed:
                yield _file_need("base", old, each.node)

    def _is_safe_to_import(self, origin: str) -> bool:
        module, _, name = origin.rpartition(".")
        if origin in INERT_MODULES or (module in INERT_MODULES and hasattr(import_module(module), name)):
            return True
        path, _, name = origin.partition(":")
        if name in LOGGER_FACTORIES and self._new[path].defines(name):
            return True
        is_new_file = not name and path in self._changed and (self._new.root / path).exists()
        return is_new_file or (origin in self._known_before and (not name or self._exists(origin)))

    def _exists(self, origin: str) -> bool:
        path, _, name = origin.partition(":")
        return not name.endswith(MISSING) and (path not in self._changed or bool(self._new.origin(path, name)))


def _kind(reader: Reader) -> type:
    node = reader.definition.node
    if isinstance(node, ast.Assign | ast.AnnAssign) and reader.definition.name:
        return ast.Assign
    return ast.FunctionDef if isinstance(node, Function) else type(node)


def _is_log(reader: Reader) -> bool:
    return only_logs(reader.definition.node, reader)


def _value(reader: Reader) -> Hashable:
    node = reader.definition.node
    assert isinstance(node, ast.Assign | ast.AnnAssign)
    if not node.value:
        return None
    is_unpacked = isinstance(node, ast.Assign) and not all(isinstance(each, ast.Name) for each in node.targets)
    return reader.meaning(node.value), ast.unparse(node).partition("=")[0] if is_unpacked else None


def _field_type(reader: Reader) -> Hashable:
    return reader.meaning(getattr(reader.definition.node, "annotation", UNPROVEN))


def _mutated(reader: Reader) -> str | None:
    """The constant that a statement at the top of its module adds to."""
    match reader.definition.node:
        case (
            ast.Assign([ast.Subscript(ast.Name(name))])
            | ast.AugAssign(ast.Name(name))
            | ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "add" | "append" | "extend" | "update")))
        ):
            return name
        case ast.Assign([ast.Attribute(attr=name)]):
            return name
    return None


def _lost_globals(reader: Reader) -> Iterator[Need]:
    """A function that has moved away from its global variable would now assign another."""
    for node in ast.walk(reader.definition.node):
        if isinstance(node, ast.Global) and not all(map(reader.source.defines, node.names)):
            yield Need("tree", reader.source.path, node.lineno, (entry_of(reader, reader.definition.node),))


def _class_need(side: Side, source: Source, definition: Definition, line: int) -> Need:
    name = definition.name if isinstance(definition.node, ast.ClassDef) else definition.owner.rpartition(".")[2]
    return Need(side, source.path, line, uses_of_class(source, name), f"nothing used `{name}`")


def _file_need(side: Side, source: Source, node: ast.stmt) -> Need:
    return Need(side, source.path, node.lineno, (Mark(source.path, "file"),), NEVER_IMPORTED, is_import=True)


def _imported(tree: SourceTree, source: Source) -> Iterator[tuple[str, Definition]]:
    for each in source.definitions:
        if isinstance(each.node, ast.Import | ast.ImportFrom):
            for alias in (alias for alias in each.node.names if bound_by(alias) == each.name):
                yield tree.imported(source.path, each.node, alias), each


def _origins(tree: SourceTree, path: str) -> Iterator[str]:
    yield from (origin for origin, _ in _imported(tree, tree[path]))
    yield from (f"{path}:{name}" for name in tree[path].bindings if tree[path].defines(name))


def _broken_annotations(old: Source, new: Source) -> Iterator[Need]:
    """A type hint is evaluated as its file is imported, so one that names nothing is not harmless."""
    known = {name for _, name in _unbound_in_annotations(old)}
    for node, name in _unbound_in_annotations(new):
        if name not in known:
            yield _file_need("tree", new, node)


def _unbound_in_annotations(source: Source) -> Iterator[tuple[ast.stmt, str]]:
    if "annotations" in source.bindings or "*" in source.bindings:  # from __future__
        return
    bound = {(each.owner, each.name): each.node for each in reversed(source.definitions)}
    for each in source.definitions:
        hints = [getattr(each.node, name, None) for name in ("annotation", "returns")]
        if isinstance(each.node, Function):
            hints += [node.annotation for node in ast.walk(each.node.args) if isinstance(node, ast.arg)]
        for node in (node for hint in filter(None, hints) for node in ast.walk(hint)):
            if isinstance(node, ast.Name) and not hasattr(builtins, node.id):
                first = bound.get((each.owner, node.id)) or bound.get(("", node.id))
                if not first or (first.end_lineno or 0) >= node.lineno:
                    yield each.node, node.id
