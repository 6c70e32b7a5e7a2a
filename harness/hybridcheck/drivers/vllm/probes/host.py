"""Tells whose each of the offloading worker's copies is, and what its stores leave on the host."""

import ctypes
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import OffloadingConnectorScheduler
from vllm.v1.kv_offload.cpu.gpu_worker import CPUOffloadingWorker

from hybridcheck.session import Probe, Wrapper, after, before, events, wrap
from hybridcheck.simulator import streams
from hybridcheck.simulator.transfers import Transfer

from ..layout import WORD_BYTES, Layer
from ..metadata import metadata_of
from ..node import Engine
from .hazards import Hazards
from .steps import Steps

REUSED = "stored-after-reuse"


class Source(NamedTuple):
    """A block that a job stores."""

    chunk: int
    entry: events.Entry
    layers: list[Layer]
    block: int


class Host(Probe[Engine]):
    needs = ("steps", "hazards")

    def applies(self) -> bool:
        return bool(self.config.host_pages and not self.config.connector)

    def attach(self) -> None:
        self._steps, self._hazards = self.node.needed(Steps), self.node.needed(Hazards)
        self._jobs: dict[int, Any] = {}
        self._sources: dict[int, list[Source]] = {}  # by job
        self._entries: dict[int, list[events.Entry]] = {}  # by chunk, as are the hazards
        self._chunk_hazards: dict[int, str] = {}
        self._job_id: int | None = None  # that is being submitted
        after(self._steps.scheduler, "schedule", self._on_scheduled)
        before(self.node.worker, "execute_model", self._on_step)
        after(self._steps.scheduler, "reset_connector_cache", self._on_reset)
        before(OffloadingConnectorScheduler, "request_finished", self._on_finished)
        wrap(CPUOffloadingWorker, "submit_store", self._submit_store)
        wrap(CPUOffloadingWorker, "submit_load", self._submit_load)

    def on_transfer(self, transfer: Transfer) -> bool:
        if (job_id := self._job_id) is None:
            return False
        job = self._jobs[job_id]
        transfer.kind = "to host" if job_id in self._sources else "to device"
        self.node.schedule(
            transfer, self._steps.of(job.req_id).request, None if job_id in self._sources else "prefetch"
        )
        if job_id not in self._sources and job.sync:  # vLLM ends if a load fails that its step is waiting for
            transfer.failure = None
        transfer.listeners.append(partial(self._on_ended, job_id, transfer))
        return True

    def audit(self, audit: events.Audit) -> None:
        if self.node.plan.with_entries:
            audit.entries.extend(entry for entries in self._entries.values() for entry in entries)

    def _on_scheduled(self) -> None:
        self._renewed = self._hazards.renewed

    def _on_finished(self, instance: Any) -> None:
        """If the host is full, a finished request's free blocks stay on offer until they are stored or reused."""
        self._steps.offered_blocks = lambda: {
            block
            for status in instance._req_status.values()
            for group in status.group_states
            for block in group.block_ids
        }

    def _on_reset(self, result: bool) -> None:
        if result:
            self._entries.clear()

    def _on_step(self, scheduler_output: Any) -> None:
        metadata, hazards = metadata_of(scheduler_output, 1 + (self.role != "main"))[-1], self._chunk_hazards
        self._jobs |= metadata.store_jobs | metadata.load_jobs
        for job_id, job in metadata.store_jobs.items():
            hazards |= dict.fromkeys(job.dst_spec.block_ids, self._hazards.of(job.src_spec.block_ids))
            self._sources[job_id] = sources = [*self._sources_of(job)] if self.node.plan.with_entries else []
            self._entries |= {source.chunk: [] for source in sources}  # vLLM evicts a chunk only to give it to a store
            for source in sources:
                self._entries[source.chunk].append(source.entry)
        # The runner zeroes and copies into its new blocks first, and only then waits for their stores.
        for job_id in self._sources.keys() & {*(metadata.jobs_to_flush or ())}:
            if not self._renewed.isdisjoint(self._jobs[job_id].src_spec.block_ids):
                hazards |= dict.fromkeys(self._jobs[job_id].dst_spec.block_ids, REUSED)
        for job in metadata.load_jobs.values():
            self._hazards.mark(job.dst_spec.block_ids, next(filter(None, map(hazards.get, job.src_spec.block_ids)), ""))

    def _submit(self, job_id: int) -> Wrapper:
        self._job_id = job_id
        try:
            return (yield)
        finally:
            self._job_id = None

    def _submit_store(self, job_id: int) -> Wrapper:
        """A store is planned before the forward pass that fills its blocks, and that pass may have marked one."""
        job, hazards = self._jobs[job_id], self._chunk_hazards
        for chunk in job.dst_spec.block_ids:
            hazards[chunk] = hazards[chunk] or self._hazards.of(job.src_spec.block_ids)
        return (yield from self._submit(job_id))

    def _submit_load(self, job_id: int) -> Wrapper:
        with streams.kernels_as_copies("to device"):
            return (yield from self._submit(job_id))

    def _on_ended(self, job_id: int, transfer: Transfer, is_ok: bool) -> None:
        link: events.Link = "offload" if job_id in self._sources else "load"
        self.emit(events.Moved(self.role, self._steps.of(self._jobs[job_id].req_id).name, link, is_ok, ordinal=job_id))
        for source in self._sources.get(job_id, ()):
            if not is_ok:
                self._entries.pop(source.chunk, None)
            elif self.node.plan.with_pages and (content := self._page(source, transfer)):  # of the first rank
                entry = source.entry
                self.emit(events.Stored(self.role, entry.request, "host", entry.end, content, entry.page_kind))

    def _sources_of(self, job: Any) -> Iterator[Source]:
        device, name, per_chunk = job.src_spec, self._steps.of(job.req_id).name, self.config.blocks_per_chunk
        blocks, first_chunk = iter(device.block_ids), 0
        for group, (count, first) in enumerate(zip(device.group_sizes, device.block_indices, strict=True)):
            layers = [each for each in self.node.layout.layers if self._steps.groups[each.name] == group]
            size, chunk = layers[0].block_tokens, -1
            for index, block in enumerate(islice(blocks, count), first):
                chunk = index // per_chunk - first // per_chunk
                entry = events.Entry("host", name, index * size, (index + 1) * size, True, layers[0].page_kind)
                yield Source(int(job.dst_spec.block_ids[first_chunk + chunk]), entry, layers, int(block))
            first_chunk += chunk + 1

    def _page(self, source: Source, transfer: Transfer) -> bytes:
        """With zeros for padding, which holds whatever the block's last owner left there."""
        views = [view for layer in source.layers for view in self.node.memory.written(layer, source.block)]
        addresses, page = np.concatenate([np.empty(0, np.int64), *map(_addresses, views)]), b""
        for target, first, size in transfer.pieces:
            if (is_inside := (first <= addresses) & (addresses < first + size // WORD_BYTES * WORD_BYTES)).any():
                words, places = (
                    np.frombuffer(ctypes.string_at(target, size), np.int32, size // WORD_BYTES),
                    addresses[is_inside],
                )
                kept = np.zeros_like(words)
                kept[(places - first) // WORD_BYTES] = words[(places - first) // WORD_BYTES]
                page += kept.tobytes()
        return page


def _addresses(view: Any) -> Any:
    rows, columns = (np.arange(count) * stride for count, stride in zip(view.shape, view.strides, strict=True))
    return (view.ctypes.data + rows[:, None] + columns).ravel()


PROBE = Host
