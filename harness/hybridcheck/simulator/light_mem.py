"""The disk cache of the `light_mem` package: any number of blocks of one page, in memory."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from importlib import import_module

import torch

from hybridcheck.core.errors import TargetFault
from hybridcheck.simulator.patching import do_nothing, patch
from hybridcheck.simulator.placeholders import any_class, install_placeholders
from hybridcheck.simulator.transfers import Transfer
from hybridcheck.simulator.world import world


class State(Enum):
    Finished = 1
    Aborted = 2


class Records(dict[int, bytes | None]):
    """By hash. None is one that has been damaged."""


@dataclass
class Read:
    """The `details` of a transfer from the disk."""

    pages: list[int]
    first: int  # of them that is read
    is_ready: Callable[[int], bool] = lambda page: False  # whether another read has filled a page meanwhile


@dataclass
class Task:
    page_already_list: list[int] = field(default_factory=list)
    outcome: State | None = None

    def ready(self) -> bool:
        return self.outcome is not None

    data_safe = ready

    def state(self) -> list[State | None]:
        return [self.outcome]


class Service:
    _n = 1  # pages in a block
    abort = do_nothing

    def __init__(self, kvcache_tensor: torch.Tensor, *arguments: object, **keywords: object) -> None:
        self._pages, self._process, self._records = kvcache_tensor.numpy(), world.process, world.shared(Records)

    def query(self, hashes: list[int], *arguments: object, **keywords: object) -> list[bool]:
        return [key in self._records for key in hashes]

    def active_threads(self, *arguments: object, **keywords: object) -> int:
        return 0

    def create(
        self, hash_128s: list[int], kv_page_indexer: torch.Tensor, mode: str, start_pos: int = 0, **keywords: object
    ) -> Task:
        pages: list[int] = kv_page_indexer.tolist()
        if len(pages) != len(hash_128s) or not all(page in range(len(self._pages)) for page in pages):
            raise TargetFault("disk", f"the disk is given the pages {pages} for {len(hash_128s)} hashes")
        places = [*zip(hash_128s, pages, strict=True)][start_pos:]
        return self._write(places) if mode == "w" else self._read(places, Read(pages, start_pos))

    def _write(self, places: list[tuple[int, int]]) -> Task:
        (transfer := Transfer("to disk")).announce()
        world.sleep_for_steps(1 + transfer.num_steps)
        known = [page for key, page in places if key in self._records]
        if not transfer.failure:
            for key, page in places:
                self._records.setdefault(key, self._pages[page].tobytes())
        transfer.end(not transfer.failure)
        return Task(known, State.Aborted if transfer.failure else State.Finished)

    def _read(self, places: list[tuple[int, int]], read: Read) -> Task:
        task, transfer = Task(), Transfer("from disk", details=read)

        def copy(key: int, page: int) -> bool:
            if content := self._records.get(key):
                self._pages[page].data[:] = content
            elif not read.is_ready(page):
                self._records.pop(key, None)
                return False
            return True

        def land() -> None:
            is_ok = not transfer.failure and all(copy(*place) for place in places)
            task.outcome = State.Finished if is_ok else State.Aborted
            transfer.end(is_ok)
            self._process.wake_pollers()

        transfer.announce()
        world.later(transfer.num_steps, land)
        return task


def install() -> None:
    install_placeholders("light_mem", make=any_class)
    patch(import_module("light_mem"), PyLocalCacheService=Service, PyState=State)
