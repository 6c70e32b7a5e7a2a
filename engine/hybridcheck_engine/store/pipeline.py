"""Runs dumps and loads. The dispatcher only hands work out, so a slow copy holds up one worker and nothing else."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import Any, Protocol

import xxhash

from hybridcheck_reference.store import Shard

Shards = dict[int, Sequence[Any]]  # some of one block's, by number: each a list of buffers or of device tensors


class Stage(Protocol):
    tensor_size_list: tuple[int, ...]
    num_shards: int
    has_slots: bool
    before_copy: Callable[[], None]  # called on the thread that is about to move bytes

    def has(self, block_id: bytes) -> bool: ...

    def write(self, block_id: bytes, shards: Shards) -> None: ...

    def read(self, block_id: bytes, shards: Shards) -> None: ...

    def close(self) -> None: ...


class Task:
    def __init__(self, jobs: Future[list[Future[None]]]) -> None:
        self._jobs = jobs

    def wait(self) -> None:
        """Raises the first failure, but only once nothing touches the task's tensors any more."""
        for job in wait(self._jobs.result()).done:
            job.result()


class Pipeline:
    def __init__(self, stage: Stage, identity: bytes, num_workers: int) -> None:
        self.stage, self._identity, self._num_workers = stage, identity, num_workers
        self.workers: Executor = ThreadPoolExecutor(num_workers, "store-worker")
        self._dispatcher = ThreadPoolExecutor(1, "store-dispatcher")

    def block_id(self, key: bytes) -> bytes:
        return xxhash.xxh3_128_digest(self._identity + key)

    def lookup(self, keys: Sequence[bytes]) -> list[bool]:
        return [self.stage.has(self.block_id(key)) for key in keys]

    def start_dump(self, shards: Sequence[Shard]) -> Task:
        """When the task has succeeded, each block whose shards have all come is in its file."""
        return Task(self._dispatcher.submit(self._dispatch, self.stage.write, shards))

    def dump(self, shards: Sequence[Shard]) -> None:
        self._run(self.stage.write, shards)

    def load(self, shards: Sequence[Shard]) -> None:
        self._run(self.stage.read, shards)

    def watch_copies(self, before_copy: Callable[[], None]) -> threading.Thread:
        """Returns the thread on which no copy may run."""
        self.stage.before_copy = before_copy
        return self._dispatcher.submit(threading.current_thread).result()

    def close(self) -> None:
        self._dispatcher.shutdown()
        self.workers.shutdown()
        self.stage.close()

    def _run(self, move: Callable[[bytes, Shards], None], shards: Sequence[Shard]) -> None:
        """A caller that would only wait for one shard's I/O may as well do it, unless the stage has slots to share."""
        if len(shards) == 1 and not self.stage.has_slots:
            move(*self._by_block(shards)[0])
        else:
            Task(self._dispatcher.submit(self._dispatch, move, shards)).wait()

    def _dispatch(self, move: Callable[[bytes, Shards], None], shards: Sequence[Shard]) -> list[Future[None]]:
        """Workers take the task's blocks from one queue, which costs less than a job for each block."""
        blocks = deque(self._by_block(shards))

        def work() -> None:
            while True:
                try:
                    block = blocks.popleft()
                except IndexError:
                    return
                move(*block)

        return [self.workers.submit(work) for _ in range(min(self._num_workers, len(blocks)))]

    def _by_block(self, shards: Sequence[Shard]) -> list[tuple[bytes, Shards]]:
        """A shard that is named twice starts a second entry, so that both of its destinations are filled."""
        entries: list[tuple[bytes, Shards]] = []
        latest: dict[bytes, Shards] = {}
        for key, number, tensors in shards:
            if not 0 <= number < self.stage.num_shards:
                raise ValueError(f"a block has {self.stage.num_shards} shards, so it has no shard {number}")
            if (sizes := tuple(tensor.nbytes for tensor in tensors)) != self.stage.tensor_size_list:
                raise ValueError(
                    f"the tensors have {sizes} bytes, and tensor_size_list is {self.stage.tensor_size_list}"
                )
            if key not in latest or number in latest[key]:
                latest[key] = {}
                entries.append((self.block_id(key), latest[key]))
            latest[key][number] = tensors
        return entries
