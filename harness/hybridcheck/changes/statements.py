"""A Python file as its executable statements. Comments, docstrings and formatting are gone."""

import ast
from collections.abc import Iterator, Set
from copy import copy
from dataclasses import dataclass, field

Function = ast.FunctionDef | ast.AsyncFunctionDef
SUITES = ("body", "handlers", "orelse", "finalbody", "cases")
NEVER_IN_A_SERVER = ("if TYPE_CHECKING:", "if typing.TYPE_CHECKING:", "if __name__ == '__main__':")


@dataclass(frozen=True)
class Statement:
    """Of a compound one, only the header."""

    line: int
    last_line: int
    text: str
    nesting: tuple[str, ...]  # the suites that it is in, within its block
    proof: range  # it has run if one of these lines has. For a `def`, they are those of its body
    source: str = ""  # the module that it imports from. The text has only its last part, so that it may move


@dataclass
class Block:
    """A function, whose first statement is its `def`, or else the top of a module or of a class."""

    name: str
    is_function: bool
    statements: list[Statement] = field(default_factory=list)


class Module:
    def __init__(self, source: str) -> None:
        """Raises SyntaxError."""
        self.tree, self.blocks = ast.parse(source), [Block("", False)]
        self._read(self.tree.body, self.blocks[0], ())

    def statements(self) -> Iterator[Statement]:
        return (statement for block in self.blocks for statement in block.statements)

    def ran(self, lines: Set[int]) -> set[Statement]:
        """An import runs every `def` and constant. They count only once the function, or the file, has been used."""
        functions = [block.statements[0] for block in self.blocks if block.is_function]
        if functions and all(lines.isdisjoint(function.proof) for function in functions):
            return set()
        return {statement for statement in self.statements() if not lines.isdisjoint(statement.proof)}

    def _read(self, nodes: list[ast.AST] | list[ast.stmt], block: Block, nesting: tuple[str, ...]) -> None:
        for node in nodes:
            if _leaves_no_trace(node, block) or (header := _header(node, nesting)).text in NEVER_IN_A_SERVER:
                continue
            if isinstance(node, Function | ast.ClassDef):
                own = Block(f"{block.name}.{node.name}".lstrip("."), isinstance(node, Function), [header])
                self.blocks.append(own)
                self._read(node.body, own, ())
                continue
            block.statements += [header] * (not isinstance(node, ast.Try | ast.TryStar))
            for name in SUITES:
                suite = getattr(node, name, [])
                is_elif = name == "orelse" and len(suite) == 1 and suite[0].col_offset == node.col_offset  # type: ignore[attr-defined]
                inner = (*nesting, f"{type(node).__name__}.{name}")
                self._read(suite, block, nesting if is_elif else inner)


def _leaves_no_trace(node: ast.AST, block: Block) -> bool:
    match node:
        case ast.Expr(ast.Constant()) | ast.Global() | ast.Nonlocal():
            return True
        case ast.Pass():
            return not block.is_function
        case ast.AnnAssign(value=None):
            return block.is_function
    return False


def _header(node: ast.AST, nesting: tuple[str, ...]) -> Statement:
    first, end = _lines(node)
    children = [child for name in SUITES for child in getattr(node, name, ())]
    last = max(first, _lines(children[0])[0] - 1) if children else end
    vars(bare := copy(node)).update({name: [] for name in SUITES if hasattr(node, name)})
    source = ""
    if isinstance(bare, ast.ImportFrom):
        source = "." * bare.level + (bare.module or "")
        bare.module, bare.level = (bare.module or "").rpartition(".")[2], 1
    text = ast.unparse(bare).strip()
    if isinstance(node, ast.If) and node.orelse and node.orelse[0].col_offset == node.col_offset:
        text += " (with elif)"
    proof = range(last + 1, end + 1) if isinstance(node, Function) and end > last else range(first, last + 1)
    return Statement(first, last, text, nesting, proof, source)


def _lines(node: ast.AST) -> tuple[int, int]:
    if isinstance(node, ast.match_case):
        return node.pattern.lineno, _lines(node.body[-1])[1]
    return vars(node)["lineno"], vars(node)["end_lineno"]
