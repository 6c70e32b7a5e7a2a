"""Stands in for LightMem, below LightLLM's disk worker: any number of blocks of one page, in memory."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol

import torch

from hybridcheck.core.errors import TargetFault
from hybridcheck.simulator.threads import world


class State(Enum):
    Finished = 1
    Aborted = 2


class Disk(Protocol):
    """Who decides when a read or a write ends, and whether it may succeed."""

    records: dict[int, bytes | None]  # by hash. None is one that has been damaged

    def start_read(self, pages: list[int], first: int, read: Callable[[bool], bool]) -> None: ...

    def await_write(self) -> bool: ...

    def is_ready(self, page: int) -> bool: ...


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

    def __init__(self, kvcache_tensor: torch.Tensor, *arguments: object, **keywords: object) -> None:
        self._pages, self._process = kvcache_tensor.numpy(), world.task.process
        self._disk: Disk = self._process.callbacks["disk"]

    def query(self, hashes: list[int], *arguments: object, **keywords: object) -> list[bool]:
        return [key in self._disk.records for key in hashes]

    def active_threads(self, *arguments: object, **keywords: object) -> int:
        return 0

    def abort(self, *arguments: object, **keywords: object) -> None:
        pass

    def create(
        self, hash_128s: list[int], kv_page_indexer: torch.Tensor, mode: str, start_pos: int = 0, **keywords: object
    ) -> Task:
        pages: list[int] = kv_page_indexer.tolist()
        if len(pages) != len(hash_128s) or not all(page in range(len(self._pages)) for page in pages):
            raise TargetFault("disk", f"the disk is given the pages {pages} for {len(hash_128s)} hashes")
        places = [*zip(hash_128s, pages, strict=True)][start_pos:]
        return self._write(places) if mode == "w" else self._read(places, pages, start_pos)

    def _write(self, places: list[tuple[int, int]]) -> Task:
        ok, records = self._disk.await_write(), self._disk.records
        task = Task([page for key, page in places if key in records], State.Finished if ok else State.Aborted)
        for key, page in places if ok else ():
            records.setdefault(key, self._pages[page].tobytes())
        return task

    def _read(self, places: list[tuple[int, int]], pages: list[int], first: int) -> Task:
        task, records = Task(), self._disk.records

        def copy(key: int, page: int) -> bool:
            if content := records.get(key):
                self._pages[page].data[:] = content
            elif not self._disk.is_ready(page):
                records.pop(key, None)
                return False
            return True

        def read(ok: bool) -> bool:
            ok = ok and all(copy(*place) for place in places)
            task.outcome = State.Finished if ok else State.Aborted
            self._process.stir()
            return ok

        self._disk.start_read(pages, first, read)
        return task
