"""A cache adapter as a target: a plain scheduler and the witness around the user's cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from hybridcheck.adapter import Bytes, CacheAdapter
from hybridcheck.errors import TargetFault, UsageError, suggest
from hybridcheck.runner import Session
from hybridcheck.target import Capabilities, Target
from hybridcheck.targets.guest_witness import GuestWitness, Recurrent, cells
from hybridcheck.trace import Plan
from hybridcheck_reference import events
from hybridcheck_reference.config import FAMILIES
from hybridcheck_reference.events import Event, Hits, Reason, Request, Tier


class Adapted(Target):
    def __init__(self, cache: CacheAdapter, name: str) -> None:
        if cache.family not in FAMILIES:
            raise UsageError(f"{name} has the unknown family `{cache.family}`; {suggest(cache.family, FAMILIES)}")
        self.cache = cache
        self.capabilities = Capabilities(
            f"{name} under hybridcheck's scheduler, on CPU",
            (cache.family,),
            ("witness",),
            ("normal",),
            frozenset({"pause", "namespace"}),
            follows_policy=False,
        )

    @contextmanager
    def open(self, plan: Plan) -> Iterator[Session]:
        yield Scheduler(self.cache, plan)


@dataclass(eq=False)
class Job:
    request: Request
    tokens: list[int]
    position: int | None = None  # None while it holds nothing in the cache
    hit: int | None = None
    is_held_back: bool = False  # paused for lack of room, until another request leaves
    reason: Reason | None = None


class Scheduler:
    """Each step, every request runs one chunk, oldest first. When room runs out, the youngest is paused."""

    def __init__(self, cache: CacheAdapter, plan: Plan) -> None:
        self.cache, self.config = cache, plan.config
        self.witness = GuestWitness(plan.config)
        layout = self.witness.layout
        self._row_shape = (layout.kv_layers, layout.kv_words)
        self._window_words = layout.linear_layers * layout.conv_columns * layout.conv_words
        self._state_words = self._window_words + layout.linear_layers * layout.ssm_words
        self.jobs: dict[str, Job] = {}
        self._events: list[Event] = []
        # A cache of whole pages needs room for a request's last one, and may keep one for padding.
        capacity, page = self.config.device_tokens, self.config.page_tokens
        config = replace(self.config, device_tokens=capacity + -capacity % page + page)
        cache.reset(config, 4 * layout.kv_layers * layout.kv_words, 4 * self._state_words)

    def submit(self, request: Request) -> None:
        self.jobs[request.id] = Job(request, request.prompt.tolist())

    def abort(self, request_id: str) -> None:
        if job := self.jobs.get(request_id):
            job.reason = job.reason or "abort"

    def pause(self, request_id: str) -> None:
        if (job := self.jobs.get(request_id)) and job.position is not None and not job.reason:
            self._pause(job)

    def evict(self, tier: Tier) -> None:
        if tier == "device":
            self.cache.flush()
            self._events.append(events.Flushed("main", tier))

    def damage_storage(self, bit: int) -> None:
        """There is no storage tier."""

    def step(self) -> None:
        for job in [job for job in self.jobs.values() if job.reason]:
            self._finish(job)
        for job in list(self.jobs.values())[: self.config.running_max_req_size]:
            if job.position is None and not (job.is_held_back and self._running()):
                self._match(job)
        chunks = []
        for job in self._running():
            if job.position is not None and (end := self._make_room(job, job.position)):
                chunks.append(events.Chunk(job.request.id, job.position, end, end - job.position))
                self._forward(job, job.position, end)
        if chunks:
            self._events.append(events.Ran("main", "prefill", chunks))

    def is_idle(self) -> bool:
        return not self.jobs

    def audit(self) -> None:
        books = self.cache.audit()
        pools = [item for item in books if isinstance(item, events.Pool)]
        self._events.append(events.Audit("main", pools, [item for item in books if isinstance(item, events.Tally)], []))

    def take_events(self) -> list[Event]:
        taken, self._events = self._events, []
        return taken

    def _running(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.position is not None]

    def _match(self, job: Job) -> None:
        name = job.request.id
        position = int(self.cache.match(name, list(job.tokens), job.request.namespace))
        if not 0 <= position < len(job.tokens):
            message = f"request {name} matched {position} of {len(job.tokens)} tokens; the last must be computed"
            raise TargetFault("hit-out-of-range", message)
        job.position, job.is_held_back = position, False
        job.hit = position if job.hit is None else job.hit
        self._events.append(events.Matched("main", name, position))
        self._show(name, "resumed", 0, position)

    def _make_room(self, job: Job, start: int) -> int | None:
        """The end of the job's next chunk, or None if it was itself the one to be paused."""
        name, limit = job.request.id, min(len(job.tokens), start + self.config.chunked_prefill_size)
        if not start < (end := self.cache.cut(name, start, limit)) <= limit:
            raise TargetFault("cut-out-of-range", f"request {name}'s chunk [{start}, {limit}) was cut at {end}")
        while not self.cache.allocate(name, end):
            youngest = self._running()[-1]
            self._pause(youngest)
            youngest.is_held_back = True
            if youngest is job:
                return None
        return end

    def _forward(self, job: Job, start: int, end: int) -> None:
        name = job.request.id
        kv, recurrent = self._read(name, start)
        kv = torch.cat([kv, kv.new_empty(len(kv), end - start, kv.shape[2])], dim=1)
        token, logits = self.witness.forward(torch.tensor(job.tokens[start:end]), torch.arange(end), kv, recurrent)
        self.cache.write(name, start, _bytes(kv[:, start:].transpose(0, 1).flatten(1)))
        if recurrent:
            self.cache.write_state(name, _bytes(torch.cat([part.flatten() for part in recurrent])))
        self.cache.commit(name, job.tokens[:end])
        job.position = end
        self._show(name, "written", start, end, **logits)
        if end == len(job.tokens):
            job.tokens.append(token)
            self._events.append(events.Emitted("main", name, [token]))
            if len(job.tokens) == len(job.request.prompt) + job.request.max_new_tokens:
                job.reason = "length"

    def _read(self, name: str, end: int) -> tuple[Tensor, Recurrent]:
        layers, words = self._row_shape
        rows = _words(self.cache.read(name, end), end * layers * words, "read") if end else torch.empty(0).int()
        kv = rows.view(end, layers, words).transpose(0, 1)
        if not self._state_words:
            return kv, None
        layout = self.witness.layout
        window, ssm = _words(self.cache.read_state(name), self._state_words, "read_state").tensor_split(
            [self._window_words]
        )
        return kv, (window.view(layout.linear_layers, layout.conv_columns, -1), ssm.view(layout.linear_layers, -1))

    def _show(self, name: str, origin: Literal["resumed", "written"], start: int, end: int, **more: np.ndarray) -> None:
        components = cells(torch.arange(start, end), *self._read(name, end))
        self._events.append(events.Cells("main", name, origin, end, components | more))

    def _pause(self, job: Job) -> None:
        self.cache.release(job.request.id)
        job.position = None
        self._events.append(events.Paused("main", job.request.id))

    def _finish(self, job: Job) -> None:
        assert job.reason
        if job.position is not None:
            self.cache.release(job.request.id)
        del self.jobs[job.request.id]
        for other in self.jobs.values():
            other.is_held_back = False
        self._events.append(events.Finished("main", job.request.id, job.reason, Hits(job.hit or 0)))


def _bytes(words: Tensor) -> Bytes:
    return words.contiguous().numpy().view(np.uint8)


def _words(content: Bytes, num_words: int, method: str) -> Tensor:
    flat = np.array(content, order="C").reshape(-1)
    if flat.nbytes != 4 * num_words:
        raise TargetFault(
            f"{method}-size", f"the adapter's `{method}` gave {flat.nbytes} bytes, and {4 * num_words} are due"
        )
    return torch.from_numpy(flat.view(np.int32))
