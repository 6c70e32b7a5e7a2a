"""Plants a change's marks in its files as they are imported, and notes which of them a run reaches.

Nothing is written anywhere. Lines keep their numbers, and no frame of ours comes between two of upstream's.
"""

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any, TypeVar

from hybridcheck.changes.logs import is_log_call
from hybridcheck.changes.marks import Mark, Position, alternatives_of, position_of

PREFIX = "_hybridcheck_"  # of the built-in names that the planted code calls
Function = ast.FunctionDef | ast.AsyncFunctionDef
T = TypeVar("T")


class Default:
    """Stands for a default until the function is entered, since an argument of equal value would show nothing."""

    def __init__(self, value: object) -> None:
        self.value = value


class Marks:
    """A mark is known by its index."""

    def __init__(self, marks: Sequence[Mark], reached: set[int] | None = None) -> None:
        self.reached = set() if reached is None else reached
        self._by_file: dict[str, dict[tuple[str, Position], int]] = defaultdict(dict)
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._marks, self._values = marks, dict[int, object]()
        for index, mark in enumerate(marks):
            if mark.kind in ("read", "use"):
                self._by_name[mark.name].append(index)
            if mark.kind not in ("file", "use"):
                self._by_file[mark.path][mark.kind, mark.position] = index
        self._mention = re.compile(rf"\b({'|'.join(map(re.escape, self._by_name))})\b")
        calls: dict[str, object] = {
            "reach": self.reached.add,
            "test": self._test,
            "term": self._term,
            "define": self._define,
            "read": self._read,
        }
        calls |= {"default": Default, "is_default": lambda value: type(value) is Default}
        vars(builtins).update({PREFIX + name: call for name, call in calls.items()})

    def concern(self, path: str, source: str) -> bool:
        return path in self._by_file or bool(self._by_name and self._mention.search(source))

    def plant(self, path: str, tree: ast.Module) -> ast.Module:
        planter = Planter(self._by_file.get(path, {}), self._marks, {*self._by_name})
        planted: ast.Module = planter.visit(tree)
        return ast.fix_missing_locations(planted)

    def _test(self, if_true: int | None, if_false: int | None, value: T) -> T:
        with suppress(Exception):  # upstream's code asks next, and the error is then upstream's
            if (index := if_true if value else if_false) is not None:
                self.reached.add(index)
        return value

    def _term(self, index: int, value: T) -> T:
        if not (isinstance(value, int | float) and value == 0):
            self.reached.add(index)
        return value

    def _define(self, index: int, value: T) -> T:
        self._values[index] = value
        return value

    def _read(self, name: str, value: T) -> T:
        for index in self._by_name[name]:
            if self._marks[index].kind == "use" or (index in self._values and _is_from(value, self._values[index])):
                self.reached.add(index)
        return value


def _is_from(value: object, assigned: Any) -> bool:
    """Whether what was read comes from what was assigned, and not from something else of that name."""
    kind = type(assigned)
    if value is assigned or issubclass(type(value), Enum) or hasattr(kind, "__get__"):
        return True
    if kind.__name__ in ("Field", "FieldInfo"):  # of a dataclass, msgspec or pydantic
        return value is getattr(assigned, "default", None) or callable(getattr(assigned, "default_factory", None))
    return False


class Planter(ast.NodeTransformer):
    def __init__(self, sites: dict[tuple[str, Position], int], marks: Sequence[Mark], names: set[str]) -> None:
        self._sites, self._marks, self._names = sites, marks, names
        self._locals: dict[str, list[int]] | None = None  # the marked ones of this function, and None outside any
        self._is_in_log = False

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.pattern):
            return node
        if isinstance(node, ast.stmt):
            return self._statement(node)
        return self._expression(node) if isinstance(node, ast.expr) else self.generic_visit(node)

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        before = self._reach("statement", node)
        if isinstance(node, Function):
            self._function(node)
            return [*before, node]
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name | ast.Attribute):
            before += self._read_before(node.target)
        was_in_log, self._is_in_log = self._is_in_log, is_log_call(node)
        self.generic_visit(node)
        self._is_in_log = was_in_log
        if isinstance(node, ast.Match):
            node.cases = [each for case in node.cases for each in (*self._trials(case), case)]
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":  # which nothing may come before
            return [node]
        return [*before, node]

    def _trials(self, case: ast.match_case) -> Iterator[ast.match_case]:
        """A case for each marked alternative, whose guard notes the match and is never true."""
        for pattern in alternatives_of(case.pattern):
            if (index := self._sites.get(("value", position_of(pattern)))) is not None:
                yield ast.match_case(pattern, _call("reach", pattern, index), [_parsed("pass", pattern)])

    def _function(self, node: Function) -> None:
        entry = self._reach("call", node)
        for defaults in (node.args.defaults, node.args.kw_defaults):
            for place, default in enumerate(defaults):
                if default and (index := self._sites.get(("default", position_of(default)))) is not None:
                    name = self._marks[index].name
                    taken = f"{name} = {PREFIX}reach({index}) or {name}.value"
                    entry.append(_parsed(f"if {PREFIX}is_default({name}): {taken}", node))
                    defaults[place] = _call("default", default, default)
        outer, self._locals = self._locals, defaultdict(list, self._locals or {})
        for (kind, position), index in self._sites.items():
            if kind == "local" and node.lineno <= position[0] <= (node.end_lineno or 0):
                self._locals[self._marks[index].name].append(index)
        num_docstrings = int(ast.get_docstring(node, clean=False) is not None)
        body = [each for statement in node.body[num_docstrings:] for each in self._statement(statement)]
        node.body[num_docstrings:], self._locals = entry + body, outer

    def _expression(self, node: ast.expr) -> ast.expr:
        position, name = position_of(node), _name_read(node)
        if isinstance(node, ast.Lambda):
            outer, self._locals = self._locals, self._locals or {}
            self.generic_visit(node)
            self._locals = outer
        else:
            self.generic_visit(node)
        result = node
        if self._locals is not None and not self._is_in_log:
            if name in self._names:
                result = _call("read", node, name, result)
            if isinstance(node, ast.Name) and name:
                for index in self._locals.get(name, ()):
                    result = _after_reaching(index, result)
        if (defined := self._sites.get(("read", position))) is not None:
            result = _call("define", node, defined, result)
        if (term := self._sites.get(("term", position))) is not None:
            result = _call("term", node, term, result)
        outcomes = self._sites.get(("true", position)), self._sites.get(("false", position))
        if outcomes != (None, None):
            result = _call("test", node, *outcomes, result)
        if (evaluated := self._sites.get(("value", position))) is not None:
            result = _after_reaching(evaluated, result)
        return result

    def _read_before(self, target: ast.Name | ast.Attribute) -> list[ast.stmt]:
        """`x += 1` reads `x`. It is read once more for us, if that can have no effect."""
        if not isinstance(getattr(target, "value", target), ast.Name):
            return []
        read = _parsed(ast.unparse(target), target)
        assert isinstance(read, ast.Expr)
        plain, read.value = read.value, self._expression(read.value)
        return [] if read.value is plain else [read]

    def _reach(self, kind: str, node: ast.stmt) -> list[ast.stmt]:
        index = self._sites.get((kind, position_of(node)))
        return [] if index is None else [ast.copy_location(ast.Expr(_call("reach", node, index)), node)]


def _name_read(node: ast.expr) -> str | None:
    match node:
        case ast.Name(name, ast.Load()) | ast.Attribute(_, name, ast.Load()):
            return name
        case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_]):
            return name
    return None


def _call(name: str, place: ast.AST, *arguments: ast.expr | int | str | None) -> ast.expr:
    nodes = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.copy_location(ast.Call(ast.Name(PREFIX + name, ast.Load()), nodes, []), place)


def _after_reaching(index: int, node: ast.expr) -> ast.expr:
    return ast.copy_location(ast.BoolOp(ast.Or(), [_call("reach", node, index), node]), node)


def _parsed(text: str, place: ast.AST) -> ast.stmt:
    [statement] = ast.parse(text).body
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement
