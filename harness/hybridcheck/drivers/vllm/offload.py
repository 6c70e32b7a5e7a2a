"""In place of the offloading connector's CUDA copy engine. Both sides of the connector are vLLM's own."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from hybridcheck.core.errors import TargetFault
from hybridcheck.drivers.vllm.host import Piece
from hybridcheck.drivers.vllm.source import their
from hybridcheck_reference.config import UNWRITTEN
from hybridcheck_reference.events import Link

CPUOffloadingSpec: Any = their.CPUOffloadingSpec
OffloadingWorker: Any = their.OffloadingWorker


class Timing(Protocol):
    now: int

    def start_job(self, job_id: int, link: Link) -> tuple[int, bool]:
        """The step at which a copy ends, and whether it fails."""

    def end_job(self, job_id: int, link: Link, is_done: bool, stored: list[Piece]) -> None: ...


@dataclass
class Job:
    link: Link
    device: Any
    chunks: Any
    due_step: int
    fails: bool


class Copier(OffloadingWorker):
    """A job's bytes move when it ends. Stores end in order, and so do loads, since each kind has one stream."""

    timing: ClassVar[Timing | None] = None  # a server has none, and its copies end at once

    def __init__(self, blocks_per_chunk: int, num_chunks: int) -> None:
        self._blocks_per_chunk, self._num_chunks = blocks_per_chunk, num_chunks
        self._host: dict[tuple[int, int, int], bytes] = {}
        self._jobs: dict[int, Job] = {}
        self._results: list[Any] = []

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: Any) -> bool:
        return self._submit(job_id, "offload", device_ptrs, dst_spec)

    def submit_load(self, job_id: int, src_spec: Any, device_ptrs: Any, expedited: bool = False) -> bool:
        return self._submit(job_id, "load", device_ptrs, src_spec, may_fail=not expedited)

    def get_finished(self) -> list[Any]:
        stalled = set[Link]()
        for job_id, job in [*self._jobs.items()]:
            if job.link in stalled or (self.timing and job.due_step > self.timing.now):
                stalled.add(job.link)
            else:
                self._end(job_id)
        results, self._results = self._results, []
        return results

    def wait(self, job_ids: set[int]) -> None:
        while awaited := {self._jobs[each].link for each in job_ids & self._jobs.keys()}:
            self._end(next(job_id for job_id, job in self._jobs.items() if job.link in awaited))

    def _submit(self, job_id: int, link: Link, device: Any, host: Any, may_fail: bool = True) -> bool:
        due_step, fails = self.timing.start_job(job_id, link) if self.timing else (0, False)
        self._jobs[job_id] = Job(link, device, host.block_ids, due_step, fails and may_fail)
        return True

    def _end(self, job_id: int) -> None:
        job, stored = self._jobs.pop(job_id), list[Piece]()
        for place, pointer, size in self._pieces(job):
            rubbish = UNWRITTEN.to_bytes(4, "little") * (size // 4)
            if job.link == "offload":
                self._host[place] = rubbish if job.fails else ctypes.string_at(pointer, size)
                stored.append(Piece(place[:2], pointer, self._host[place]))
            else:
                ctypes.memmove(pointer, rubbish if job.fails else self._host.get(place, b"") + rubbish, size)
        self._results.append(their.TransferResult(job_id, not job.fails))
        if self.timing:
            self.timing.end_job(job_id, job.link, not job.fails, stored)

    def _pieces(self, job: Job) -> Iterator[tuple[tuple[int, int, int], int, int]]:
        """Each block's place on the host, its address and its size."""
        groups, first = [*their.iter_pointer_groups(job.device, self._blocks_per_chunk)], 0
        if sum(group.n_chunks for group in groups) != len(job.chunks) or max(job.chunks, default=0) >= self._num_chunks:
            raise TargetFault("host-copy", "a copy's host chunks are out of range, or do not match its blocks")
        for group in groups:
            for index in range(group.n_data_refs * group.group_size):
                tensor, block = divmod(index, group.group_size)
                chunk, part = divmod(block + group.skip, self._blocks_per_chunk)
                pointer, size = (
                    int(each[group.dev_ptr_offset + index]) for each in (job.device.ptrs, job.device.sizes)
                )
                yield (int(job.chunks[first + chunk]), part, tensor), pointer, size
            first += group.n_chunks


class HostSpec(CPUOffloadingSpec):
    BLOCK_SIZE_ALIGNMENT = 1  # the witness's pages are smaller than the system's

    def get_worker(self, kv_caches: Any) -> Copier:
        return Copier(self.blocks_per_chunk, self.num_chunks)
