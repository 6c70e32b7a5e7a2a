"""Plays a case against a store, with guarded memory, and puts each answer to the model."""

import os
import resource
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybridcheck.core.errors import UsageError
from hybridcheck.core.watchdog import wait_for
from hybridcheck.stores.invariants import FAILURES, WATCHDOG_SECONDS, Broken, Outcome, Refused
from hybridcheck.stores.model import Model
from hybridcheck.stores.pages import DESTINATION_GUARD, SOURCE_GUARD, Arena, Geometry, key_of
from hybridcheck_reference.store import Promises, Shard, Store, StoreSpec


def open_store(factory: Callable[[StoreSpec], Store], spec: StoreSpec) -> Store:
    try:
        store = factory(spec)
    except (ValueError, *FAILURES) as error:
        raise Refused(str(error)) from None
    if missing := [name for name in ("lookup", "dump", "load", "close") if not hasattr(store, name)]:
        raise UsageError(f"{type(store).__name__} has no method `{missing[0]}`; add the four in docs/stores.md")
    return store


def await_hit(store: Store, key: bytes) -> None:
    """For a store whose dumps land only some time after they have returned. A cache may answer for one before that."""
    is_written = getattr(store, "is_written", lambda key: any(store.lookup([key])))
    _await(lambda: is_written(key), os.getpid())


def _await(has_happened: Callable[[], object], pid: int) -> bool:
    """False if the watchdog's time ran out first."""

    def poll(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not has_happened():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True

    try:
        wait_for(poll, pid, WATCHDOG_SECONDS)
    except TimeoutError:
        return False
    return True


class Player:
    def __init__(
        self, factory: Callable[[StoreSpec], Store], promises: Promises, options: dict[str, Any], folder: Path
    ) -> None:
        self.factory, self.promises, self.options, self.folder = factory, promises, options, folder
        self.outcome = Outcome()
        self.model = Model(promises, self.outcome.checks)
        self._store: Store | None = None
        self._accepted: list[StoreSpec] = []
        self._returned: list[tuple[Arena, bytes]] = []  # memory that is ours again, as we left it

    @property
    def store(self) -> Store:
        assert self._store
        return self._store

    def start(self, geometry: Geometry, variant: dict[str, Any]) -> None:
        self.close()
        if geometry.shards > 1 and not self.promises.has_shards:
            raise Refused("its blocks have one shard")
        misalign = geometry.misalign - geometry.misalign % self.promises.alignment_bytes
        self.geometry = replace(geometry, misalign=misalign)
        self.model.restart(self.geometry, variant)
        self.folder.mkdir(exist_ok=True)
        spec = self.geometry.spec(str(self.folder), variant | self.options)
        try:
            self._store = open_store(self.factory, spec)
        except Refused as refusal:
            if spec in self._accepted:
                raise Broken("tasks.restart", f"the store started once, and does not start again: {refusal}") from None
            raise
        self._accepted.append(spec)

    def close(self) -> None:
        store, self._store = self._store, None
        if store:
            store.close()

    def finish(self) -> None:
        """A new instance must give every block that must be a hit, and nothing may have been written late."""
        self.restart()
        for name in list(self.model.blocks):
            self.load([name])
        self.close()
        self.model.count("tasks")
        if any(arena.snapshot() != content for arena, content in self._returned):
            raise Broken("tasks.late-write", "memory changed after the call that was given it had returned")

    # Steps

    def restart(self, variant: dict[str, Any] | None = None, **changes: Any) -> None:
        self.start(replace(self.geometry, **changes), self.model.variant if variant is None else variant)

    def dump(self, blocks: Sequence[str], shards: Sequence[int] = (), rewrite: bool = False, disk: str = "") -> None:
        numbers = list(dict.fromkeys(shards or range(self.geometry.shards)))
        is_whole = len(numbers) == self.geometry.shards
        was_hit = dict(zip(blocks, self.lookup(blocks), strict=True))
        for name in blocks:
            block = self.model.block(name)
            # Shards of two versions in one unfinished block would be the caller's mistake.
            if rewrite and is_whole and block.must_hit and not block.shards_lately and not block.error:
                block.version += 1
            block.shards_lately.update(numbers)
            block.expect(numbers)
        with self._disk(disk):
            failure = self._kill_writer(blocks, numbers) if disk == "kills" else self.write(blocks, numbers)
        self.model.count("options")
        if failure and not disk:
            raise Broken("options.dump-fails", f"the store started, and then a dump failed for no cause: {failure}")
        for name in blocks:
            block = self.model.block(name)
            if failure:
                block.error = block.error or ("whole-block.killed" if disk == "kills" else "honest-hit.failed-dump")
                self.model.count("whole-block" if disk == "kills" else "honest-hit")
            elif len(block.shards_lately) == self.geometry.shards:
                self.model.complete(name, was_hit[name], is_whole, disk)
                if not (disk or self.promises.is_visible_at_once):
                    await_hit(self.store, key_of(name))
            else:
                self.model.count("whole-block")
        if disk:
            self.restart()
        self.lookup(blocks)

    def load(self, blocks: Sequence[str]) -> None:
        hits = dict(zip(blocks, self.lookup(blocks), strict=True))
        content = self.read(blocks)
        if isinstance(content, str) and len(hits) > 1:  # one verdict covers the batch
            are_sound = all(hit and self.model.is_sound(name) for name, hit in hits.items())
            for name in hits:
                self.load([name])
            if are_sound:
                raise Broken("options.batch", f"blocks that load one by one fail as a batch: {content}")
        elif isinstance(content, str):
            self.model.judge_failure(blocks[0], hits[blocks[0]], self.lookup(blocks)[0], content)
        else:
            for name, shards in zip(blocks, content, strict=True):
                self.model.judge_content(name, shards)

    def lookup(self, blocks: Sequence[str]) -> list[bool]:
        keys, is_settled = [key_of(name) for name in blocks], self.promises.is_visible_at_once
        answers: dict[str, object] = {"lookup": self._hits(keys)}
        each = [self._hits([key])[0] for key in keys]
        expected = {
            "lookup": each,
            "count_leading": [*each, False].index(False),
            "find_last": max((index for index, hit in enumerate(each) if hit), default=-1),
        }
        for name in ("count_leading", "find_last"):
            if hasattr(self.store, name):
                answers[name] = getattr(self.store, name)(keys)
        self.model.count("lookup")
        for name, answer in answers.items():
            if answer != expected[name] and (is_settled or all(self.model.is_steady(block) for block in blocks)):
                raise Broken(f"lookup.{name}", f"{name} gives {answer} where single lookups give {each}")
        for name, hit in zip(blocks, each, strict=True):
            self.model.judge_lookup(name, hit)
        return each

    def damage(self, block: str, how: str, at: int) -> None:
        paths = self.files_of(block)
        if not paths and self.model.is_sound(block):
            self.outcome.not_promised.add("damage")
        for path in paths:
            content = bytearray(path.read_bytes())
            self.model.damage(bytes(content), how)
            if how == "delete":
                path.unlink()
            elif how == "truncate":
                os.truncate(path, at % len(content))
            else:
                content[at % len(content)] ^= 0xFF
                path.write_bytes(content)

    def race(self, block: str) -> None:
        """Two loads beside a dump of new bytes, or beside nothing if the block is damaged or absent."""
        state, is_sound = self.model.block(block), self.lookup([block])[0] and self.model.is_sound(block)
        if is_rewritten := is_sound and not state.shards_lately:
            state.version += 1
            state.expect(())
        with ThreadPoolExecutor(2) as threads:
            loads = [threads.submit(self.read, [block]) for _ in range(2)]
            failure = self.write([block], range(self.geometry.shards)) if is_rewritten else None
        self.model.count("whole-block" if is_rewritten else "tasks")
        for result in (failure, *(load.result() for load in loads)):
            if isinstance(result, list):
                self.model.judge_content(block, result[0], "whole-block.race" if is_rewritten else "")
            elif result and is_sound:
                raise Broken("tasks.race", f"a call failed only because others ran beside it: {result}")

    def hybrid(self, pages: int, pools: Sequence[dict[str, Any]]) -> None:
        """Each auxiliary pool needs its last `trailing` pages, or all of them if that is 0."""
        if not (hybrid_hit := getattr(self.store, "hybrid_hit", None)):
            return
        names = [f"step {self.outcome.step}, page {page}" for page in range(pages + 1)]
        self.dump(names[:pages])
        keys = [key_of(name) for name in names]
        answer = hybrid_hit(keys, [(pool["trailing"], [keys[page] for page in pool["has"]]) for pool in pools])

        def is_restorable(end: int) -> bool:
            return all(set(range(end)[-pool["trailing"] :]) <= set(pool["has"]) for pool in pools)

        self.model.count("hybrid")
        if answer != (expected := max(filter(is_restorable, range(pages + 1)))):
            raise Broken(
                f"hybrid.{'too-long' if answer > expected else 'too-short'}",
                f"the hit is {answer} pages, and {expected} can be restored",
            )

    def refuse(self, options: dict[str, Any]) -> None:
        self.close()
        self.model.count("options")
        with suppress(Refused):
            open_store(self.factory, self.geometry.spec(str(self.folder), self.options | options)).close()
            raise Broken("options.accepted", f"the store starts with {options}, which it must refuse")
        self.restart()

    # Calls to the store

    def write(self, blocks: Sequence[str], numbers: Sequence[int]) -> str | None:
        """Returns the failure, if any."""
        places = [(name, number) for name in blocks for number in numbers]
        arena = Arena(self.geometry, len(places), SOURCE_GUARD)
        for (name, number), row in zip(places, arena.rows, strict=True):
            for tensor, content in zip(
                row, self.geometry.content(name, self.model.block(name).version, number), strict=True
            ):
                tensor[:] = content
        before, failure = arena.snapshot(), self._call(self.store.dump, places, arena)
        if arena.snapshot() != before:
            raise Broken("bounds.source", "a dump changed the memory that it was given")
        self._take_back(arena)
        return failure

    def read(self, blocks: Sequence[str]) -> list[list[list[bytes]]] | str:
        """[block][shard][tensor], or the failure."""
        count = self.geometry.shards
        places = [(name, number) for name in blocks for number in range(count)]
        arena = Arena(self.geometry, len(places), DESTINATION_GUARD)
        before, failure = arena.snapshot(), self._call(self.store.load, places, arena)
        rows = [[tensor.tobytes() for tensor in row] for row in arena.rows]
        if (after := self._take_back(arena)) != before:
            num_stray = sum(a != b for a, b in zip(before, after, strict=True))
            self.outcome.violations["bounds.guard"] = f"a load changed {num_stray} bytes outside its tensors"
        return failure or [rows[start : start + count] for start in range(0, len(rows), count)]

    def files_of(self, name: str) -> list[Path]:
        """Found by their content, so that nothing need be known of the store's names."""
        files = (path for path in sorted(self.folder.rglob("*")) if path.is_file() and not path.is_symlink())
        found = []
        for path in files:
            with suppress(FileNotFoundError):  # a temporary file of the store's
                if self.model.is_in(path.read_bytes(), name, self.geometry):
                    found.append(path)
        return found

    def _hits(self, keys: Sequence[bytes]) -> list[bool]:
        hits = [bool(hit) for hit in self.store.lookup(keys)]
        if len(hits) != len(keys):
            raise Broken("lookup.length", f"a lookup of {len(keys)} keys gives {len(hits)} answers")
        return hits

    def _call(
        self, method: Callable[[Sequence[Shard]], None], places: list[tuple[str, int]], arena: Arena
    ) -> str | None:
        self.model.count("bounds")
        try:
            method([Shard(key_of(name), number, row) for (name, number), row in zip(places, arena.rows, strict=True)])
        except FAILURES as error:
            return f"{type(error).__name__}: {error}"
        return None

    def _take_back(self, arena: Arena) -> bytes:
        """Reuses the memory at once, as a server would."""
        arena.blank()
        self._returned.append((arena, arena.snapshot()))
        return self._returned[-1][1]

    @contextmanager
    def _disk(self, trouble: str) -> Iterator[None]:
        """A full disk takes half of a shard. One that kills does so too, and then the kernel ends the writer."""
        limits, aside = resource.getrlimit(resource.RLIMIT_FSIZE), self.folder.with_suffix(".aside")
        if trouble == "kills":
            self.close()
        elif trouble == "is full":
            self._fill_disk()
        elif trouble == "is gone":
            self.folder.rename(aside)
            self.folder.touch()  # a file, so that the store cannot make the folder anew
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            if trouble == "is gone":
                self.folder.unlink()
                shutil.move(aside, self.folder)

    def _fill_disk(self) -> None:
        hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        resource.setrlimit(resource.RLIMIT_FSIZE, (sum(self.geometry.tensor_sizes) // 2, hard_limit))

    def _kill_writer(self, blocks: Sequence[str], numbers: Sequence[int]) -> str:
        if not (pid := os.fork()):
            try:
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                self.restart()
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                self._fill_disk()
                self.write(blocks, numbers)
            finally:
                os._exit(0)
        if not _await(lambda: os.waitpid(pid, os.WNOHANG)[0], pid):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        return "the writer was killed"
