"""The scheduler: continuous batching with chunked prefill, pause and resume, and abort at any stage."""

from collections.abc import Iterator

import numpy as np
import torch

from hybridcheck_engine import drafts
from hybridcheck_engine.coordinator import fits
from hybridcheck_engine.memory import snapshot
from hybridcheck_engine.models import Output
from hybridcheck_engine.ragged import Work
from hybridcheck_engine.sequence import Sequence, Stage
from hybridcheck_engine.stack import Options, build_stack
from hybridcheck_engine.tiers.base import Tiers
from hybridcheck_engine.tiers.cpu_cache import CpuCache
from hybridcheck_engine.tiers.hicache import HiCache
from hybridcheck_reference import events
from hybridcheck_reference.config import LightLLMConfig, SGLangConfig
from hybridcheck_reference.events import Chunk, Event, Hits, Request, Role, Tier

# One pause often frees enough for the others, so pausing everyone who does not fit would be wasteful.
MAX_PAUSES_PER_STEP = 2

Batch = dict[Sequence, int]  # the slots that each sequence's step takes


class Worker:
    role: Role = "main"

    def __init__(self, options: Options) -> None:
        self.config = config = options.config
        self.sequences: dict[str, Sequence] = {}  # in order of arrival
        self._events: list[Event] = []
        self._num_taken, self._num_audited = 0, -1  # counts of events
        self._with_contents = options.with_contents
        self.stack = build_stack(options, self.role)
        self.tiers: Tiers
        if isinstance(config, SGLangConfig):
            self.tiers = HiCache(config, self.stack, options, self._events.append)
        else:
            assert isinstance(config, LightLLMConfig)
            self.tiers = CpuCache(config, self.stack, options, self._events.append)
        self.cache = self.stack.cache

    def submit(self, request: Request) -> None:
        sequence = self.sequences[request.id] = Sequence(request, self.config, self.stack.identity)
        self.tiers.look_up(sequence)

    def abort(self, request_id: str) -> None:
        if sequence := self.sequences.get(request_id):
            sequence.reason = sequence.reason or "abort"

    def pause(self, request_id: str) -> None:
        """Pauses a running request as if memory had run out."""
        if (sequence := self.sequences.get(request_id)) and sequence.stage is Stage.RUNNING:
            sequence.stage = Stage.PAUSING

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
        prefill, decode = self._schedule()
        # The two never share a batch, because their kernels differ.
        if prefill:
            self._prefill(prefill)
        # An offload that the prefill started may have pinned pages that were counted as room.
        if decode and not (prefill and self._is_short_of_room(decode)):
            self._decode(decode)

    def is_idle(self) -> bool:
        return not self.sequences and not self.tiers.transfers.in_flight

    def audit(self) -> None:
        """Says nothing if there has been no event since the last one, as is usual for one end of a handoff."""
        if self._num_audited == self._num_taken + len(self._events) and not self._with_contents:
            return
        sequences = self.sequences.values()
        pools = [*self.cache.ledgers(sequences), *(pool.ledger() for pool in self.tiers.pools)]
        tallies = self.cache.tree.tallies([*(sequence.path for sequence in sequences), *self.tiers.held_paths])
        tallies += [tally for kind in self.cache.kinds for tally in kind.tallies()] + self.tiers.tallies()
        entries = self.cache.entries() + [entry for pool in self.tiers.pools for entry in pool.entries()]
        self._events.append(events.Audit(self.role, pools, tallies, entries))
        if self._with_contents:
            self._events += self._contents()
        self._num_audited = self._num_taken + len(self._events)

    def take_events(self) -> list[Event]:
        taken = self._events.copy()
        self._events.clear()
        self._num_taken += len(taken)
        return taken

    def _contents(self) -> Iterator[Event]:
        for kind in self.cache.kinds:
            for request, start, end, words in kind.contents(self.cache.tree.nodes.values()):
                yield events.Held(self.role, request, "device", kind.page_kind, start, end, snapshot(words))
        for page in (page for pool in self.tiers.pools for page in pool.pages.values() if page.ready):
            for kind, tensors in page.parts():
                yield events.Held(
                    self.role, page.origin, "host", kind.page_kind, page.start, page.end, snapshot(torch.cat(tensors))
                )
        for sequence in self._in_stage(Stage.RUNNING):
            yield events.Cells(self.role, sequence.id, "held", sequence.position, self.cache.cells(sequence, 0))

    def _release(self) -> None:
        """Memory goes only when no transfer names it, and a finished request's pages are offloaded first."""
        for sequence in list(self.sequences.values()):
            if sequence.reason and sequence.stage is not Stage.RETIRED and not sequence.num_in_flight:
                sequence.stage = Stage.RETIRED
                self._events.append(events.Retired(self.role, sequence.id))
                self.tiers.offload(sequence)
            if sequence.num_in_flight:
                continue
            if sequence.reason:
                self.tiers.forget(sequence)
                self.cache.release(sequence)
                del self.sequences[sequence.id]
                self._events.append(events.Finished(self.role, sequence.id, sequence.reason, sequence.hits))
            elif sequence.stage is Stage.PAUSING:
                self.cache.release(sequence)
                sequence.stage = Stage.PAUSED
                self._events.append(events.Paused(self.role, sequence.id))

    def _resume(self) -> None:
        for sequence in self._in_stage(Stage.PAUSED):
            # Without counting what the others still need, two requests could pause each other for ever.
            promised = sum(map(self.cache.peak_demand, self._in_stage(Stage.RUNNING)))
            if not fits(self.cache.peak_demand(sequence) + promised, self.cache.room()):
                return
            self._match(sequence)
            self._start(sequence)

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
        self.tiers.load(sequence)
        self._events.append(events.Loaded(self.role, sequence.id, sequence.position))
        self._start(sequence)

    def _match(self, sequence: Sequence) -> None:
        self.cache.match(sequence)
        self._events.append(events.Matched(self.role, sequence.id, sequence.position))

    def _start(self, sequence: Sequence) -> None:
        sequence.stage = Stage.RUNNING
        cells = self.cache.cells(sequence, 0)
        self._events.append(events.Cells(self.role, sequence.id, "resumed", sequence.position, cells))

    def _schedule(self) -> tuple[Batch, Batch]:
        prefill: Batch = {}
        decode: Batch = {}
        room, num_pauses = self.cache.room(), 0
        for sequence in self._in_stage(Stage.RUNNING):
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
            elif num_pauses < MAX_PAUSES_PER_STEP and not self.tiers.held_paths:  # a copy's end may make room
                sequence.stage = Stage.PAUSING
                num_pauses += 1
        return prefill, decode

    def _is_short_of_room(self, batch: Batch) -> bool:
        demands = [self.cache.demand(sequence, sequence.position + need) for sequence, need in batch.items()]
        return not fits(np.sum(demands, 0), self.cache.room())

    def _prefill(self, batch: Batch) -> None:
        starts = self._allocate(batch)
        sampled = self._forward({sequence: (starts[sequence] + need, []) for sequence, need in batch.items()}, False)
        chunks = [
            Chunk(sequence.id, starts[sequence], sequence.position, need, self.cache.after_prefill(sequence))
            for sequence, need in batch.items()
        ]
        self._events.append(events.Ran(self.role, "prefill", chunks))
        for sequence, tokens in sampled.items():
            self._deliver(sequence, tokens if sequence.position == sequence.num_tokens else [])

    def _decode(self, batch: Batch) -> None:
        starts = self._allocate(batch)
        parts = {
            sequence: (sequence.num_tokens, drafts.propose(sequence, need - 1)) for sequence, need in batch.items()
        }
        sampled = self._forward(parts, True)
        chunks = [Chunk(sequence.id, starts[sequence], sequence.position, need) for sequence, need in batch.items()]
        self._events.append(events.Ran(self.role, "decode", chunks))
        for sequence, tokens in sampled.items():
            self._deliver(sequence, tokens)
            self.cache.after_decode(sequence)

    def _allocate(self, batch: Batch) -> dict[Sequence, int]:
        for sequence, need in batch.items():
            self.cache.extend(sequence, need)
        return {sequence: sequence.position for sequence in batch}

    def _forward(self, parts: dict[Sequence, tuple[int, list[int]]], is_decode: bool) -> dict[Sequence, list[int]]:
        """Computes each one's known tokens up to an end, and the drafts after them. Returns the tokens that stand."""
        works = []
        for sequence, (end, proposed) in parts.items():
            if self._with_contents:
                self._events.append(
                    events.Cells(self.role, sequence.id, "held", sequence.position, self.cache.cells(sequence, 0))
                )
            tokens = np.concatenate([sequence.tokens[sequence.position : end], np.array(proposed, np.int64)])
            works.append(Work(sequence, tokens, 1 + len(proposed)))
        outputs = zip(parts, self.stack.forward(works, is_decode), strict=True)
        return {sequence: self._commit(sequence, output, *parts[sequence]) for sequence, output in outputs}

    def _commit(self, sequence: Sequence, output: Output, end: int, proposed: list[int]) -> list[int]:
        start = sequence.position
        accepted = drafts.verify(proposed, output.tokens)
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
