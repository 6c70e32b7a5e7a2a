"""One side of a change: its Python files, what each defines, and what a name in one refers to."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from hybridcheck.changes.statements import FOR_TYPE_CHECKERS, Function

MAX_DEPTH = 100  # of a syntax tree that is compared. Generated code can be deeper than Python's stack
Guards = tuple[tuple[str, list[ast.expr | None]], ...]  # the `if` and `try` suites around a statement, and their tests
FILE_NAME = re.compile(r"[\w./-]{1,200}")  # or a module's
MISSING = "?"  # ends the origin of a name that its module lacks


def read_source(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace") if path.is_file() else ""


@dataclass(frozen=True, eq=False)
class Definition:
    """A statement at the top of a module or of a class, once for each name that it binds."""

    owner: str  # the class, if any
    name: str  # empty if it binds none
    guards: Guards
    node: ast.stmt

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)


class Source:
    def __init__(self, path: str, text: str) -> None:
        self.path, self.text, self.lines = path, text, text.split("\n")
        self.tree = _parse(text)
        self.definitions = [*_definitions(self.tree.body, "", ())] if self.tree else []
        self.bindings: dict[str, list[Definition]] = defaultdict(list)
        for definition in self.definitions:
            if definition.name and not definition.owner:
                self.bindings[definition.name].append(definition)

    def defines(self, name: str) -> bool:
        return any(not each.is_import for each in self.bindings.get(name, ()))

    def nodes(self) -> Iterator[ast.AST]:
        """None if the file cannot be parsed."""
        if self.tree:
            yield from ast.walk(self.tree)

    def segment(self, node: ast.stmt) -> str:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        return "\n".join(self.lines[first - 1 : node.end_lineno])

    @cached_property
    def members(self) -> dict[str, set[str]]:
        """By class: its methods, its attributes, and what it assigns to `self`."""
        members: dict[str, set[str]] = defaultdict(set)
        for each in self.definitions:
            if each.owner:
                members[each.owner.rpartition(".")[2]].update([each.name], _fields(each))
        return members

    @cached_property
    def nested_names(self) -> set[str]:
        """Those that the top of the file has without a definition of their own, such as a loop's variable."""
        nodes = (each.node for each in self.definitions if not isinstance(each.node, ast.ClassDef | Function))
        return {"__file__", *(name for node in nodes for name in local_names(node))} - self.bindings.keys()

    @cached_property
    def variables(self) -> set[str]:
        """The names at the top of the file that a function assigns."""
        if "global" not in self.text:
            return set()
        return {name for node in self.nodes() if isinstance(node, ast.Global) for name in node.names}

    def exports(self, name: str) -> bool:
        """To `import *`. An `__all__` that is computed may have any name."""
        match [each.node for each in self.bindings.get("__all__", ())]:
            case []:
                return not name.startswith("_")
            case [ast.Assign(value=ast.List(names) | ast.Tuple(names))] if self.text.count("__all__") == 1:
                return any(getattr(each, "value", None) == name for each in names)
        return True

    @cached_property
    def makers(self) -> dict[str, list[ast.expr]]:
        """By a variable or an attribute: each class that it is annotated with, and each function that gives it."""
        makers: dict[str, list[ast.expr]] = defaultdict(list)
        for node in self.nodes():
            match node:
                case ast.Assign([target], ast.Call(maker)) | ast.AnnAssign(target, maker):
                    makers[ast.unparse(target)].append(maker)
                case ast.arg(name, ast.expr() as maker):
                    makers[name].append(maker)
        return makers


class SourceTree:
    """An origin is `path:name` for a definition, a path for a module, and a dotted name for what is not in the tree."""

    def __init__(self, root: Path, import_folders: Sequence[str], changed: Set[str]) -> None:
        self.root, self._folders, self._changed = root, import_folders, changed
        self._sources: dict[str, Source] = {}
        self._origins: dict[tuple[str, str], str | None] = {}
        self._modules: dict[str, str | None] = {}

    def __getitem__(self, path: str) -> Source:
        if path not in self._sources:
            self._sources[path] = Source(path, read_source(self.root / path))
        return self._sources[path]

    def origin(self, path: str, name: str) -> str | None:
        """Of a name at the top of a file."""
        if (path, name) not in self._origins:
            self._origins[path, name] = None  # for files that import from each other
            self._origins[path, name] = self._resolve(self[path], name)
        return self._origins[path, name]

    def is_copy(self, path: str, name: str) -> bool:
        """Whether it is a variable that has been imported by name, and so parts from its origin once assigned."""
        module, _, own = (self.origin(path, name) or "").partition(":")
        if module == path or module not in self._changed:
            return False
        return name in self[path].variables or own in self[module].variables

    def imported(self, path: str, node: ast.Import | ast.ImportFrom, alias: ast.alias) -> str:
        if isinstance(node, ast.Import):
            return self.module(path, alias.name)
        module = self.module(path, node.module or "", node.level)
        return module if alias.name == "*" else self.member(module, alias.name)

    def module(self, importer: str, dotted: str, level: int = 0) -> str:
        parents, place = PurePosixPath(importer).parents, dotted.replace(".", "/")
        if level:
            relative = str(parents[min(level, len(parents)) - 1] / place)
            return self._find(relative) or relative.replace("/", ".")
        return next(filter(None, (self._find(f"{folder}/{place}") for folder in self._folders)), dotted)

    def member(self, module: str, name: str) -> str:
        if not module.endswith(".py"):
            return self.module("", f"{module}.{name}")
        is_package = PurePosixPath(module).name == "__init__.py"
        submodule = self._find(str(PurePosixPath(module).with_name(name))) if is_package else None
        if module not in self._changed:  # then it binds the name alike on both sides, and need not be read
            return submodule or f"{module}:{name}"
        return self.origin(module, name) or submodule or f"{module}:{name}{MISSING}"

    def named_by(self, path: str) -> set[str]:
        """The files that one may import, in a function too, and those beside it that it names."""
        source, named = self[path], set[str]()
        for node in source.nodes():
            if isinstance(node, ast.ImportFrom):
                named.add(self.module(path, node.module or "", node.level))
            if isinstance(node, ast.Import | ast.ImportFrom):
                named.update(self.imported(path, node, alias).partition(":")[0] for alias in node.names)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and FILE_NAME.fullmatch(node.value):
                named.update([self.module(path, node.value), os.path.normpath(Path(path).parent / node.value)])
        return named

    def _resolve(self, source: Source, name: str) -> str | None:
        if source.defines(name):
            return f"{source.path}:{name}"
        origins = []
        for each in source.bindings.get(name) or source.bindings.get("*", []):
            assert isinstance(each.node, ast.Import | ast.ImportFrom)
            for alias in each.node.names:
                if alias.name == "*":
                    module = self.imported(source.path, each.node, alias)
                    is_given = module.endswith(".py") and self[module].exports(name)
                    origins.append(self.origin(module, name) if is_given else None)
                elif isinstance(each.node, ast.Import) and not alias.asname:
                    origins.append(self.module(source.path, name))
                elif bound_by(alias) == name:
                    origins.append(self.imported(source.path, each.node, alias))
        return " or ".join(dict.fromkeys(filter(None, origins))) or None

    def _find(self, place: str) -> str | None:
        if place not in self._modules:
            paths = map(os.path.normpath, (f"{place}/__init__.py", f"{place}.py"))
            self._modules[place] = next((path for path in paths if os.path.isfile(self.root / path)), None)  # noqa: PTH113 (a name may be too long)
        return self._modules[place]


def class_name_in(base: str) -> str:
    """`Pool`, of the base class `cache.Pool[int]`."""
    return base.partition("[")[0].rpartition(".")[2]


def bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def local_names(function: ast.AST) -> set[str]:
    """With those of the functions inside it."""
    names, declared_global = set[str](), set[str]()
    for node in ast.walk(function):
        match node:
            case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name):
                names.add(name)
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
                names.add(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() if node is not function:
                names.add(node.name)
            case ast.alias():
                names.add(bound_by(node))
            case ast.Global():
                declared_global.update(node.names)
    return names - declared_global


def _parse(text: str) -> ast.Module | None:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return tree
    return None


def _definitions(suite: Sequence[ast.stmt], owner: str, guards: Guards) -> Iterator[Definition]:
    for node in suite:
        match node:
            case ast.Expr(ast.Constant()) | ast.Pass():
                continue
            case ast.If(test, body, orelse):
                if f"if {ast.unparse(test)}:" not in FOR_TYPE_CHECKERS:
                    yield from _definitions(body, owner, (*guards, ("if", [test])))
                    yield from _definitions(orelse, owner, (*guards, ("else", [test])))
                else:
                    yield from _definitions(orelse, owner, guards)
            case ast.Try(body, handlers, orelse, finalbody):
                suites = {"try": body, "else": orelse, "finally": finalbody}
                suites |= {f"except {index}": each.body for index, each in enumerate(handlers)}
                for header, inner in suites.items():
                    yield from _definitions(inner, owner, (*guards, (header, [each.type for each in handlers])))
            case _:
                yield from (Definition(owner, name, guards, node) for name in _bound(node) or [""])
                if isinstance(node, ast.ClassDef):
                    yield from _definitions(node.body, f"{owner}.{node.name}".lstrip("."), guards)


def _bound(node: ast.stmt) -> list[str]:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [node.name]
        case ast.Import() | ast.ImportFrom():
            return [*dict.fromkeys(map(bound_by, node.names))]
        case ast.Assign() | ast.AnnAssign():
            parts = ast.walk(ast.Tuple(node.targets) if isinstance(node, ast.Assign) else node.target)
            return [each.id for each in parts if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]
    return []


def _fields(definition: Definition) -> Iterator[str]:
    if isinstance(definition.node, Function) or definition.name == "_fields_":
        for node in ast.walk(definition.node):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    yield name
                case ast.Tuple([ast.Constant(str(name)), _]) if definition.name == "_fields_":  # of ctypes
                    yield name
