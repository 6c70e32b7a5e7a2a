"""Moving pages between the device, the host and storage."""

from collections.abc import Callable
from itertools import chain, pairwise, takewhile

from torch import Tensor

from hybridcheck_engine.host_pool import HostPage, HostPool
from hybridcheck_engine.kinds.base import StateKind
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.stack import Options, Stack
from hybridcheck_engine.store import FileStore, Store
from hybridcheck_engine.transfers import Transfers
from hybridcheck_reference.events import Arrived, Event, Hits, Link, Moved, Role, Stored, Tally, Tier


class Tiers:
    """A host record is each kind's page in turn, padded to 16 bytes. Storage keeps the same bytes and key."""

    def __init__(self, stack: Stack, options: Options, role: Role, emit: Callable[[Event], None]) -> None:
        self.cache, self.config, self.role, self._emit = stack.cache, options.config, role, emit
        self.store: Store | None = FileStore(options.storage_folder) if options.storage_folder else None
        self._with_pages = options.with_pages
        self._part_words = [kind.page_words(self.config.big_page_tokens) for kind in self.cache.kinds]
        self._part_words.append(-sum(self._part_words) % 4)
        self.pool = HostPool(stack.hardware.host_words(self.config.host_pages, sum(self._part_words)))
        self.transfers = Transfers()
        self._found: dict[Sequence, list[HostPage]] = {}  # pinned from arrival to admission
        self._fetched: dict[Sequence, list[HostPage]] = {}  # likewise, and following those
        self._moving: dict[tuple[Sequence, Link], list[HostPage]] = {}

    def look_up(self, sequence: Sequence) -> None:
        """Pins the leading run of the prompt's pages, and starts fetching the run that follows it in storage."""
        spans = self._spans(sequence)
        on_host = list(takewhile(lambda span: self.pool.is_ready(sequence.keys[span[1]]), spans))
        self._found[sequence] = self.pool.pin(sequence, on_host)
        self._emit(Arrived(self.role, sequence.id, on_host[-1][1] if on_host else 0))
        if store := self.store:
            stored = takewhile(lambda span: store.lookup(sequence.keys[span[1]]), spans[len(on_host) :])
            self._prefetch(sequence, store, self.pool.pin(sequence, stored))

    def load(self, sequence: Sequence) -> None:
        """Continues the device hit with the pages found on arrival, if that is worth a copy and there is room."""
        found, position = self._found[sequence], sequence.position
        pages = [page for page in found + self._fetched.get(sequence, []) if page.end > position]
        gain = pages[-1].end - position if pages else 0
        is_long = sequence.num_prompt_tokens >= self.config.cpu_cache_min_prompt_tokens
        if is_long and self.config.cpu_cache_min_load_tokens <= gain <= self.cache.num_available_tokens:
            self.cache.extend(sequence, gain)
            for page in pages:
                for kind, part in self._parts(page):
                    kind.unpack(sequence, page.start, page.end, part)
            sequence.position += gain
            from_host = max(0, found[-1].end - position) if found else 0
            sequence.hits = Hits(position, from_host, gain - from_host)
        self.forget(sequence)

    def forget(self, sequence: Sequence) -> None:
        self.pool.unpin(self._found.pop(sequence, []) + self._fetched.pop(sequence, []))

    def offload(self, sequence: Sequence) -> None:
        """Starts copying out the pages that the sequence has completed."""
        spans = [
            (start, end)
            for start, end in self._spans(sequence)
            if end <= sequence.position and all(kind.can_pack(sequence, end) for kind in self.cache.kinds)
        ]

        def write(page: HostPage) -> None:
            if not page.ready:
                for kind, part in self._parts(page):
                    kind.pack(sequence, page.start, page.end, part)
                self._show(sequence, "host", page)

        def finish(ok: bool) -> None:
            if ok and self.store and spans[-1][1] >= self.config.disk_cache_prompt_limit_length:
                self._back_up(sequence, self.store, pages)
            else:
                self.pool.unpin(pages)

        pages = self.pool.pin(sequence, spans)
        self._move(sequence, "offload", pages, write, finish)

    def tallies(self) -> list[Tally]:
        return self.pool.tallies(chain(*self._found.values(), *self._fetched.values(), *self._moving.values()))

    def _back_up(self, sequence: Sequence, store: Store, pages: list[HostPage]) -> None:
        def write(page: HostPage) -> None:
            if not store.lookup(page.key):
                store.dump(page.key, self._bytes(page))
                self._show(sequence, "storage", page)

        self._move(sequence, "backup", pages, write, lambda ok: self.pool.unpin(pages))

    def _prefetch(self, sequence: Sequence, store: Store, pages: list[HostPage]) -> None:
        def read(page: HostPage) -> None:
            if not page.ready:
                store.load(page.key, self._bytes(page))

        def finish(ok: bool) -> None:
            if ok:
                self._fetched[sequence] = pages
            else:
                self.pool.unpin(pages)

        self._move(sequence, "prefetch", pages, read, finish)

    def _move(
        self,
        sequence: Sequence,
        link: Link,
        pages: list[HostPage],
        copy: Callable[[HostPage], None],
        finish: Callable[[bool], None],
    ) -> None:
        """One transfer of pinned pages. They become ready together or not at all, and `finish` inherits the pins."""
        if not pages:
            return
        waits = link != "backup"  # a backup reads only host pages, so its request may leave
        sequence.num_in_flight += waits
        self._moving[sequence, link] = pages

        def end(ok: bool) -> None:
            try:
                for page in pages if ok else ():
                    copy(page)
            except OSError:
                ok = False
            for page in pages:
                page.ready |= ok
            sequence.num_in_flight -= waits
            del self._moving[sequence, link]
            self._emit(Moved(self.role, sequence.id, link, ok))
            finish(ok)

        self.transfers.start(sequence.request, link, end)

    def _show(self, sequence: Sequence, tier: Tier, page: HostPage) -> None:
        if self._with_pages:
            self._emit(Stored(self.role, sequence.id, tier, page.end, bytes(self._bytes(page))))

    def _spans(self, sequence: Sequence) -> list[tuple[int, int]]:
        end = sequence.num_cacheable_tokens
        return list(pairwise([*range(0, end, self.config.big_page_tokens), end]))

    def _parts(self, page: HostPage) -> list[tuple[StateKind, Tensor]]:
        parts = self.pool.records[page.slot].split_with_sizes(self._part_words)
        return list(zip(self.cache.kinds, parts[:-1], strict=True))

    def _bytes(self, page: HostPage) -> memoryview:
        return self.pool.records[page.slot].numpy().data.cast("B")
