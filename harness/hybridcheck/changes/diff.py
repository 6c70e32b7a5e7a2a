"""Which statements of the new tree are changed, and which have only moved or been renamed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path

from hybridcheck.changes.renames import WORD, Modules, find_renames, respell
from hybridcheck.changes.stale import lost_members, stale_uses
from hybridcheck.changes.statements import Block, Module, Statement

NATIVE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx", ".rs")
Key = tuple[str, tuple[str, ...]]


@dataclass
class FileDiff:
    path: str
    old_text: str
    new_text: str
    module: Module | None = None  # none for native code, and for a syntax error
    changed: list[Statement] = field(default_factory=list)
    moved: list[Statement] = field(default_factory=list)

    def line(self, number: int) -> str:
        return self.new_text.split("\n")[number - 1]


def read_source(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace") if path.is_file() else ""


def parse_all(texts: Mapping[str, str]) -> dict[str, Module]:
    modules = {}
    for path, text in texts.items():
        with suppress(SyntaxError, ValueError):
            if text and path.endswith(".py"):
                modules[path] = Module(text)
    return modules


def diff_trees(
    old: Path, new: Path, paths: Sequence[str], unchanged: Sequence[str]
) -> tuple[list[FileDiff], dict[str, str]]:
    """Also returns the renames. `unchanged` are the other Python files, in which an old name may have been left."""
    sources = [path for path in paths if path.endswith((".py", *NATIVE))]
    files = {path: FileDiff(path, read_source(old / path), read_source(new / path)) for path in sources}
    before = parse_all({path: file.old_text for path, file in files.items()})
    after = parse_all({path: file.new_text for path, file in files.items()})
    renames = find_renames(before, after)
    earlier = _Earlier(before, after, renames)
    for path, file in files.items():
        file.module = after.get(path)
        if not file.module:
            file.changed = _by_line(file)
        for block in file.module.blocks if file.module else ():
            changed, moved = earlier.compare(path, block)
            file.changed += changed
            file.moved += moved
    lost = lost_members(before, after)
    modules = after | _mentioning(lost, new, unchanged)
    for path, stale in stale_uses(before, modules, lost, renames.keys()):
        text = read_source(new / path)
        file = files.setdefault(path, FileDiff(path, text, text, modules[path]))
        file.changed += [each for each in stale if each not in file.changed]
    return [*files.values()], renames


class _Earlier:
    """The old tree's blocks. Both sides are compared in the old spelling."""

    def __init__(self, before: Modules, after: Modules, renames: Mapping[str, str]) -> None:
        self._back = {now: was for was, now in renames.items()}
        self._arrived = [f"/{path}" for path in after.keys() - before.keys()]
        self._by_place: dict[tuple[str, str], list[Block]] = defaultdict(list)
        for path, block in _blocks(before):
            self._by_place[path, respell(block.name, self._back)].append(block)
        stayed = {(path, respell(block.name, self._back)) for path, block in _blocks(after)}
        self._left: dict[str, list[Block]] = defaultdict(list)  # by its own name, each that is not where it was
        for (path, name), blocks in self._by_place.items():
            if (path, name) not in stayed or not name:
                self._left[name.rpartition(".")[2]] += blocks

    def compare(self, path: str, block: Block) -> tuple[list[Statement], list[Statement]]:
        """Order counts in a function. At the top of a module or a class, it does not."""
        name, keys = respell(block.name, self._back), self._keys(block)
        here = self._by_place.get((path, name), [])
        others = here or self._left[name.rpartition(".")[2]]
        peers = others if name else self._left[""]  # a module's top may have come from any module's
        if block.is_function:
            indexes = _edited([*map(self._keys, peers)], keys)
        else:
            known = {key for other in peers for key in self._keys(other)}
            indexes = {index for index, key in enumerate(keys) if key not in known}
        sources = {each.source for other in peers for each in other.statements} | {""}
        elsewhere = (index for index, each in enumerate(block.statements) if each.source not in sources)
        indexes |= {index for index in elsewhere if not self._has_arrived(block.statements[index].source)}
        same = {statement.text for other in here for statement in other.statements}
        rest = (statement for index, statement in enumerate(block.statements) if index not in indexes)
        return [block.statements[index] for index in sorted(indexes)], [each for each in rest if each.text not in same]

    def _has_arrived(self, module: str) -> bool:
        place = module.strip(".").replace(".", "/")
        return any(path.endswith((f"/{place}.py", f"/{place}/__init__.py")) for path in self._arrived)

    def _keys(self, block: Block) -> list[Key]:
        return [(respell(statement.text, self._back), statement.nesting) for statement in block.statements]


def _edited(candidates: list[list[Key]], keys: list[Key]) -> set[int]:
    """Against the likest. A deletion is judged by a neighbour in its suite: the next, or at the end the last."""
    matchers = [(SequenceMatcher(None, old, keys, autojunk=False), old) for old in candidates or [[]]]
    best, old = max(matchers, key=lambda each: each[0].ratio())
    indexes = set[int]()
    for tag, first, _, start, stop in best.get_opcodes():
        if tag == "delete":
            is_last = start == len(keys) or keys[start][1] != old[first][1]
            indexes.add(max(0, start - is_last))
        elif tag != "equal":
            indexes.update(range(start, stop))
    return indexes


def _blocks(modules: Modules) -> Iterator[tuple[str, Block]]:
    return ((path, block) for path, module in modules.items() for block in module.blocks)


def _by_line(file: FileDiff) -> list[Statement]:
    """Nothing can show that these ran."""
    lines = [text.split("\n") for text in (file.old_text, file.new_text)]
    spans = ((start, stop) for tag, _, _, start, stop in SequenceMatcher(None, *lines).get_opcodes() if tag != "equal")  # type: ignore[call-overload]
    indexes = {min(index, len(lines[1]) - 1) for start, stop in spans for index in range(start, max(stop, start + 1))}
    texts = {index + 1: lines[1][index].strip() for index in sorted(indexes) if index >= 0}
    return [Statement(line, line, text, (), range(0)) for line, text in texts.items() if text]


def _mentioning(names: set[str], root: Path, paths: Sequence[str]) -> dict[str, Module]:
    texts = ((path, read_source(root / path)) for path in paths if names)
    return parse_all({path: text for path, text in texts if not names.isdisjoint(WORD.findall(text))})
