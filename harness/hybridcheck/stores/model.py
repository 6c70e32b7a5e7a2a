"""The dict that a store is held to: what each block may hold, and which invariant a wrong answer breaks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from hybridcheck.stores.invariants import Broken, Invariant
from hybridcheck.stores.pages import SENTINEL, Geometry
from hybridcheck_reference.store import Promises


@dataclass
class Block:
    """What one geometry has dumped under one name."""

    version: int = 0  # of the last dump
    allowed: set[int] = field(default_factory=set)  # the versions that a load may give
    shards_ever: set[int] = field(default_factory=set)  # it may be a hit once these are all
    shards_lately: set[int] = field(default_factory=set)  # since the last restart
    must_hit: bool = False  # whether it must be a hit
    error: str = ""  # the signature for whatever is wrong with it, if something was done to it
    variant: dict[str, Any] = field(default_factory=dict)  # the options that it was dumped with

    def expect(self, numbers: Iterable[int]) -> None:
        """These shards of its version are about to be dumped."""
        self.shards_ever.update(numbers)
        self.allowed.add(self.version)


class Model:
    geometry: Geometry  # of the instance that is running
    variant: dict[str, Any]

    def __init__(self, promises: Promises, checks: Counter[Invariant]) -> None:
        self.promises, self.checks = promises, checks
        self.blocks: dict[str, dict[Geometry, Block]] = {}

    def restart(self, geometry: Geometry, variant: dict[str, Any]) -> None:
        self.geometry, self.variant = geometry, variant
        for by_geometry in self.blocks.values():
            for block in by_geometry.values():
                block.shards_lately.clear()

    def damage(self, file: bytes, how: str) -> None:
        for name, by_geometry in self.blocks.items():
            for geometry, block in by_geometry.items():
                if self.is_in(file, name, geometry):
                    block.must_hit, block.error = False, f"damage.{'changed-byte' if how == 'flip' else how}"
        self.count("damage")

    def complete(self, name: str, was_hit: bool, is_whole: bool, disk: str) -> None:
        """All of the block's shards have been dumped with success."""
        block = self.block(name)
        block.shards_lately = set() if is_whole else block.shards_lately
        if self._others(name) or (was_hit and block.error):
            return  # a store may skip a key that it believes it has
        if not was_hit or self.promises.overwrite == "last":
            block.allowed = {block.version}
        elif self.promises.overwrite == "first" and len(block.allowed) > 1:
            block.allowed.discard(block.version)
            block.version = max(block.allowed)
        block.must_hit, block.variant = True, self.variant
        block.error = "visible.lost-write" if disk else ""
        self.count("visible")

    def judge_lookup(self, name: str, is_hit: bool) -> None:
        block, others = self.block(name), self._others(name)
        self.count("identity" if others else "honest-hit")
        if is_hit and len(block.shards_ever) < self.geometry.shards and not others:
            if block.shards_ever:
                count = f"{len(block.shards_ever)} of its {self.geometry.shards} shards"
                raise Broken("whole-block.early-hit", f"block {name} is a hit when only {count} have been dumped")
            raise Broken("honest-hit.never-dumped", f"block {name} is a hit, and was never dumped")
        if not is_hit and block.must_hit and not others:
            blamed = block.error or self._blame_variant(block) or "visible.miss"
            raise Broken(blamed, f"block {name} was dumped with success, and is a miss")

    def judge_failure(self, name: str, was_hit: bool, is_still_hit: bool, failure: str) -> None:
        if not was_hit:
            return
        if not self._damage(name):
            blamed = self._blame(name) or "honest-hit.load-fails"
            raise Broken(blamed, f"block {name} is a hit{self._history(name)}, and loading it fails: {failure}")
        if is_still_hit:
            message = f"block {name} failed to load and is still a hit, so no caller will ever dump it again"
            raise Broken("damage.lasting-hit", message)

    def judge_content(self, name: str, shards: list[list[bytes]], blamed: str = "") -> None:
        block, geometry = self.block(name), self.geometry
        versions = {version for other in self._alike(name) for version in other.allowed}
        right = [[geometry.content(name, v, n) == shard for n, shard in enumerate(shards)] for v in versions]
        self.count("round-trip")
        if self._blame_variant(block):
            self.count("options")
        if any(map(all, right)) or (
            self._damage(name) == "damage.changed-byte" and not self.promises.detects_corruption
        ):
            return
        if not versions and not self._others(name):
            raise Broken("honest-hit.never-dumped", f"block {name} loads, and was never dumped")
        number = max(right, key=sum).index(False) if right else 0
        expected = geometry.content(name, block.version, number)
        index = next((i for i, tensor in enumerate(shards[number]) if tensor != expected[i]), 0)
        tensor = shards[number][index]
        fillers = {SENTINEL: "was never filled", b"\0": "holds zeros"}
        problem = next((text for byte, text in fillers.items() if tensor == byte * len(tensor)), "")
        num_wrong = sum(a != b for a, b in zip(tensor, expected[index], strict=True))
        where = f"tensor {index} of shard {number}" if geometry.shards > 1 else f"tensor {index}"
        message = f"{where} {problem or f'is wrong in {num_wrong} of {len(tensor)} bytes'}"
        if problem == fillers[SENTINEL] and not self._changes(name):
            blamed = "round-trip.unfilled"
        elif any(map(any, right)) and not self._damage(name) and not self._changes(name):
            blamed = "whole-block.mixture"
        signature = blamed or self._blame(name) or "round-trip.wrong-bytes"
        raise Broken(signature, f"block {name} loads with success{self._history(name)}, but {message}")

    def _blame(self, name: str) -> str:
        """The signature of the likeliest cause, if the case has given one."""
        changes, block = self._changes(name), self.block(name)
        identity = f"identity.{next(iter(changes))}" if changes else ""
        return self._damage(name) or identity or block.error or self._blame_variant(block)

    def _alike(self, name: str) -> list[Block]:
        """A store may serve any of these under the name."""
        return [block for geometry, block in self.blocks[name].items() if geometry.meaning == self.geometry.meaning]

    def _damage(self, name: str) -> str:
        return next((block.error for block in self._alike(name) if block.error.startswith("damage")), "")

    def _blame_variant(self, block: Block) -> str:
        return "options.unreadable" if block.must_hit and block.variant != self.variant else ""

    def _history(self, name: str) -> str:
        changes = ", ".join(f"{key} {value}" for key, value in self._changes(name).items())
        return f" although it was dumped with {changes}" if changes else ""

    def _changes(self, name: str) -> dict[str, object]:
        """What was different when another kind of pool last dumped under the name. MLA's ranks are one kind."""
        own = asdict(self.geometry)
        for other in reversed(self._others(name)):
            changes = {key: value for key, value in asdict(other).items() if value != own[key]}
            if self.geometry.mla:
                changes.pop("tp_rank", None)
            if changes:
                return changes
        return {}

    def block(self, name: str) -> Block:
        return self.blocks.setdefault(name, {}).setdefault(self.geometry, Block())

    def _others(self, name: str) -> list[Geometry]:
        """The other geometries that have dumped under the name. A store may well let them replace each other."""
        return [other for other, block in self.blocks.get(name, {}).items() if other != self.geometry and block.allowed]

    def is_sound(self, name: str) -> bool:
        return self.block(name).must_hit and not self.block(name).error and not self._others(name)

    def is_steady(self, name: str) -> bool:
        return self.is_sound(name) or not (self.block(name).allowed or self._others(name))

    def is_in(self, content: bytes, name: str, geometry: Geometry) -> bool:
        versions = range(self.blocks.get(name, {}).get(geometry, Block()).version + 1)
        shards = (geometry.content(name, version, number) for version in versions for number in range(geometry.shards))
        return any(tensor[:16] in content for shard in shards for tensor in shard)

    def count(self, invariant: Invariant) -> None:
        self.checks[invariant] += 1
