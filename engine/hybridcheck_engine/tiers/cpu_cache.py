"""LightLLM's policy: a request's big pages and its tail are offloaded when it ends, each with all kinds of state."""

from collections.abc import Callable, Iterable
from itertools import pairwise, takewhile

from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.stack import Options, Stack
from hybridcheck_engine.tiers.base import Tiers
from hybridcheck_engine.tiers.host_pool import HostPage
from hybridcheck_reference.config import LightLLMConfig
from hybridcheck_reference.events import Arrived, Event, Hits


class CpuCache(Tiers):
    def __init__(self, config: LightLLMConfig, stack: Stack, options: Options, emit: Callable[[Event], None]) -> None:
        super().__init__(stack, options, emit, [stack.cache.kinds])
        self.cache, self.config, self.pool = stack.cache, config, self.pools[0]

    def look_up(self, sequence: Sequence) -> None:
        """Pins the leading run of the prompt's pages, and starts fetching the run that follows it in storage."""
        spans, keys = self._spans(sequence), sequence.keys
        on_host = list(takewhile(lambda span: self.pool.is_ready(keys[span[1]]), spans))
        self._found[sequence] = self._pin(sequence, on_host)
        sequence.storage_start = on_host[-1][1] if on_host else 0
        self._emit(Arrived(self.role, sequence.id, sequence.storage_start))

        def finish(ok: bool) -> None:
            sequence.num_in_flight -= 1
            if ok:
                self._found[sequence] += pages
            else:
                self._unpin(pages)

        stored = takewhile(lambda span: self._is_stored(self.pool, keys[span[1]]), spans[len(on_host) :])
        if pages := self._pin(sequence, stored):
            sequence.num_in_flight += 1
            self._move(sequence.request, "prefetch", pages, self._read, finish)

    def load(self, sequence: Sequence) -> bool:
        """A short gain or a short prompt is not worth a copy."""
        position, ok = sequence.position, True
        pages = [page for page in self._found[sequence] if page.end > position]
        gain = pages[-1].end - position if pages else 0
        is_long = sequence.num_prompt_tokens >= self.config.cpu_cache_min_prompt_tokens
        if is_long and self.config.cpu_cache_min_load_tokens <= gain <= self.cache.num_available_tokens:
            self.cache.extend(sequence, gain)
            if ok := self._load_pages(sequence, pages):
                sequence.position += gain
                from_host = max(0, sequence.storage_start - position)
                sequence.hits = Hits(position, from_host, gain - from_host)
        self.forget(sequence)
        return ok

    def offload(self, sequence: Sequence) -> None:
        """Starts copying out the pages that the sequence has completed."""
        spans = [
            (start, end)
            for start, end in self._spans(sequence)
            if end <= sequence.position and all(kind.can_pack(sequence, end) for kind in self.cache.kinds)
        ]

        def write(page: HostPage) -> None:
            if not page.ready:
                for kind, tensors in page.parts():
                    kind.pack(sequence, page.start, page.end, *tensors)
                self._show(sequence.request, "host", page)

        def finish(ok: bool) -> None:
            sequence.num_in_flight -= 1
            if ok and spans[-1][1] >= self.config.disk_cache_prompt_limit_length:
                self._back_up(sequence.request, pages)  # it reads only host pages, so the request may leave
            else:
                self._unpin(pages)

        if pages := self._pin(sequence, spans):
            sequence.num_in_flight += 1
            self._move(sequence.request, "offload", pages, write, finish)

    def _pin(self, sequence: Sequence, spans: Iterable[tuple[int, int]]) -> list[HostPage]:
        """The pages of as many leading spans as fit."""
        pages = (self.pool.pin(sequence.keys[end], start, end, sequence.id) for start, end in spans)
        return list(filter(None, takewhile(bool, pages)))

    def _spans(self, sequence: Sequence) -> list[tuple[int, int]]:
        end = sequence.num_cacheable_tokens
        return list(pairwise([*range(0, end, self.config.big_page_tokens), end]))
