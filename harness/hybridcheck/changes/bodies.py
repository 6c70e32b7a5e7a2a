"""Comparing two versions of a function, suite by suite. Order counts."""

import ast
from collections.abc import Hashable, Iterator, Sequence, Set
from difflib import SequenceMatcher
from functools import cached_property

from hybridcheck.changes.logs import only_logs
from hybridcheck.changes.marks import Kind, Mark, position_of
from hybridcheck.changes.meaning import Reader
from hybridcheck.changes.needs import (
    NEVER_RAN,
    Arm,
    Need,
    Side,
    arms_of,
    defaults_of,
    entry_of,
    mark,
    only_reports,
    quoted,
    terms_of,
)
from hybridcheck.changes.raising import changes_its_handler
from hybridcheck.changes.statements import SUITES, Function, without_suites

CONSTRUCTORS = ("__init__", "__post_init__")
LITERAL_PARTS = (ast.Constant, ast.UnaryOp, ast.BinOp, ast.unaryop, ast.operator)
BRANCHES = (ast.If, ast.ExceptHandler, ast.match_case)


class Bodies:
    """Either reader may be missing, for a definition that only one side has."""

    def __init__(self, old: Reader | None, new: Reader | None) -> None:
        self._readers: dict[Side, Reader] = {}
        if old:
            self._readers["base"] = old
        if new:
            self._readers["tree"] = new

    def compare(self) -> Iterator[Need]:
        nodes = {side: reader.definition.node for side, reader in self._readers.items()}
        old, new = nodes.get("base"), nodes.get("tree")
        if old and new:
            yield from self._paired(old, new)
        elif old:
            yield from self._unpaired("base", old)
        elif new:
            yield from self._unpaired("tree", new)
        if new:
            yield from self._logs(old, new)

    def arms(self, old: Sequence[ast.AST], new: Sequence[ast.AST]) -> Iterator[Need]:
        """Statements have taken the place of others. Those of their arms that only one side has must be taken there."""
        before = [(node, arm) for node in old for arm in arms_of(self._readers["base"], node)]
        after = [(node, arm) for node in new for arm in arms_of(self._readers["tree"], node)]
        known = {(self._gist("base", arm), arm.context) for _, arm in before}
        for node, arm in after:
            if (self._gist("tree", arm), arm.context) not in known:
                yield self._arm("tree", node, arm)
        # An arm that has been rewritten is shown by its successor. One that has gone has none.
        if len(before) > len(after):
            kept = {self._gist("tree", arm) for _, arm in after}
            yield from (self._arm("base", node, arm) for node, arm in before if self._gist("base", arm) not in kept)
        if old and new:
            yield from self._terms({"base": old, "tree": new})
        if len(old) == len(new) == 1:
            yield from self._in_place_of_a_flag("base", old[0], new[0])
            yield from self._in_place_of_a_flag("tree", new[0], old[0])

    def _in_place_of_a_flag(self, side: Side, statement: ast.AST, other: ast.AST) -> Iterator[Need]:
        """A value that the other side has as `True` or `False` makes no difference while it is the same."""
        if type(statement) is type(other) and isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return):
            match statement.value, getattr(other, "value", None):
                case ast.expr() as value, ast.Constant(bool(flag)) if not isinstance(value, ast.Constant):
                    way: Kind = "false" if flag else "true"
                    yield self._arm(side, statement, Arm(value, way, f"{quoted(value)} was never {way}"))

    def _terms(self, statements: dict[Side, Sequence[ast.AST]]) -> Iterator[Need]:
        """A variable that a sum has gained or lost makes no difference while it is 0."""
        terms = {side: [(node, term) for node in own for term in terms_of(node)] for side, own in statements.items()}
        fewer, more = sorted(terms, key=lambda side: len(terms[side]))
        if len(terms[fewer]) == len(terms[more]):
            return
        parts = (part for node in statements[fewer] for part in ast.walk(without_suites(node)))
        known = {self._readers[fewer].meaning(part) for part in parts if isinstance(part, ast.Name | ast.Attribute)}
        for node, term in terms[more]:
            if self._readers[more].meaning(term) not in known:
                yield self._arm(more, node, Arm(term, "term", f"{quoted(term)} was never other than 0"))

    def _paired(self, old: ast.AST, new: ast.AST) -> Iterator[Need]:
        base, tree = self._readers["base"], self._readers["tree"]
        is_required = not self._is_report("tree", new)
        if not is_required and _what_it_stops(base, old) != _what_it_stops(tree, new):
            yield self._need("tree", new, entry_of(tree, new), NEVER_RAN)
        if base.meaning(old) != tree.meaning(new):
            yield from self._header("tree", new, is_required)
            if is_required:
                yield from self.arms([old], [new])
            if isinstance(old, Function) and isinstance(new, Function):
                yield from self._defaults(old, new)
        for name in SUITES:
            yield from self._suites(old, new, name)

    def _suites(self, old_owner: ast.AST, new_owner: ast.AST, name: str) -> Iterator[Need]:
        base, tree = self._readers["base"], self._readers["tree"]
        old, new = base.suite(getattr(old_owner, name, [])), tree.suite(getattr(new_owner, name, []))
        was_required, is_required = self._requires("base", old_owner, name), self._requires("tree", new_owner, name)
        wholes = [*map(base.whole, old)], [*map(tree.whole, new)]
        for tag, first, end, start, stop in SequenceMatcher(None, *wholes, autojunk=False).get_opcodes():
            if tag == "equal":
                continue
            removed, added = old[first:end], new[start:stop]
            for pair in self._pair_compounds(removed, added):
                yield from self._paired(*pair)
                removed.remove(pair[0])
                added.remove(pair[1])
            # A simple statement that has given way to others at the same depth is shown by those.
            replaced = [node for node in removed if not _is_compound(node)] if added and is_required else []
            simple = [node for node in added if not _is_compound(node)]
            raises = [node for node in removed if isinstance(node, ast.Raise)]
            for node in added:
                if isinstance(node, ast.Raise) and any(changes_its_handler(base, each, tree, node) for each in raises):
                    yield self._need("tree", node, entry_of(tree, node), NEVER_RAN)
                yield from self._unpaired("tree", node, is_required, with_arms=node not in simple)
            for node in removed:
                if node not in replaced:
                    yield from self._unpaired("base", node, was_required)
            if is_required:
                yield from self.arms(replaced, simple)

    def _pair_compounds(self, old: list[ast.AST], new: list[ast.AST]) -> list[tuple[ast.AST, ast.AST]]:
        """By their headers, and where those differ by their kinds. Statements that have changed places do not pair."""
        base, tree = self._readers["base"], self._readers["tree"]
        pairs: list[tuple[ast.AST, ast.AST]] = []
        headers = [*map(base.meaning, old)], [*map(tree.meaning, new)]
        for _, first, end, start, stop in SequenceMatcher(None, *headers, autojunk=False).get_opcodes():
            left = [node for node in old[first:end] if _is_compound(node)]
            right = [node for node in new[start:stop] if _is_compound(node)]
            pairs += [(a, b) for a, b in zip(left, right, strict=False) if type(a) is type(b)]
        return pairs

    def _unpaired(self, side: Side, node: ast.AST, is_required: bool = True, with_arms: bool = True) -> Iterator[Need]:
        reader = self._readers[side]
        is_required = is_required and not self._is_report(side, node)
        yield from self._header(side, node, is_required)
        if is_required and with_arms:
            yield from (self._arm(side, node, arm) for arm in arms_of(reader, node))
        for name in SUITES:
            for child in reader.suite(getattr(node, name, [])):
                yield from self._unpaired(side, child, is_required and self._requires(side, node, name))

    def _header(self, side: Side, node: ast.AST, is_required: bool) -> Iterator[Need]:
        if isinstance(node, ast.Try | ast.TryStar):
            return
        reader = self._readers[side]
        name = self._stale_name(node) if side == "tree" else None
        shortfall = f"{NEVER_RAN}, although its `{name}` is gone or no longer the same" if name else NEVER_RAN
        yield self._need(side, node, entry_of(reader, node), shortfall, is_required)
        if side == "tree" and is_required and (read := _read_of(reader, node, self._former_members)):
            yield self._need(side, node, read, f"nothing read `{read.name}`")

    def _stale_name(self, node: ast.AST) -> str | None:
        """The name that has come to mean something else, in a statement that the base has in the same words."""
        if not (twin := self._headers_of_base.get(ast.dump(header := without_suites(node)))):
            return None
        base, tree = self._readers["base"], self._readers["tree"]
        for old, new in reversed([*zip(ast.walk(twin), ast.walk(header), strict=True)]):  # the innermost first
            if isinstance(new, ast.Name | ast.Attribute | ast.Call) and base.meaning(old) != tree.meaning(new):
                return ast.unparse(new.func if isinstance(new, ast.Call) else new).rpartition(".")[2]
        return None

    @cached_property
    def _former_members(self) -> set[str]:
        base = self._readers.get("base")
        return base.source.members.get(base.definition.owner, set()) if base else set()

    @cached_property
    def _headers_of_base(self) -> dict[str, ast.AST]:
        if "base" not in self._readers:
            return {}
        nodes = ast.walk(self._readers["base"].definition.node)
        return {ast.dump(each): each for each in (without_suites(node) for node in nodes if isinstance(node, ast.stmt))}

    def _defaults(self, old: Function, new: Function) -> Iterator[Need]:
        base, tree = self._readers["base"], self._readers["tree"]
        before = {base.local(name): base.meaning(default) for name, default in defaults_of(old).items()}
        for name, default in defaults_of(new).items():
            if before.get(name) != tree.meaning(default):
                proof = mark(tree, "default", default, name)
                yield self._need("tree", new, proof, f"no call took the default of `{name}`")

    def _logs(self, old: ast.AST | None, new: ast.AST) -> Iterator[Need]:
        tree = self._readers["tree"]
        known = {self._readers["base"].meaning(node) for node in _log_calls(self._readers["base"], old)} if old else ()
        for node in _log_calls(tree, new):
            if tree.meaning(node) not in known:
                yield self._need("tree", node, entry_of(tree, node), NEVER_RAN, is_required=False)

    def _requires(self, side: Side, owner: ast.AST, name: str) -> bool:
        return not (isinstance(owner, BRANCHES) and only_reports(self._readers[side], getattr(owner, name, [])))

    def _is_report(self, side: Side, node: ast.AST) -> bool:
        """A handler or a case has run only when its body has."""
        return isinstance(node, ast.ExceptHandler | ast.match_case) and not self._requires(side, node, "body")

    def _gist(self, side: Side, arm: Arm) -> Hashable:
        return arm.kind, None if arm.kind == "statement" else self._readers[side].meaning(arm.node)

    def _arm(self, side: Side, statement: ast.AST, arm: Arm) -> Need:
        return self._need(side, statement, mark(self._readers[side], arm.kind, arm.node), arm.shortfall)

    def _need(self, side: Side, node: ast.AST, proof: Mark, shortfall: str, is_required: bool = True) -> Need:
        function = self._readers[side].definition.name
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        return Need(side, proof.path, position_of(node)[0], (proof,), shortfall, is_required, function, is_import)


def _is_compound(node: ast.AST) -> bool:
    return any(hasattr(node, name) for name in SUITES)


def _what_it_stops(reader: Reader, node: ast.AST) -> Hashable:
    """A handler that only logs or raises still decides which exceptions get past it."""
    if not isinstance(node, ast.ExceptHandler):
        return None
    return reader.meaning(node.type), any(isinstance(each, ast.Raise) for each in node.body)


def _log_calls(reader: Reader, function: ast.AST) -> Iterator[ast.AST]:
    return (node for node in ast.walk(function) if isinstance(node, ast.Expr) and only_logs(node, reader))


def _read_of(reader: Reader, node: ast.AST, former_members: Set[str]) -> Mark | None:
    """A literal that is given a name in a function, or to a new object, is a constant too.

    So is all that a constructor now gives an old attribute without using its arguments, such as another kind of lock.
    """
    if not isinstance(node, ast.Assign | ast.AnnAssign) or not node.value:
        return None
    parts = [*ast.walk(node.value)]
    is_literal = all(isinstance(each, LITERAL_PARTS) for each in parts)
    is_fixed = not any(isinstance(each, ast.Name) and each.id in reader.locals for each in parts)
    match node.targets[0] if isinstance(node, ast.Assign) else node.target:
        case ast.Attribute(ast.Name("self"), name) if reader.definition.name in CONSTRUCTORS:
            if is_literal or (is_fixed and name in former_members):
                return mark(reader, "read", node.value, name)
        case ast.Name(name) if is_literal and name in reader.locals:
            return mark(reader, "local", node, name)
    return None
