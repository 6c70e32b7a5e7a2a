"""Which classes, functions and members a source tree has, read without importing it, and what a lost name became."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from functools import cache
from pathlib import Path

from hybridcheck.core.errors import CannotStart

DEFINITION = re.compile(r"^(?:class (\w+)(?:\(([^)]*)\))?|(?:async )?def (\w+)|(\w+) *(?::[^=\n]+)?=)", re.MULTILINE)
OPTION = re.compile(rb"""add_argument\(\s*["']--([\w-]+)""")
LEAST_LIKENESS = 0.4
FILES_SEARCHED = 6


@dataclass(frozen=True)
class Scope:
    """A class, or with no name a module, whose members include its command-line options."""

    path: Path
    name: str
    members: tuple[str, ...]  # in the order in which they are defined


class Sources:
    def __init__(self, package: Path, root: Path | None = None) -> None:
        """`root` is what it is imported from, if that is not its parent."""
        self.root = root or package.parent
        self._texts = {path: path.read_text("utf-8", "replace") for path in sorted(package.rglob("*.py"))}
        self._homes: dict[str, list[Path]] = defaultdict(list)
        self._bases: dict[str, set[str]] = defaultdict(set)
        for path, text in self._texts.items():
            for own, bases, *others in DEFINITION.findall(text):
                self._homes[own or "".join(others)].append(path)
                self._bases[own].update(re.findall(r"\w+", bases))

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._texts.values())

    def files_with(self, text: str) -> list[Path]:
        return [path for path, source in self._texts.items() if text in source]

    def module_name(self, scope: Scope) -> str:
        return ".".join(scope.path.relative_to(self.root).with_suffix("").parts).removesuffix(".__init__")

    def named(self, name: str) -> list[Scope]:
        return [scope for path in self._homes.get(name, ()) for scope in _scopes(path) if scope.name == name]

    def modules_with(self, name: str) -> list[Scope]:
        return [_scopes(path)[0] for path in self._homes.get(name, ())]

    def all_members(self, scope: Scope) -> set[str]:
        """With those of its ancestors and its children, since a refactor may move a member to either."""
        family, pending = {name for name, bases in self._bases.items() if scope.name in bases}, [scope.name]
        while scope.name and pending:
            pending += (new := self._bases.get(pending.pop(), set()) - family)
            family |= new
        return {*scope.members, *(member for name in family for each in self.named(name) for member in each.members)}

    def likest(self, outline: Sequence[str], is_module: bool) -> Scope | None:
        """The class or the module that has most nearly these members."""
        paths = sorted(self._texts, key=lambda path: -sum(name in self._texts[path] for name in outline))
        scopes = [scope for path in paths[:FILES_SEARCHED] for scope in _scopes(path) if bool(scope.name) != is_module]
        best = closest(scopes, outline)
        return best if best and _likeness(best, outline) >= LEAST_LIKENESS else None


def closest(scopes: Sequence[Scope], outline: Sequence[str]) -> Scope | None:
    return max(scopes, key=lambda scope: _likeness(scope, outline), default=None)


def successor(name: str, outline: Sequence[str], members: Sequence[str]) -> str | None:
    """The new member that stands where `name` stood in the outline, or else the one whose spelling is nearest."""
    new = [member for member in members if member not in outline]
    for _, first, end, start, stop in SequenceMatcher(None, outline, members, autojunk=False).get_opcodes():
        if name in outline[first:end] and (here := [member for member in members[start:stop] if member in new]):
            lost = [each for each in outline[first:end] if each not in members]
            return here[lost.index(name)] if len(here) == len(lost) else get_close_matches(name, here, 1, 0)[0]
    return next(iter(get_close_matches(name, new, 1)), None)


def _likeness(scope: Scope, outline: Sequence[str]) -> float:
    return 2 * len({*scope.members} & {*outline}) / (len(scope.members) + len(outline) or 1)


@cache
def _scopes(path: Path) -> list[Scope]:
    """The module's own comes first."""
    try:
        body = ast.parse(source := path.read_bytes(), path).body
    except SyntaxError as error:
        error.filename = str(path)  # a null byte's has none
        raise CannotStart(f"{path}:{error.lineno or 1} does not parse ({error.msg})", cause=error) from None
    options = [option.decode().replace("-", "_") for option in OPTION.findall(source)]
    classes = (node for node in body if isinstance(node, ast.ClassDef))
    inner = (Scope(path, node.name, tuple(dict.fromkeys(_members(node)))) for node in classes)
    return [
        Scope(path, "", tuple(dict.fromkeys([*(name for node in body for name in _defined(node)), *options]))),
        *inner,
    ]


def _members(scope: ast.ClassDef) -> Iterator[str]:
    for statement in scope.body:
        yield from _defined(statement)
        nodes = (node for node in ast.walk(statement) if isinstance(node, ast.Attribute | ast.Tuple))
        for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset)):
            match node:
                case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                    yield node.attr
                case ast.Tuple([ast.Constant(str(field)), _]) if "_fields_" in _defined(statement):
                    yield field


def _defined(node: ast.stmt) -> list[str]:
    match node:
        case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
            return [node.name]
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return [name]
    return []
