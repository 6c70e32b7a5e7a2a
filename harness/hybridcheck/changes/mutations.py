"""One-line mutations, like the mistakes that people make."""

import ast
import re
from collections.abc import Iterator, Set
from copy import copy
from typing import Any

from msgspec import Struct

from hybridcheck.changes.statements import Module, Statement

SWAPS: dict[type, type] = {ast.Lt: ast.LtE, ast.Gt: ast.GtE, ast.Eq: ast.NotEq, ast.Is: ast.IsNot, ast.In: ast.NotIn}
SWAPS |= {ast.Add: ast.Sub, ast.And: ast.Or, ast.FloorDiv: ast.Mod}
SWAPS |= {b: a for a, b in SWAPS.items()} | {ast.Mult: ast.Add}
# What these say changes no token, hit or slot.
IDLE = re.compile(r"assert |raise |(\w+\.)*(logger|logging|warnings)\.|print\(")


class Mutation(Struct, frozen=True):
    path: str  # absolute
    line: int
    before: str  # the whole line
    after: str

    @property
    def change(self) -> str:
        return f"{self.before.strip()}  ->  {self.after.strip()}"


def mutations_in(path: str, source: str, module: Module, statements: Set[Statement]) -> Iterator[Mutation]:
    wanted = {line for each in statements if not IDLE.match(each.text) for line in range(each.line, each.last_line + 1)}
    lines = source.split("\n")
    nodes: list[Any] = [node for node in ast.walk(module.tree) if isinstance(node, ast.expr | ast.stmt)]
    for node in (node for node in nodes if node.lineno == node.end_lineno and node.lineno in wanted):
        line = lines[node.lineno - 1].encode()  # columns count bytes
        for text in _others(node):
            after = line[: node.col_offset] + text.encode() + line[node.end_col_offset :]
            yield Mutation(path, node.lineno, line.decode(), after.decode())


def _others(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Compare(ops=[operator]) if type(operator) in SWAPS:
            yield _with(node, ops=[SWAPS[type(operator)]()])
        case ast.BinOp(op=operator) | ast.BoolOp(op=operator) | ast.AugAssign(op=operator) if type(operator) in SWAPS:
            yield _with(node, op=SWAPS[type(operator)]())
        case ast.UnaryOp(ast.Not(), operand):
            yield _with(operand)
        case ast.Constant(bool(value)):
            yield str(not value)
        case ast.Constant(int(value)):
            yield str(value - 1 if value == 1 else value + 1)
        case ast.Call(ast.Name("min" | "max" as name)):
            yield _with(node, func=ast.Name("max" if name == "min" else "min"))
        case ast.Break() | ast.Continue():
            yield "continue" if isinstance(node, ast.Break) else "break"
        case ast.Expr(ast.Call()) | ast.Delete() | ast.Assign([ast.Attribute() | ast.Subscript()]):
            yield "pass"


def _with(node: ast.AST, **fields: object) -> str:
    vars(other := copy(node)).update(fields)
    is_loose = isinstance(other, ast.BinOp | ast.BoolOp)  # it may now bind less tightly than what is around it
    return f"({ast.unparse(other)})" if is_loose else ast.unparse(other)
