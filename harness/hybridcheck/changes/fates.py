"""What became of each definition of the base: where it moved, what it is now called, and how it is now called."""

import ast
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence, Set
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cache, cached_property
from io import BufferedRandom
from multiprocessing import Process
from pathlib import Path, PurePosixPath
from queue import Queue
from socket import socket
from threading import Condition, Event, Thread
from typing import Any

import numpy as np

from hybridcheck.changes.renames import WORD
from hybridcheck.changes.sources import Source, SourceTree, read_source
from hybridcheck.changes.statements import Function


@cache
def library_names() -> set[str]:
    """After a dot these may be a library's, and a class may have one because a library calls it."""
    import torch  # which takes seconds, and few changes need

    kinds = (
        *(bytes, dict, int, list, set, str, Counter, OrderedDict, deque, np.ndarray, Path, socket, BufferedRandom),
        *(Thread, Event, Condition(), Queue, Future, Executor, Process),
        *(torch.Tensor, torch.nn.Module, torch.cuda.Stream, torch.cuda.Event),
    )
    return {name for kind in kinds for name in dir(kind)}


@dataclass(frozen=True)
class MemberFate:
    """Of a name that some classes have lost."""

    classes: frozenset[str]  # those, and all that are related to them by inheritance
    new_name: str | None  # None if it is gone
    is_unique: bool  # whether nothing else has a member of that name, so that every use of it was a use of theirs


@dataclass(frozen=True)
class Signature:
    positional: tuple[str, ...]
    keywords: frozenset[str]
    required: frozenset[str]
    takes_any: bool

    def bind(self, num_positional: int, keywords: Sequence[str]) -> tuple[str, ...] | None:
        """The parameters that a call's positional arguments go to, or None if it does not fit."""
        given = self.positional[:num_positional]
        fits = self.takes_any or (len(given) == num_positional and self.keywords.issuperset(keywords))
        return given if fits and self.required <= {*given, *keywords} else None

    def extends(self, earlier: "Signature") -> bool:
        """Whether every call of that one means the same to this one."""
        has_all = earlier.positional == self.positional[: len(earlier.positional)] and earlier.keywords <= self.keywords
        return has_all and self.required <= earlier.required

    def renamed(self, renames: Mapping[str, str], but: Set[str]) -> "Signature":
        def spelled(names: Iterable[str]) -> list[str]:
            return [name if name in but else renames.get(name, name) for name in names]

        keywords, required = frozenset(spelled(self.keywords)), frozenset(spelled(self.required))
        return Signature(tuple(spelled(self.positional)), keywords, required, self.takes_any)


class Fates:
    def __init__(
        self, old: SourceTree, new: SourceTree, paths: Sequence[str], others: Sequence[str], renames: Mapping[str, str]
    ) -> None:
        """`paths` are the Python files that differ, and `others` the rest of those that could use them."""
        self._old, self._new, self.paths, self.renames = old, new, paths, renames
        self.texts = {path: read_source(new.root / path) for path in others}
        self._words = {path: set(WORD.findall(text)) for path, text in self.texts.items()}
        self.moves = self._find_moves()  # origins in the base, and in the tree
        self._parents: dict[str, set[str]] = defaultdict(set)
        self._children: dict[str, set[str]] = defaultdict(set)
        self.members = self._find_members()
        self.signatures = self._find_signatures()  # by the name that calls it in the base
        # Of all but local variables and parameters.
        self.public_renames = {name: fate.new_name for name, fate in self.members.items() if fate.new_name}
        for names in ((was.partition(":")[2], now.partition(":")[2]) for was, now in self.moves.items()):
            if names[0] != names[1]:
                self.public_renames[names[0]] = names[1]

    def users(self) -> list[str]:
        """The unchanged files that may use something that is no longer as it was."""
        lost = self._lost
        return [
            path
            for path, words in self._words.items()
            if not words.isdisjoint(self._lost_anywhere)
            or any(not words.isdisjoint(lost[stem]) for stem in lost.keys() & words)
        ]

    def touched(self, path: str) -> set[str]:
        """The words that may have come to mean something else in a file."""
        words = set(WORD.findall(self._new[path].text))
        through_modules = (self._lost[stem] for stem in self._lost.keys() & words)
        return self._rebound(path).union(self._lost_anywhere & words, *through_modules)

    @cached_property
    def _lost(self) -> dict[str, set[str]]:
        """By a module's last name: the names that it no longer has as it had them, and its own if it is gone."""
        lost: dict[str, set[str]] = defaultdict(set)
        for path in self.paths:
            if not (self._new.root / path).exists():
                lost[_stem(path)].add(_stem(path))
            old, new = self._old[path], self._new[path]
            lost[_stem(path)].update(self._rebound(path) & old.bindings.keys())
            lost[_stem(path)].update(name for name in old.bindings if old.exports(name) and not new.exports(name))
        return lost

    @cached_property
    def _lost_anywhere(self) -> set[str]:
        return {*self.members, *self.signatures, *self.public_renames} - {"__init__"}

    def _rebound(self, path: str) -> set[str]:
        """The names at the top of a file that no longer refer to the same thing."""
        old, new = self._old, self._new
        is_starred = "*" in old[path].bindings or "*" in new[path].bindings
        names = {*WORD.findall(new[path].text)} if is_starred else {*old[path].bindings, *new[path].bindings}
        return {name for name in names if self.moved(old.origin(path, name)) != new.origin(path, name)}

    def is_known(self, word: str) -> bool:
        """Whether anything may have an attribute of that name. If not, it is a slip of the pen."""
        return word in self._vocabulary or word in library_names()

    @cached_property
    def _vocabulary(self) -> set[str]:
        words = set[str]().union(*self._words.values(), *(WORD.findall(self._old[path].text) for path in self.paths))
        for source in map(self._new.__getitem__, self.paths):
            words.update(source.bindings, *source.members.values())
        return words

    def moved(self, origin: str | None) -> str | None:
        return origin and self.moves.get(origin, origin)

    def kin(self, classes: Iterable[str]) -> frozenset[str]:
        """With their descendants, and the ancestors of all of those."""
        return frozenset(_closure(_closure(classes, self._children), self._parents))

    def _find_moves(self) -> dict[str, str]:
        old, new = self._old, self._new
        arrivals: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in self.paths:
            if not (old.root / path).exists():
                for key in self._file_keys(new[path], _stem(path)):
                    arrivals[key].append(path)
            for name in filter(new[path].defines, new[path].bindings):
                if not old[path].defines(name):
                    for key in self._name_keys(new[path], name, name, path):
                        arrivals[key].append(f"{path}:{name}")
        moves, taken = dict[str, str](), set[str]()

        def pair(origin: str, keys: list[tuple[str, ...]]) -> None:
            for key in keys:
                while arrivals[key]:
                    if (arrival := arrivals[key].pop()) not in taken:
                        moves[origin] = arrival
                        taken.add(arrival)
                        return

        for path in self.paths:
            if not (new.root / path).exists():
                pair(path, self._file_keys(old[path], self.renames.get(_stem(path), _stem(path))))
        for path in self.paths:
            for name in filter(old[path].defines, old[path].bindings):
                if not new[path].defines(name):
                    spellings = dict.fromkeys([name, self.renames.get(name, name)])
                    keys = (self._name_keys(old[path], name, each, moves.get(path, path)) for each in spellings)
                    pair(f"{path}:{name}", [key for alike in zip(*keys, strict=True) for key in alike])
        return moves

    @staticmethod
    def _file_keys(source: Source, stem: str) -> list[tuple[str, ...]]:
        """What a file may be recognised by, the best evidence first."""
        return [("file", stem, source.text), ("file", "", source.text), ("file", stem)]

    @staticmethod
    def _name_keys(source: Source, name: str, spelling: str, path: str) -> list[tuple[str, ...]]:
        text = source.segment(source.bindings[name][-1].node)
        return [("in", path, spelling), ("text", spelling, text), ("name", spelling)]

    def _find_members(self) -> dict[str, MemberFate]:
        losers: dict[str, set[str]] = defaultdict(set)
        gains: dict[tuple[str, str], bool] = {}
        for path in self.paths:
            for owner, names in self._old[path].members.items():
                place, _, successor = str(self.moved(f"{path}:{owner}")).rpartition(":")
                now = self._new[place].members.get(successor, set())
                for name in names - now - {""}:
                    losers[name].update([owner, successor])
                    gains[name, owner] = gains[name, successor] = self.renames.get(name) in now - names
        wanted = losers.keys() | {self.renames[name] for name in losers if name in self.renames}
        mentioning = [path for path, words in self._words.items() if not wanted.isdisjoint(words)]
        before, after = (self._owners(tree, [*self.paths, *mentioning]) for tree in (self._old, self._new))
        fates = {}
        for name, classes in losers.items():
            if name.startswith("__") and name.endswith("__"):
                continue
            kin, new_name = self.kin(classes), self.renames.get(name, "")
            if not kin.isdisjoint(after[name]):  # a relative still has it, so only the definition has changed
                continue
            is_override = name in library_names() and any(self._parents[each] for each in classes)
            is_rename = all(gains[name, each] for each in classes) and kin.isdisjoint(before[new_name])
            is_rename &= not new_name.startswith("__")  # which each class spells in its own way
            is_unique = not after[name] and name not in library_names()
            fates[name] = MemberFate(kin, new_name if is_rename and not is_override else None, is_unique)
        return fates

    def _owners(self, tree: SourceTree, paths: Sequence[str]) -> dict[str, set[str]]:
        """The classes that have each member. It notes their bases on the way."""
        owners: dict[str, set[str]] = defaultdict(set)
        for source in map(tree.__getitem__, paths):
            for owner, names in source.members.items():
                for name in names:
                    owners[name].add(owner)
            for each in source.definitions:
                for base in getattr(each.node, "bases", ()):
                    parent = ast.unparse(base).partition("[")[0].rpartition(".")[2]
                    self._parents[each.name].add(parent)
                    self._children[parent].add(each.name)
        return owners

    def _find_signatures(self) -> dict[str, list[tuple[str, Signature, Signature]]]:
        """Each that has changed, with its class."""
        now = {(path, *key): each for path in self.paths for key, each in _signatures(self._new[path]).items()}
        changed: dict[str, list[tuple[str, Signature, Signature]]] = defaultdict(list)
        for path in self.paths:
            for (owner, name), before in _signatures(self._old[path]).items():
                place, _, top = str(self.moved(f"{path}:{owner or name}")).rpartition(":")
                keys = [(place, top, name), (place, top, self.renames.get(name, ""))] if owner else [(place, "", top)]
                after = next((now[key] for key in keys if key in now), before)
                if after != before:
                    callers = {name, *_closure([owner], self._children)} if name == "__init__" else {name}
                    for caller in callers:
                        changed[caller].append((owner, before, after))
        return changed


def _stem(path: str) -> str:
    place = PurePosixPath(path)
    return place.parent.name if place.stem == "__init__" else place.stem


def _closure(names: Iterable[str], links: Mapping[str, set[str]]) -> set[str]:
    found = set(pending := list(names))
    while pending:
        new = links.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


def _signatures(source: Source) -> dict[tuple[str, str], Signature]:
    """By class and name. A class with fields and no `__init__` is called with those."""
    signatures: dict[tuple[str, str], Signature] = {}
    fields: dict[str, list[Any]] = defaultdict(list)
    for each in source.definitions:
        if isinstance(each.node, Function):
            arguments = each.node.args
            is_bound = bool(each.owner) and "staticmethod" not in map(ast.unparse, each.node.decorator_list)
            positional = [one.arg for one in (*arguments.posonlyargs, *arguments.args)][is_bound:]
            required = positional[: len(positional) - len(arguments.defaults)]
            named = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
            signatures[each.owner, each.name] = Signature(
                tuple(positional),
                frozenset([*positional, *(one.arg for one in arguments.kwonlyargs)]),
                frozenset([*required, *(one.arg for one, default in named if not default)]),
                bool(arguments.vararg or arguments.kwarg),
            )
        elif isinstance(each.node, ast.AnnAssign) and each.owner:
            fields[each.owner].append(each)
    for owner, own in fields.items():
        names = tuple(each.name for each in own)
        required = [each.name for each in own if not each.node.value]
        signatures.setdefault((owner, "__init__"), Signature(names, frozenset(names), frozenset(required), True))
    return signatures
