"""Comparing two trees, definition by definition. All that cannot be shown to be harmless is a change."""

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher

from hybridcheck.changes.bodies import Bodies
from hybridcheck.changes.constants import is_field, is_only_a_type, reads_of, uses_of_class
from hybridcheck.changes.fates import Fates
from hybridcheck.changes.importing import Importing, file_need
from hybridcheck.changes.logs import only_logs
from hybridcheck.changes.marks import Mark
from hybridcheck.changes.meaning import UNPROVEN, BaseReader, Reader
from hybridcheck.changes.needs import Need, Side, entry_of
from hybridcheck.changes.overrides import stale_overrides
from hybridcheck.changes.renames import WORD
from hybridcheck.changes.sources import Definition, Source, SourceTree
from hybridcheck.changes.statements import Function

Located = tuple[Source, Definition]


class Diff:
    def __init__(self, old: SourceTree, new: SourceTree, paths: Sequence[str], fates: Fates) -> None:
        """`paths` are the Python files that differ, and that both sides can parse."""
        self._old, self._new, self._fates, self._changed = old, new, fates, {*paths}
        self._paths = [*paths, *fates.users()]
        self._touched = {path: fates.touched(path) for path in self._paths}
        self._importing = Importing(old, new, self._changed, fates)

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
            yield from self._importing.needs(source.path)
        for old in (each for alike in unmatched.values() for each in alike):
            yield from self._compare(old, None)
        yield from stale_overrides(self._fates)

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
            yield from _docstring_that_is_read(base, tree)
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
        has_hint_read = isinstance(node, ast.AnnAssign) and definition.owner in self._fates.with_hints_read
        if (has_hint_read or is_field(source, definition)) and not (
            base and tree and _field_type(base) == _field_type(tree)
        ):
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
                        yield file_need("tree", source, each.node)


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


def _docstring_that_is_read(base: Reader, tree: Reader) -> Iterator[Need]:
    old, new, source = base.definition.node, tree.definition.node, tree.source
    if not (isinstance(old, Function | ast.ClassDef) and isinstance(new, Function | ast.ClassDef)):
        return
    if f"{new.name}.__doc__" in source.text and ast.get_docstring(old) != ast.get_docstring(new):
        proof = Mark(source.path, "use", name="__doc__")
        yield Need("tree", source.path, new.lineno, (proof,), "nothing read its docstring")


def _lost_globals(reader: Reader) -> Iterator[Need]:
    """A function that has moved away from its global variable would now assign another."""
    for node in ast.walk(reader.definition.node):
        if isinstance(node, ast.Global) and not all(map(reader.source.defines, node.names)):
            yield Need("tree", reader.source.path, node.lineno, (entry_of(reader, reader.definition.node),))


def _class_need(side: Side, source: Source, definition: Definition, line: int) -> Need:
    name = definition.name if isinstance(definition.node, ast.ClassDef) else definition.owner.rpartition(".")[2]
    return Need(side, source.path, line, uses_of_class(source, name), f"nothing used `{name}`")
