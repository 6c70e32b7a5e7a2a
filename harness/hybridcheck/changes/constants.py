"""An import runs every constant and class, which shows nothing. They have run when a function has used them."""

import ast
import re
from collections.abc import Iterator

from hybridcheck.changes.logs import callee
from hybridcheck.changes.marks import Mark, position_of
from hybridcheck.changes.needs import defaults_of
from hybridcheck.changes.sources import Definition, Source
from hybridcheck.changes.statements import Function

PLAIN_BASES = re.compile(r"(\w+\.)*(object|ABC|Generic|Protocol|Module)(\[.*\])?")
# Python, a library or hybridcheck reads these by itself.
SPECIAL = re.compile(r"_.*_|model_config|family|features|not_shown|case_policy")
TYPE_FACTORIES = {"TypeVar", "NewType", "ParamSpec"}


def reads_of(source: Source, definition: Definition) -> tuple[Mark, ...]:
    """Of the constant itself, or of anything at the top of its file that is made from it."""
    if definition.owner and SPECIAL.fullmatch(definition.name):
        return uses_of_class(source, definition.owner.rpartition(".")[2])
    marks, pending, seen = list[Mark](), [definition], {definition}
    while pending:
        constant = pending.pop()
        marks.append(_read(source, constant))
        for other in source.definitions:
            if isinstance(other.node, Function):
                marks += _uses_in_header(source, other.node, constant.name)
            elif other.name and other not in seen and _mentions(getattr(other.node, "value", None), constant.name):
                seen.add(other)
                pending.append(other)
    return tuple(marks)


def uses_of_class(source: Source, name: str) -> tuple[Mark, ...]:
    methods = (each.node for each in source.definitions if each.owner.rpartition(".")[2] == name)
    calls = (Mark(source.path, "call", position_of(node)) for node in methods if isinstance(node, Function))
    return Mark(source.path, "use", name=name), *calls


def is_field(source: Source, definition: Definition) -> bool:
    """Whether it is an annotation that a decorator or a base class may make something of."""
    if not (definition.owner and isinstance(definition.node, ast.AnnAssign)):
        return False
    name = definition.owner.rpartition(".")[2]
    owner = next(each.node for each in source.definitions if isinstance(each.node, ast.ClassDef) and each.name == name)
    return bool(owner.decorator_list) or not all(PLAIN_BASES.fullmatch(ast.unparse(base)) for base in owner.bases)


def is_only_a_type(source: Source, definition: Definition) -> bool:
    """Whether it is an alias that its file uses in type hints, and nowhere else."""
    value = getattr(definition.node, "value", None)
    if not value or not source.tree or definition.owner:
        return False
    if any(isinstance(node, ast.Call) and callee(node) not in TYPE_FACTORIES for node in ast.walk(value)):
        return False
    hints = (getattr(node, name, None) for node in ast.walk(source.tree) for name in ("annotation", "returns"))
    in_hints = sum(_count(hint, definition.name) for hint in hints if hint)
    return 0 < in_hints == _count(source.tree, definition.name)


def _read(source: Source, definition: Definition) -> Mark:
    match definition.node:
        case ast.Assign([ast.Name()], value) | ast.AnnAssign(value=ast.expr() as value):
            return Mark(source.path, "read", position_of(value), definition.name)
    return Mark(source.path, "use", name=definition.name)


def _uses_in_header(source: Source, function: Function, name: str) -> Iterator[Mark]:
    for parameter, default in defaults_of(function).items():
        if _mentions(default, name):
            yield Mark(source.path, "default", position_of(default), parameter)
    if any(_mentions(decorator, name) for decorator in function.decorator_list):
        yield Mark(source.path, "call", position_of(function))


def _mentions(node: ast.AST | None, name: str) -> bool:
    parts = ast.walk(node) if node else ()
    return any(name in (getattr(each, "id", None), getattr(each, "attr", None)) for each in parts)


def _count(tree: ast.AST, name: str) -> int:
    return sum(
        isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load) for node in ast.walk(tree)
    )
