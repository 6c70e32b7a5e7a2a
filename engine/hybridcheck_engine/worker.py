"""The scheduler: continuous batching with chunked prefill, overlap, pause and resume, and abort at any stage."""

from typing import Literal

import numpy as np

from hybridcheck_engine import drafts, inspection
from hybridcheck_engine.coordinator import Amounts, fits
from hybridcheck_engine.memory import snapshot
from hybridcheck_engine.models import Output
from hybridcheck_engine.ragged import Work
from hybridcheck_engine.sequence import Sequence, Stage
from hybridcheck_engine.sessions import Sessions
from hybridcheck_engine.stack import Options, build_stack
from hybridcheck_engine.tiers.base import Tiers
from hybridcheck_engine.tiers.cpu_cache import CpuCache
from hybridcheck_engine.tiers.hicache import HiCache
from hybridcheck_reference import events
from hybridcheck_reference.config import LightLLMConfig, SGLangConfig
from hybridcheck_reference.events import Chunk, Event, Hits, Request, Role, Tier

# One pause often frees enough for the others, so pausing everyone who does not fit would be wasteful.
MAX_PAUSES_PER_STEP = 2
PHASES: tuple[Literal["prefill", "decode"], ...] = ("prefill", "decode")
ROUTINE = frozenset({events.Planned, events.Ran, events.Cells, events.Emitted, events.Held})

Batch = dict[Sequence, int]  # the slots that each sequence's step takes


class Worker:
    role: Role = "main"

    def __init__(self, options: Options) -> None:
        self.config = config = options.config
        self.sequences: dict[str, Sequence] = {}  # by priority, and then in order of arrival
        self._events: list[Event] = []
        self._is_audit_due, self._num_audited_tokens, self._num_noted = True, 0, 0
        self._with_contents = options.with_contents
        self.stack = build_stack(options, self.role)
        self.tiers: Tiers
        if isinstance(config, SGLangConfig):
            self.tiers = HiCache(config, self.stack, options, self._events.append)
        else:
            assert isinstance(config, LightLLMConfig)
            self.tiers = CpuCache(config, self.stack, options, self._events.append)
        self.cache = self.stack.cache
        emit, role = self._events.append, self.role
        self.sessions = Sessions(self.cache, lambda name: emit(events.Closed(role, name)))
        self._in_flight: tuple[Batch, Batch] = ({}, {})  # the prefill and the decode that were planned last

    def submit(self, request: Request) -> None:
        sequence = self.sequences[request.id] = Sequence(request, self.config, self.stack.identity)
        self.sequences = dict(sorted(self.sequences.items(), key=lambda item: item[1].request.priority))
        self.tiers.look_up(sequence)

    def abort(self, request_id: str) -> None:
        if sequence := self.sequences.get(request_id):
            sequence.reason = sequence.reason or "abort"

    def pause(self, request_id: str) -> None:
        """Pauses a running request as if memory had run out."""
        if (sequence := self.sequences.get(request_id)) and sequence.stage is Stage.RUNNING:
            sequence.stage = Stage.PAUSING

    def rewind(self, request_id: str, num_tokens: int) -> None:
        if (sequence := self.sequences.get(request_id)) and sequence.stage is Stage.RUNNING:
            sequence.num_to_rewind += num_tokens

    def flush(self) -> None:
        """Empties the device although requests are running. Those that a transfer names leave when it has ended."""
        self._land()
        for sequence in self._in_stage(Stage.RUNNING):
            sequence.stage = Stage.PAUSING
        self._release()
        self.evict("device")

    def close_session(self, name: str) -> None:
        self.sessions.close(name)

    def evict(self, tier: Tier) -> None:
        if tier == "device":
            self.cache.flush()
        elif tier == "host":
            for pool in self.tiers.pools:
                pool.flush()
        elif self.tiers.storage:
            self.tiers.storage.clear()
        self._events.append(events.Flushed(self.role, tier))

    def restart_storage(self) -> None:
        if self.tiers.storage:
            self.tiers.storage.restart()

    def close(self) -> None:
        if self.tiers.storage:
            self.tiers.storage.close()

    def step(self) -> None:
        if self.is_idle():
            return
        self.tiers.transfers.step()
        self._release()
        self._resume()
        self._admit()
        stopped = self._land()
        self._rewind()
        prefill, decode = self._schedule(stopped)
        if self.config.overlap_schedule:
            self._launch(prefill, decode)
            return
        self.stack.begin_step(decode, prefill)
        # The two never share a batch, because their kernels differ.
        if prefill:
            self._prefill(self._allocate(prefill))
        # An offload that the prefill started may have pinned pages that were counted as room.
        if decode and not (prefill and self._is_short_of_room(decode)):
            self._decode(self._allocate(decode))

    def is_idle(self) -> bool:
        return not self.sequences and not self.tiers.transfers.in_flight

    def audit(self) -> None:
        """Says nothing if requests have only computed since the last one. What they damaged stays so until the next."""
        self._note_changes()
        num_cached = self.cache.tree.num_tokens
        if not (self._is_audit_due or self._with_contents or num_cached != self._num_audited_tokens):
            return
        self._events.append(inspection.audit(self.stack, self.tiers, self.sessions, self.sequences.values()))
        if self._with_contents:
            self.show_cache()
            for sequence in self._in_stage(Stage.RUNNING):
                self._show(sequence, "held")
        self._is_audit_due, self._num_audited_tokens, self._num_noted = False, num_cached, len(self._events)

    def show_cache(self) -> None:
        self._events += inspection.cached_pages(self.stack, self.tiers)

    def take_events(self) -> list[Event]:
        self._note_changes()
        taken, self._num_noted = self._events.copy(), 0
        self._events.clear()
        return taken

    def _note_changes(self) -> None:
        self._is_audit_due = self._is_audit_due or not ROUTINE.issuperset(map(type, self._events[self._num_noted :]))

    def _release(self) -> None:
        """Memory goes only when no transfer or step names it, and a finished request's pages are offloaded first."""
        for sequence in list(self.sequences.values()):
            if sequence.reason and sequence.stage is not Stage.RETIRED and not sequence.num_in_flight:
                sequence.stage = Stage.RETIRED
                self._events.append(events.Retired(self.role, sequence.id))
                self.tiers.offload(sequence)
            if sequence.num_in_flight:
                continue
            if sequence.reason:
                self.tiers.forget(sequence)
                position = sequence.position
                self.cache.release(sequence)
                self.sessions.keep(sequence, position)
                del self.sequences[sequence.id]
                self._events.append(events.Finished(self.role, sequence.id, sequence.reason, sequence.hits))
            elif sequence.stage is Stage.PAUSING:
                self.cache.release(sequence)
                sequence.stage, sequence.num_to_rewind = Stage.PAUSED, 0
                self._events.append(events.Paused(self.role, sequence.id))

    def _resume(self) -> None:
        for sequence in self._in_stage(Stage.PAUSED):
            # Without counting what the others still need, two requests could pause each other for ever.
            promised = sum(map(self._promised, self._in_stage(Stage.RUNNING)))
            if not fits(self.cache.peak_demand(sequence) + promised, self.cache.room()):
                self.sessions.give_way()
                return
            self._match(sequence)
            self._start(sequence)

    def _promised(self, sequence: Sequence) -> Amounts:
        if not self._is_decoding(sequence):
            return self.cache.peak_demand(sequence)
        step = self.cache.demand(sequence, sequence.num_tokens + drafts.num_drafts(sequence, self.config.mtp_step))
        return np.maximum(step, self.cache.peak_demand(sequence))

    def _admit(self) -> None:
        if not (waiting := self._in_stage(Stage.WAITING)):
            return
        num_admitted = sum(sequence.stage is not Stage.WAITING for sequence in self.sequences.values())
        ready = [sequence for sequence in waiting if not self.tiers.is_waiting(sequence)]
        for sequence in ready[: self.config.running_max_req_size - num_admitted]:
            self._admit_one(sequence)

    def _admit_one(self, sequence: Sequence) -> None:
        self._match(sequence)
        sequence.hits = Hits(device=sequence.position)
        ok = self.tiers.load(sequence)
        self._events.append(events.Loaded(self.role, sequence.id, sequence.position))
        if ok:
            self._start(sequence)
        else:
            self._recover(sequence)

    def _recover(self, sequence: Sequence) -> None:
        """From a failed load. Its window and its state have skipped ahead, so it must be matched afresh."""
        sequence.stage = Stage.PAUSING

    def _match(self, sequence: Sequence) -> None:
        self.cache.match(sequence)
        self._events.append(events.Matched(self.role, sequence.id, sequence.position))

    def _start(self, sequence: Sequence) -> None:
        sequence.stage = Stage.RUNNING
        self._show(sequence, "resumed")

    def _show(self, sequence: Sequence, origin: Literal["resumed", "held"]) -> None:
        cells = self.cache.cells(sequence, 0)
        self._events.append(events.Cells(self.role, sequence.id, origin, sequence.position, cells))

    def _rewind(self) -> None:
        for sequence in [each for each in self.sequences.values() if each.num_to_rewind]:
            position, sequence.num_to_rewind = max(0, sequence.position - sequence.num_to_rewind), 0
            if sequence.reason or sequence.stage is not Stage.RUNNING or position == sequence.position:
                continue
            if not sequence.num_in_flight and self.cache.rewind(sequence, position):
                self._events.append(events.Rewound(self.role, sequence.id, position))
                self._start(sequence)
            else:
                sequence.stage = Stage.PAUSING

    def _schedule(self, stopped: list[Sequence]) -> tuple[Batch, Batch]:
        """A real scheduler plans before it sees the last step's tokens, so those that have just `stopped` run again."""
        prefill: Batch = {}
        decode: Batch = {}
        room, num_pauses = self.cache.room(), 0
        running = self._in_stage(Stage.RUNNING)
        for sequence in (each for each in running + stopped if each.stage is Stage.RUNNING):
            if self._is_decoding(sequence):
                batch, need = decode, 1 + drafts.num_drafts(sequence, self.config.mtp_step)
            else:
                batch, need = prefill, self.cache.chunk_end(sequence) - sequence.position
                if sum(prefill.values()) + need > self.config.prefill_batch_tokens:
                    continue
            demand = self.cache.demand(sequence, sequence.position + need)
            if fits(demand, room):
                batch[sequence] = need
                room -= demand
            elif sequence.reason or self.tiers.held_paths or self.sessions.give_way():
                continue  # a copy's end, or the session's, may make room
            elif num_pauses < MAX_PAUSES_PER_STEP:
                self._victim(sequence, running).stage = Stage.PAUSING
                num_pauses += 1
        return prefill, decode

    def _victim(self, sequence: Sequence, running: list[Sequence]) -> Sequence:
        """The last that holds memory and is of a later priority, or else the one that does not fit."""
        later = (each for each in reversed(running) if each.request.priority > sequence.request.priority)
        return next((each for each in later if each.stage is Stage.RUNNING and len(each.slots)), sequence)

    def _launch(self, prefill: Batch, decode: Batch) -> None:
        self._in_flight = self._allocate(prefill), self._allocate(decode)
        for phase, batch in zip(PHASES, self._in_flight, strict=True):
            chunks = [Chunk(each.id, each.position, each.position + need, need) for each, need in batch.items()]
            if chunks:
                self._events.append(events.Planned(self.role, phase, chunks))
            for sequence in batch:
                sequence.num_in_flight += 1

    def _land(self) -> list[Sequence]:
        """Runs the step in flight. Returns those that it has stopped short of their length."""
        (prefill, decode), self._in_flight = self._in_flight, ({}, {})
        if not (prefill or decode):
            return []
        going = [sequence for sequence in prefill | decode if not sequence.reason]
        self.stack.begin_step(decode, prefill)
        if prefill:
            self._prefill(prefill)
        if decode:
            self._decode(decode)
        for sequence in prefill | decode:
            sequence.num_in_flight -= 1
        return [each for each in going if each.has_stopped and each.num_output_tokens < each.request.max_new_tokens]

    def _is_short_of_room(self, batch: Batch) -> bool:
        demands = [self.cache.demand(sequence, sequence.position + need) for sequence, need in batch.items()]
        return not fits(np.sum(demands, 0), self.cache.room())

    def _prefill(self, batch: Batch) -> None:
        starts = {sequence: sequence.position for sequence in batch}
        sampled = self._forward({sequence: (starts[sequence] + need, []) for sequence, need in batch.items()}, False)
        chunks = [
            Chunk(sequence.id, starts[sequence], sequence.position, need, self.cache.after_prefill(sequence))
            for sequence, need in batch.items()
        ]
        self._events.append(events.Ran(self.role, "prefill", chunks))
        for sequence, tokens in sampled.items():
            self._deliver(sequence, tokens if sequence.position == sequence.num_tokens else [])

    def _decode(self, batch: Batch) -> None:
        starts, parts = {sequence: sequence.position for sequence in batch}, {}
        for each, need in batch.items():
            proposed = drafts.propose(each.request, each.num_output_tokens, each.num_verify_steps, need - 1)
            parts[each], each.num_verify_steps = (each.num_tokens, proposed), each.num_verify_steps + 1
        sampled = self._forward(parts, True)
        chunks = [Chunk(sequence.id, starts[sequence], sequence.position, need) for sequence, need in batch.items()]
        self._events.append(events.Ran(self.role, "decode", chunks))
        for sequence, tokens in sampled.items():
            self._deliver(sequence, [] if sequence.has_stopped else tokens)
            self.cache.after_decode(sequence, starts[sequence])

    def _allocate(self, batch: Batch) -> Batch:
        for sequence, need in batch.items():
            self.cache.extend(sequence, need)
        return batch

    def _forward(self, parts: dict[Sequence, tuple[int, list[int]]], is_decode: bool) -> dict[Sequence, list[int]]:
        """Computes each one's known tokens up to an end, and the drafts after them. Returns the tokens that stand."""
        works = []
        for sequence, (end, proposed) in parts.items():
            if self._with_contents:
                self._show(sequence, "held")
            tokens = np.concatenate([sequence.inputs[sequence.position : end], np.array(proposed, np.int64)])
            works.append(Work(sequence, tokens, 1 + len(proposed)))
        outputs = zip(parts, self.stack.forward(works, is_decode), strict=True)
        return {sequence: self._commit(sequence, output, *parts[sequence]) for sequence, output in outputs}

    def _commit(self, sequence: Sequence, output: Output, end: int, proposed: list[int]) -> list[int]:
        start = sequence.position
        accepted = drafts.verify(proposed, output.tokens, sequence.request.stop_token)
        self.cache.advance(sequence, end + len(accepted) - 1, len(accepted))
        cells = self.cache.cells(sequence, start) | {"logits": snapshot(output.logits)[: len(accepted), None]}
        self._events.append(events.Cells(self.role, sequence.id, "written", sequence.position, cells))
        return accepted

    def _deliver(self, sequence: Sequence, tokens: list[int]) -> None:
        """Follows every forward pass; `tokens` is empty after all but the last chunk of a prefill."""
        if tokens:
            sequence.append(tokens)
            self._events.append(events.Emitted(self.role, sequence.id, tokens))

    def _is_decoding(self, sequence: Sequence) -> bool:
        """Where the end of a prefill inserts the prompt, its last token is a prefill even on its own."""
        is_prompt_end = isinstance(self.config, SGLangConfig) and not sequence.num_output_tokens
        return sequence.position + 1 == sequence.num_tokens and not is_prompt_end

    def _in_stage(self, stage: Stage) -> list[Sequence]:
        return [sequence for sequence in self.sequences.values() if sequence.stage is stage and not sequence.reason]
