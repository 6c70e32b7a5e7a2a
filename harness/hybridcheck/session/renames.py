"""Applies an engine's renames to a driver as it is imported. Either spelling works, so `bisect` can cross one."""

import ast
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from hybridcheck.session.tree import Tree

HELPERS = "_hybridcheck_renames"  # this module, among a driver's globals

_later: dict[str, list[str]] = defaultdict(list)
_inferred: set[tuple[str, str]] = set()
followed: dict[str, str] = {}  # the renames that were read from a diff, and that the driver has needed


def add(renames: Mapping[str, str], is_inferred: bool = False) -> None:
    """A name may follow its class and a dot, which is ignored."""
    for old, new in ((old.rpartition(".")[2], new.rpartition(".")[2]) for old, new in renames.items()):
        if new not in _later[old]:
            _later[old].append(new)
            if is_inferred:
                _inferred.add((old, new))


def spelling(owner: object, name: str) -> str:
    """The name that a member, or a mapping's key, now has. It is `name` if there is no such member."""
    if not _later.get(name):
        return name
    if isinstance(owner, Mapping):
        return _first(name, owner.__contains__)
    return _first(name, lambda each: hasattr(owner, each))


class Spelled:
    """Stands between a dot and the object before it."""

    def __init__(self, owner: object) -> None:
        vars(self)["_owner"] = owner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner, spelling(self._owner, name))

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._owner, spelling(self._owner, name), value)


def with_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    def passed_on(*arguments: object, **keywords: object) -> Any:
        if any(map(_later.get, keywords)):
            with suppress(ValueError):  # a built-in function has no signature
                parameters = inspect.signature(function).parameters
                keywords = {spelling(parameters, name): value for name, value in keywords.items()}
        return function(*arguments, **keywords)

    return passed_on


def with_overrides(cls: type) -> type:
    for name, member in [*vars(cls).items()]:
        for later in _spellings(name):
            if not any(hasattr(base, name) for base in cls.__bases__) or later == name:
                setattr(cls, later, member)
    return cls


def imported(tree: Tree, module: str, name: str) -> Any:
    """What has moved is found only if a single module defines it."""
    with suppress(_Absent):
        return _member(module, name)
    for each in _spellings(name):
        if len(homes := tree.modules_defining(each)) == 1:
            return _member(homes[0], name)
    raise ImportError(f"{module} has no `{name}`, and no other one module defines it")


def rewrite(module: ast.Module, package: str) -> ast.Module:
    """It then needs this module as `HELPERS` among its globals, and the `Tree` as `_tree`."""
    rewritten: ast.Module = _Rewriter(package).visit(module)
    return ast.fix_missing_locations(rewritten)


class _Absent(ImportError):
    pass


class _Rewriter(ast.NodeTransformer):
    def __init__(self, package: str) -> None:
        self._package = package

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        if node.level or str(node.module).partition(".")[0] != self._package:
            return node
        statements = []
        for each in node.names:
            text = f"{each.asname or each.name} = {HELPERS}.imported(_tree, {node.module!r}, {each.name!r})"
            statements += ast.parse(text).body
            for part in ast.walk(statements[-1]):
                ast.copy_location(part, each)
        return statements

    def visit_Attribute(self, node: ast.Attribute) -> ast.Attribute:
        self.generic_visit(node)
        if _later.get(node.attr) and not isinstance(node.ctx, ast.Del):
            node.value = ast.copy_location(ast.Call(_helper("Spelled"), [node.value], []), node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if any(_later.get(each.arg) if each.arg else any(_later.values()) for each in node.keywords):
            node.func = ast.copy_location(ast.Call(_helper("with_keywords"), [node.func], []), node)
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.ClassDef:
        self.generic_visit(node)
        if node.bases and any(isinstance(each, ast.FunctionDef) and _later.get(each.name) for each in node.body):
            node.decorator_list.insert(0, ast.copy_location(_helper("with_overrides"), node))
        return node


def _helper(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(HELPERS, ast.Load()), name, ast.Load())


def _member(module: str, name: str) -> Any:
    try:
        home = import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise _Absent from None
        raise
    for each in _spellings(name):
        with suppress(ModuleNotFoundError):
            if not hasattr(home, each):
                import_module(f"{module}.{each}")
    if not hasattr(home, own := spelling(home, name)):
        raise _Absent
    return getattr(home, own)


def _spellings(name: str) -> Iterator[str]:
    """A name may have been changed twice: once as the driver knows, and again in the tree."""
    yield name
    for later in _later.get(name, ()):
        yield from (later, *_later.get(later, ()))


def _first(name: str, is_there: Callable[[str], bool]) -> str:
    found = next(filter(is_there, _spellings(name)), name)
    followed.update((old, new) for old, new in _inferred if new == found != name and old in _spellings(name))
    return found
