"""A change to a target's sources, and what the runs must do to have run it."""

import os
import re
from collections.abc import Iterator, Sequence, Set
from difflib import SequenceMatcher
from pathlib import Path

from hybridcheck.changes.diff import Diff
from hybridcheck.changes.fates import Fates
from hybridcheck.changes.functions import changed_functions
from hybridcheck.changes.importing import NEVER_IMPORTED
from hybridcheck.changes.marks import Mark
from hybridcheck.changes.native import native_mark
from hybridcheck.changes.needs import Need, Side
from hybridcheck.changes.reflection import SETTINGS, Reflection
from hybridcheck.changes.renames import find_renames
from hybridcheck.changes.scope import CACHE_WORDS, Scope, is_test, matches
from hybridcheck.changes.sources import SourceTree, read_source
from hybridcheck.changes.statements import Module

UNPARSED = "it cannot be parsed"
NATIVE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".go", ".h", ".hip", ".hpp", ".mm", ".pyx", ".rs")
NATIVE_CODE = re.compile(r"\s*(?!//)\S")  # a line that is neither blank nor a comment
NOT_BUILT = "native code is not built here, unless hybridcheck.yaml names a `build`"
NOT_COUNTED = "gcov never counted it, and counts no line outside a function"


class Change:
    def __init__(self, old: Path, scope: Scope, paths: Sequence[str], files: Sequence[str], base: str) -> None:
        """`paths` are the files that differ, and `files` all that the new tree has."""
        self.scope, self.paths, self.base = scope, paths, base
        relevant = [path for path in paths if scope.may_matter(path)]
        self.needs_runs = bool(relevant) or any(matches(path, scope.drivers) for path in paths)
        python = {path for path in relevant if path.endswith(".py")}
        before, after = (SourceTree(root, scope.import_folders, python) for root in (old, scope.root))
        self._tree = after
        parsed = sorted(path for path in python if before[path].tree and after[path].tree)
        old_modules, new_modules = (
            {path: Module(tree) for path in parsed if side[path].text and (tree := side[path].tree)}
            for side in (before, after)
        )
        self.renames = find_renames(old_modules, new_modules)
        others = [path for path in files if path not in python and scope.may_matter(path)] if parsed else []
        fates = Fates(before, after, parsed, [path for path in others if path.endswith(".py")], self.renames)
        foreign = [path for path in others if path.endswith((*NATIVE, *SETTINGS))]
        needs = [*Diff(before, after, parsed, fates).needs(), *Reflection(after, fates, foreign).needs()]
        for path in relevant:
            if path not in python or not (before[path].tree and after[path].tree):
                needs += _by_line(old, scope, path)
            elif not (scope.root / path).exists() and path not in fates.moves and not before[path].definitions:
                needs.append(Need("base", path, 1, (Mark(path, "file"),), NEVER_IMPORTED))
        self.needs = sorted(dict.fromkeys(needs), key=lambda need: (need.path, need.side, need.line))
        users = {need.path for need in needs if not is_test(need.path)} - {*paths}
        self._stale_users = {path: before.named_by(path) for path in users}  # unchanged, and what each imported
        shown = {*parsed, *(need.path for need in needs)}
        # The base is removed before the report is written.
        self.texts = {path: (_text(old, path), _text(scope.root, path)) for path in sorted(shown)}
        self.moved = {path: _respelled(old_modules.get(path), module) for path, module in new_modules.items()}
        self.functions = [*changed_functions(before, after, parsed, self.needs)]
        marks: dict[Side, list[Mark]] = {"tree": [], "base": []}
        for need in self.needs:
            marks[need.side] += need.proofs
        marks["tree"] += (mark for function in self.functions for mark in function.marks)
        self.marks = {side: [*dict.fromkeys(own)] for side, own in marks.items()}

    @property
    def may_be_out_of_reach(self) -> bool:
        """Whether it leaves an engine's cache alone. A search may load a file of that which no case loads."""
        in_python = (need.path for need in self.needs if need.path.endswith(".py"))
        touches_cache = any(matches(path, self.scope.traced) or CACHE_WORDS.search(path) for path in in_python)
        touches_driver = any(matches(path, self.scope.drivers) for path in self.paths)
        return bool(self.scope.package) and not (touches_cache or touches_driver)

    def within_reach(self, loaded: Set[str]) -> set[str]:
        """The files that the runs loaded, under any of their names. For an adapter, also all that those could load.

        A file that imports changed code of the scope, and has not followed it, is within reach too.
        """
        root, found = self.scope.root, {*loaded}
        found.update(path for path in self.paths if os.path.relpath(self.scope.place(path), root) in loaded)
        pending = [] if self.scope.package else [*found]
        while pending:
            if (path := pending.pop()).endswith(".py") and self.scope.may_matter(path):
                named = self._tree.named_by(path) - found
                found |= named
                pending += named
        # A file's name may be put together, in a folder that the code names.
        data = (path for path in self.paths if not path.endswith(".py"))
        found.update([path for path in data if not found.isdisjoint(map(str, Path(path).parents[:-1]))])
        changed = {path for path in self.paths if self.scope.holds(path, found)}
        return found | {path for path, imported in self._stale_users.items() if not changed.isdisjoint(imported)}

    def edited_line(self, need: Need) -> int:
        """The first line of the need's statement that the other side does not have."""
        before, after = self.texts[need.path]
        others = {line.strip() for line in (before if need.side == "tree" else after).split("\n")}
        ends = (each.position[2] for each in need.proofs if (each.path, each.position[0]) == (need.path, need.line))
        numbers = range(need.line, max(ends, default=need.line) + 1)
        return next((each for each in numbers if self.line(need.side, need.path, each) not in others), need.line)

    def line(self, side: Side, path: str, number: int) -> str:
        before, after = self.texts[path]
        lines = (after if side == "tree" else before).split("\n")
        return lines[number - 1].strip() if number <= len(lines) else ""


def _text(root: Path, path: str) -> str:
    return read_source(root / path) if path.endswith((".py", *NATIVE)) else ""


def _respelled(old: Module | None, new: Module) -> set[int]:
    """The lines of the statements that the file did not have in just these words."""
    known = {statement.text for statement in old.statements()} if old else set()
    return {statement.line for statement in new.statements() if statement.text not in known}


def _by_line(old: Path, scope: Scope, path: str) -> Iterator[Need]:
    def need(side: Side, index: int) -> Need:
        if path.endswith(".py"):
            return Need(side, path, index + 1, (), UNPARSED)
        if scope.is_built:
            return Need(side, path, index + 1, (native_mark(path, index + 1),), NOT_COUNTED)
        return Need(side, path, index + 1, (), NOT_BUILT)

    if not path.endswith((".py", *NATIVE)):
        side: Side = "tree" if (scope.root / path).exists() else "base"
        yield Need(side, path, 1, (Mark(path, "file"),), "no run read this file")
        return
    before, after = (read_source(root / path).split("\n") for root in (old, scope.root))
    has_code = NATIVE_CODE.match if scope.is_built and not path.endswith(".py") else str.strip
    for tag, first, end, start, stop in SequenceMatcher(None, before, after).get_opcodes():
        if tag == "equal":
            continue
        added = [index for index in range(start, stop) if has_code(after[index])]
        yield from (need("tree", index) for index in added)
        if not added:
            yield from (need("base", index) for index in range(first, end) if has_code(before[index]))
