"""Which names may have become which others. One must have lost a definition and the other gained one."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from hybridcheck.changes.statements import Module

WORD = re.compile(r"[^\W\d]\w*")
Modules = Mapping[str, Module]  # by path


def find_renames(old: Modules, new: Modules) -> dict[str, str]:
    """Statements that are alike but for such names vote on how they pair up."""
    before, after = _definitions(old), _definitions(new)
    lost, gained = set(before - after), set(after - before)
    blanks = dict.fromkeys(lost | gained, "?")
    texts = [[statement.text for module in side.values() for statement in module.statements()] for side in (old, new)]
    kept = Counter(texts[0]) & Counter(texts[1])
    shapes: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, own in enumerate(texts):
        for text in (text for text in own if text not in kept):
            shapes[respell(text, blanks)][side].append(text)
    votes: Counter[tuple[str, str]] = Counter()
    for removed, added in shapes.values():
        if len(removed) != len(added):
            continue
        for pair in zip(removed, added, strict=True):
            for was, now in zip(*map(WORD.findall, pair), strict=True):
                if was in lost and now in gained:
                    # One statement alone with its shape is better evidence than many, which may have changed places.
                    votes[was, now] += 3 if len(added) == 1 else 1
    renames, taken = dict[str, str](), set[str]()
    for (was, now), _ in votes.most_common():
        if was not in renames and now not in taken:
            renames[was] = now
            taken.add(now)
    return renames


def respell(text: str, names: Mapping[str, str]) -> str:
    return WORD.sub(lambda word: names.get(word[0], word[0]), text) if names else text


def _definitions(modules: Modules) -> Counter[str]:
    """Each scope counts once for a name."""
    names = Counter(name for module in modules.values() for _, name in set(_defined(module.tree, module.tree)))
    return names + Counter({part for path in modules for part in PurePosixPath(path).with_suffix("").parts})


def _defined(scope: ast.AST, owner: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    """`owner` is the class that `self` is one of."""
    pending = list(ast.iter_child_nodes(scope))
    while pending:
        match node := pending.pop():
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                yield scope, node.name
                yield from _defined(node, node if isinstance(node, ast.ClassDef) else owner)
                continue
            case ast.Name(name, ast.Store()) | ast.arg(name):
                yield scope, name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield owner, name
            case ast.Tuple([ast.Constant(str(name)), _]) if isinstance(scope, ast.ClassDef):  # a field of ctypes
                yield scope, name
            case ast.Call(ast.Attribute(attr="add_argument"), [ast.Constant(str(flag)), *_]):
                yield owner, flag.lstrip("-").replace("-", "_")
        pending += ast.iter_child_nodes(node)
