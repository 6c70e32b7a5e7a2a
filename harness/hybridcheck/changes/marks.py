"""Marks: the places in a changed file at which a run says that it has been. `targets/instrument` plants them."""

import ast
from typing import Literal, NamedTuple

# file: it was imported, or opened as data. statement, value: that was reached, or that pattern matched.
# true, false: that expression came out so. call: that function was called. default: that default was taken.
# read: a function read `name` and got the value that is assigned there. use: a function read `name`, whatever it held.
# local: the function that assigns `name` there read it. term: that part of a sum was other than the number 0.
# native: gcov counted that line.
Kind = Literal[
    "file", "statement", "value", "true", "false", "call", "default", "read", "use", "local", "term", "native"
]
Position = tuple[int, int, int, int]


class Mark(NamedTuple):
    path: str  # from the top of its tree
    kind: Kind
    position: Position = (0, 0, 0, 0)
    name: str = ""


def position_of(node: ast.AST) -> Position:
    fields = vars(node.pattern if isinstance(node, ast.match_case) else node)
    return fields["lineno"], fields["col_offset"], fields["end_lineno"], fields["end_col_offset"]


def alternatives_of(pattern: ast.pattern) -> list[ast.pattern]:
    match pattern:
        case ast.MatchOr(patterns) | ast.MatchAs(ast.MatchOr(patterns)):
            return patterns
    return []
