"""What some run must do before a changed statement counts as having run."""

import ast
from collections.abc import Hashable, Iterator, Set
from dataclasses import dataclass
from typing import Literal

from hybridcheck.changes.logs import only_logs
from hybridcheck.changes.marks import Kind, Mark, alternatives_of, position_of
from hybridcheck.changes.meaning import Reader
from hybridcheck.changes.statements import SUITES, Function, without_suites

Side = Literal["tree", "base"]
BOTH = frozenset({True, False})
NEVER_RAN = "never ran"
QUOTED_CHARACTERS = 60


@dataclass(frozen=True)
class Need:
    side: Side  # what has been deleted must have run in the base
    path: str
    line: int  # the first of its statement
    proofs: tuple[Mark, ...]  # any one of them will do. With none, no run can meet it
    shortfall: str = NEVER_RAN  # what to say if none does
    is_required: bool = True  # not if it only logs or raises
    function: str = ""
    is_import: bool = False


@dataclass(frozen=True)
class Arm:
    """One way through a statement."""

    node: ast.AST
    kind: Kind
    shortfall: str
    context: Hashable = None  # what decides whether it is reached


def mark(reader: Reader, kind: Kind, node: ast.AST, name: str = "") -> Mark:
    return Mark(reader.source.path, kind, position_of(node), name)


def quoted(node: ast.AST) -> str:
    text = ast.unparse(node)
    return f"`{text if len(text) <= QUOTED_CHARACTERS else text[: QUOTED_CHARACTERS - 3] + '...'}`"


def only_reports(reader: Reader, suite: list[ast.AST]) -> bool:
    """Whether a branch only logs or raises. One that only has `pass` swallows something, and so does not."""
    if all(isinstance(node, ast.Pass) for node in suite):
        return False
    return all(_raises(node) or only_logs(node, reader) for node in reader.suite(suite))


def arms_of(reader: Reader, node: ast.AST) -> Iterator[Arm]:
    """Of a statement's header."""
    match node:
        case ast.If(test, body, orelse):
            wanted = {way for way, suite in ((True, body), (False, orelse)) if not only_reports(reader, [*suite])}
            yield from _outcomes(reader, test, wanted)
        case ast.While(test):
            yield from _outcomes(reader, test, BOTH)
        case ast.Assert(test):
            yield from _outcomes(reader, test, {True})
        case ast.For(body=[first, *_]) | ast.AsyncFor(body=[first, *_]):
            yield Arm(first, "statement", "its loop was never entered", reader.meaning(node))
            yield from _values(reader, node.iter)
        case ast.match_case(pattern, guard):
            yield from (Arm(each, "value", f"{quoted(each)} never matched") for each in alternatives_of(pattern))
            if guard:
                yield from _outcomes(reader, guard, BOTH)
        case _:
            for name, value in ast.iter_fields(node):
                if name not in (*SUITES, "annotation", "returns"):
                    for child in value if isinstance(value, list) else [value]:
                        yield from _values(reader, child)


def terms_of(node: ast.AST) -> Iterator[ast.expr]:
    """The variables that a statement's header adds or subtracts, where a passing run evaluates them."""
    if isinstance(node, Function | ast.ClassDef):
        return
    for part in ast.walk(node.test if isinstance(node, ast.Assert) else without_suites(node)):
        if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Add | ast.Sub):
            yield from (each for each in (part.left, part.right) if isinstance(each, ast.Name | ast.Attribute))


def entry_of(reader: Reader, node: ast.AST) -> Mark:
    """What shows that a statement has been reached, or a function called."""
    if isinstance(node, Function):
        return mark(reader, "call", node)
    return mark(reader, "statement", node.body[0] if isinstance(node, ast.ExceptHandler | ast.match_case) else node)


def defaults_of(function: Function) -> dict[str, ast.expr]:
    arguments = function.args
    positional = zip(reversed([*arguments.posonlyargs, *arguments.args]), reversed(arguments.defaults), strict=False)
    pairs = (*positional, *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True))
    return {parameter.arg: default for parameter, default in pairs if default}


def _raises(node: ast.AST) -> bool:
    match node:
        case ast.Raise() | ast.Assert(ast.Constant(False | 0)):
            return True
    return False


def _outcomes(reader: Reader, test: ast.expr, wanted: Set[bool], context: Hashable = None) -> Iterator[Arm]:
    """Each operand of `and` and `or` is a branch of its own."""
    match test:
        case ast.Constant():
            return
        case ast.UnaryOp(ast.Not(), operand):
            yield from _outcomes(reader, operand, {not way for way in wanted}, (context, "not"))
        case ast.BoolOp(operator, operands):
            goes_on = isinstance(operator, ast.And)
            for index, operand in enumerate(operands):
                own = wanted if operand is operands[-1] else {goes_on, *wanted}
                yield from _outcomes(reader, operand, own, (context, goes_on, reader.meaning(operands[:index])))
        case _:
            for way in sorted(wanted, reverse=True):
                yield Arm(test, "true" if way else "false", f"{quoted(test)} was never {str(way).lower()}", context)
            yield from _values(reader, test, context)


def _values(reader: Reader, node: object, context: Hashable = None) -> Iterator[Arm]:
    """The parts of an expression that are not always evaluated with it."""

    def evaluated(part: ast.expr, under: Hashable) -> Iterator[Arm]:
        yield Arm(part, "value", f"{quoted(part)} was never evaluated", (context, under))
        yield from _values(reader, part, (context, under))

    match node:
        case ast.IfExp(test, body, orelse):
            yield from _outcomes(reader, test, BOTH, context)
            yield from evaluated(body, (reader.meaning(test), True))
            yield from evaluated(orelse, (reader.meaning(test), False))
        case ast.BoolOp(operator, [*firsts, last]):
            for index, operand in enumerate(firsts):
                under = (context, isinstance(operator, ast.And), reader.meaning(firsts[:index]))
                yield from _outcomes(reader, operand, BOTH, under)
            yield from evaluated(last, (isinstance(operator, ast.And), reader.meaning(firsts)))
        case ast.Lambda(_, body):
            yield from evaluated(body, "lambda")
        case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
            for generator in node.generators:
                yield from _values(reader, generator.iter, context)
                for test in generator.ifs:
                    yield from _outcomes(reader, test, BOTH, context)
            for part in (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,):
                yield from evaluated(part, reader.meaning(node.generators))
        case ast.AST():
            for child in ast.iter_child_nodes(node):
                yield from _values(reader, child, context)
