"""A `raise` need not run, unless its class has changed so that a different set of handlers catches it."""

import ast
import builtins
import re
from pathlib import PurePosixPath

from hybridcheck.changes.fates import Fates
from hybridcheck.changes.meaning import Reader
from hybridcheck.changes.renames import WORD

HANDLER = re.compile(r"^\s*(?:except\b|with\b.*\bsuppress\()([^:]*):", re.MULTILINE)


def changes_its_handler(base: Reader, old: ast.Raise, tree: Reader, new: ast.Raise) -> bool:
    """The handlers are those of its own file, and of the files that name that one or its function."""
    before, after = _raised(old), _raised(new)
    if base.meaning(before) == tree.meaning(after):
        return False
    fates = tree.fates
    names = PurePosixPath(tree.source.path).stem, tree.definition.name
    texts = map(fates.text, {path for name in names for path in fates.mentioning(name)})
    caught = {word for text in texts for classes in HANDLER.findall(text) for word in WORD.findall(classes)}
    return not caught.isdisjoint(_caught_as(before, fates) ^ _caught_as(after, fates))


def _raised(node: ast.Raise) -> ast.expr | None:
    return node.exc.func if isinstance(node.exc, ast.Call) else node.exc


def _caught_as(raised: ast.expr | None, fates: Fates) -> set[str]:
    names = fates.ancestors(ast.unparse(raised).rpartition(".")[2]) if raised else set()
    built_in = {each.__name__ for name in names for each in getattr(getattr(builtins, name, None), "__mro__", ())}
    return names | built_in | {"Exception", "BaseException", "object"}
