"""A Python file as its executable statements. Comments, docstrings and formatting are gone."""

import ast
from collections.abc import Iterator, Set
from copy import copy
from dataclasses import dataclass, field

Function = ast.FunctionDef | ast.AsyncFunctionDef
SUITES = ("body", "handlers", "orelse", "finalbody", "cases")
FOR_TYPE_CHECKERS = ("if TYPE_CHECKING:", "if typing.TYPE_CHECKING:")
NEVER_IN_A_SERVER = (*FOR_TYPE_CHECKERS, "if __name__ == '__main__':")


@dataclass(frozen=True)
class Statement:
    """Of a compound one, only the header."""

    line: int
    last_line: int
    text: str
    proof: range  # it has run if one of these lines has. For a `def`, they are those of its body


@dataclass
class Block:
    """A function, whose first statement is its `def`, or else the top of a module or of a class."""

    name: str
    is_function: bool
    statements: list[Statement] = field(default_factory=list)


class Module:
    def __init__(self, tree: ast.Module) -> None:
        self.tree, self.blocks = tree, [Block("", False)]
        self._read(self.tree.body, self.blocks[0])

    def statements(self) -> Iterator[Statement]:
        return (statement for block in self.blocks for statement in block.statements)

    def ran(self, lines: Set[int]) -> set[Statement]:
        """An import runs every `def` and constant. They count only once the function, or the file, has been used."""
        functions = [block.statements[0] for block in self.blocks if block.is_function]
        if functions and all(lines.isdisjoint(function.proof) for function in functions):
            return set()
        return {statement for statement in self.statements() if not lines.isdisjoint(statement.proof)}

    def _read(self, nodes: list[ast.AST] | list[ast.stmt], block: Block) -> None:
        for node in nodes:
            if _leaves_no_trace(node, block) or (header := _header(node)).text in NEVER_IN_A_SERVER:
                continue
            if isinstance(node, Function | ast.ClassDef):
                own = Block(f"{block.name}.{node.name}".lstrip("."), isinstance(node, Function), [header])
                self.blocks.append(own)
                self._read(node.body, own)
                continue
            if not isinstance(node, ast.Try | ast.TryStar):
                block.statements.append(header)
            for name in SUITES:
                self._read(getattr(node, name, []), block)


def without_suites(node: ast.AST) -> ast.AST:
    vars(bare := copy(node)).update({name: [] for name in SUITES if hasattr(node, name)})
    return bare


def _leaves_no_trace(node: ast.AST, block: Block) -> bool:
    match node:
        case ast.Expr(ast.Constant()) | ast.Global() | ast.Nonlocal():
            return True
        case ast.Pass():
            return not block.is_function
        case ast.AnnAssign(value=None):
            return block.is_function
    return False


def _header(node: ast.AST) -> Statement:
    first, end = _lines(node)
    children = [child for name in SUITES for child in getattr(node, name, ())]
    last = max(first, _lines(children[0])[0] - 1) if children else end
    bare = without_suites(node)
    if isinstance(bare, ast.ImportFrom):  # only the last part of its module, so that that may move
        bare.module, bare.level = (bare.module or "").rpartition(".")[2], 1
    text = ast.unparse(bare).strip()
    proof = range(last + 1, end + 1) if isinstance(node, Function) and end > last else range(first, last + 1)
    return Statement(first, last, text, proof)


def _lines(node: ast.AST) -> tuple[int, int]:
    if isinstance(node, ast.match_case):
        return node.pattern.lineno, _lines(node.body[-1])[1]
    return vars(node)["lineno"], vars(node)["end_lineno"]
