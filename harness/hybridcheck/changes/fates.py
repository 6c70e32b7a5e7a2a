"""What became of each definition of the base: where it moved, what it is now called, and how it is now called."""

import ast
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cache, cached_property
from io import BufferedRandom
from multiprocessing import Process
from pathlib import Path, PurePosixPath
from queue import Queue
from socket import socket
from threading import Condition, Event, Thread

import numpy as np

from hybridcheck.changes.renames import WORD
from hybridcheck.changes.signatures import Signature, signatures_of
from hybridcheck.changes.sources import Definition, Source, SourceTree, class_name_in, read_source
from hybridcheck.changes.statements import Function

READS_HINTS = ("get_type_hints", "__annotations__")
HINTS_OF = re.compile(r"\b(\w+)\.__annotations__|get_type_hints\(\s*(?:\w+\.)*(\w+)")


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
        self._with_descendants_noted: set[str] = set()
        self.renamed_in_part: dict[str, set[str]] = {}  # by a member that a relative still has, who has renamed it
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
        return {
            name
            for name in names
            if self.moved(old.origin(path, name)) != new.origin(path, name)
            or old.is_copy(path, name) != new.is_copy(path, name)
        }

    def is_known(self, word: str) -> bool:
        """Whether anything may have an attribute of that name. If not, it is a typo."""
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
        return frozenset(closure(closure(classes, self._children), self._parents))

    def ancestors(self, name: str) -> set[str]:
        """With the class itself, as far as the files that have been read name them."""
        return closure([name], self._parents)

    def mentioning(self, word: str) -> list[str]:
        """The changed files, and those of the others that have it."""
        return [*self.paths, *(path for path, words in self._words.items() if word in words)]

    def text(self, path: str) -> str:
        return self.texts[path] if path in self.texts else self._new[path].text

    def methods_named(self, name: str) -> Iterator[tuple[Source, Definition]]:
        """In the tree."""
        paths = [path for path in self.mentioning(name) if f"def {name}(" in self.text(path)]
        for source in map(self._new.__getitem__, paths):
            for each in source.definitions:
                if each.name == name and each.owner and isinstance(each.node, Function):
                    yield source, each

    @cached_property
    def with_hints_read(self) -> set[str]:
        """The classes and functions whose type hints some file asks for by name."""
        paths = {path for word in READS_HINTS for path in self.mentioning(word)}
        return {"".join(names) for path in paths for names in HINTS_OF.findall(self.text(path))}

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
        self._note_descendants(set[str]().union(*losers.values()))
        fates = {}
        for name, classes in losers.items():
            if name.startswith("__") and name.endswith("__"):
                continue
            kin, new_name = self.kin(classes), self.renames.get(name, "")
            if not kin.isdisjoint(after[name]):  # a relative still has it, so only the definition has changed
                self.renamed_in_part[name] = {each for each in classes if gains[name, each]}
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
                    parent = class_name_in(ast.unparse(base))
                    self._parents[each.name].add(parent)
                    self._children[parent].add(each.name)
        return owners

    def _note_descendants(self, classes: set[str]) -> None:
        """Those in the unchanged files, of which few are parsed."""
        while pending := classes - self._with_descendants_noted:
            self._with_descendants_noted |= pending
            for name in pending:
                heir = re.compile(rf"^\s*class \w+\([^:]*\b{name}\b", re.MULTILINE)
                self._owners(self._new, [path for path in self.mentioning(name) if heir.search(self.text(path))])
            classes = closure(classes, self._children)

    def _find_signatures(self) -> dict[str, list[tuple[str, Signature, Signature]]]:
        """Each that has changed, with its class."""
        now = {(path, *key): each for path in self.paths for key, each in signatures_of(self._new[path]).items()}
        changed: dict[str, list[tuple[str, Signature, Signature]]] = defaultdict(list)
        for path in self.paths:
            for (owner, name), before in signatures_of(self._old[path]).items():
                place, _, top = str(self.moved(f"{path}:{owner or name}")).rpartition(":")
                keys = [(place, top, name), (place, top, self.renames.get(name, ""))] if owner else [(place, "", top)]
                after = next((now[key] for key in keys if key in now), before)
                if after != before:
                    self._note_descendants({owner} - {""})
                    callers = {name, *closure([owner], self._children)} if name == "__init__" else {name}
                    for caller in callers:
                        changed[caller].append((owner, before, after))
        return changed


def _stem(path: str) -> str:
    place = PurePosixPath(path)
    return place.parent.name if place.stem == "__init__" else place.stem


def closure(names: Iterable[str], links: Mapping[str, set[str]]) -> set[str]:
    found = set(pending := list(names))
    while pending:
        new = links.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found
