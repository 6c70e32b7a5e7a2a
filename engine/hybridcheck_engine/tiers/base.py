"""Moving pinned host pages to and from the device and storage, on logical time."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from itertools import chain

from hybridcheck_engine.kinds.base import Copying, StateKind
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.stack import Options, Stack
from hybridcheck_engine.tiers.host_pool import HostPage, HostPool
from hybridcheck_engine.tiers.storage import Storage
from hybridcheck_engine.transfers import Transfers
from hybridcheck_engine.tree import PageNode
from hybridcheck_reference.events import Event, Link, Moved, Request, Stored, Tally, Tier


class Tiers(ABC):
    def __init__(
        self, stack: Stack, options: Options, emit: Callable[[Event], None], groups: list[list[StateKind]]
    ) -> None:
        """The kinds of each group share a host page."""
        self.role, self._emit, self._with_pages = stack.role, emit, options.with_pages
        self.pools = [HostPool(kinds, options.config, stack.hardware) for kinds in groups]
        self.storage: Storage | None = None
        if options.storage_folder and options.config.has_storage:
            self.storage = Storage(options.storage_folder / self.role, self.pools, stack, options)
        self.transfers, self._hardware = Transfers(), stack.hardware
        self.held_paths: list[list[PageNode]] = []  # by copies that are still reading them
        self.copying: Copying = {}
        self._found: dict[Sequence, list[HostPage]] = {}  # pinned from arrival to admission
        self._moving: list[list[HostPage]] = []
        self._num_started: Counter[tuple[str, Link]] = Counter()

    @abstractmethod
    def look_up(self, sequence: Sequence) -> None:
        """The request has arrived. Starts to fetch what storage can add."""

    def is_waiting(self, sequence: Sequence) -> bool:
        """Whether admission is put off for a fetch."""
        return sequence.num_in_flight > 0

    @abstractmethod
    def load(self, sequence: Sequence) -> bool:
        """Continues the device hit with host pages, if there is room. False if it took that, and the copy failed."""

    def promise(self, sequence: Sequence) -> int:
        """On a decode worker: how many tokens the prefill worker need not send."""
        return sequence.position

    def redeem(self, sequence: Sequence) -> bool:
        """Restores what was promised. False if some of it has vanished."""
        return True

    def offload(self, sequence: Sequence) -> None:
        """The request will run no more."""
        return

    def forget(self, sequence: Sequence) -> None:
        self._unpin(self._found.pop(sequence, []))

    def tallies(self) -> list[Tally]:
        counted = Counter(chain(*self._found.values(), *self._moving))
        pages = (page for pool in self.pools for page in pool.pages.values())
        return [Tally(f"references to {page.name}", page.num_pins, counted[page]) for page in pages]

    def _unpin(self, pages: list[HostPage]) -> None:
        for page in pages:
            page.pool.unpin(page)

    def _is_stored(self, pool: HostPool, key: bytes) -> bool:
        return self.storage is not None and self.storage.has(pool, key)

    def _back_up(self, request: Request, pages: list[HostPage]) -> None:
        """Inherits the pins."""
        if not (storage := self.storage):
            return self._unpin(pages)

        def write(page: HostPage) -> None:
            if not self._is_stored(page.pool, page.key):
                storage.dump(page)
                self._show(request, "storage", page)

        return self._move(request, "backup", pages, write, lambda ok: self._unpin(pages))

    def _load_pages(self, sequence: Sequence, pages: list[HostPage]) -> bool:
        if pages and sequence.request.fail.get("load") == 0:
            self._emit(Moved(self.role, sequence.id, "load", False))
            return False
        with self._hardware.on_side_stream():
            for page in pages:
                for kind, tensors in page.parts():
                    kind.from_host(sequence, page.start, page.end, tensors)
        return True

    def _read(self, page: HostPage) -> None:
        if self.storage and not page.ready:
            self.storage.load(page)

    def _move(
        self,
        request: Request,
        link: Link,
        pages: list[HostPage],
        copy: Callable[[HostPage], None],
        finish: Callable[[bool], None],
    ) -> None:
        """One transfer of pinned pages. They become ready together or not at all, and `finish` inherits the pins."""
        ordinal = self._num_started[request.id, link]
        self._num_started[request.id, link] += 1
        self._moving.append(pages)

        def end(ok: bool) -> None:
            try:
                with self._hardware.on_side_stream():
                    if ok:
                        for page in pages:
                            copy(page)
            except OSError:
                ok = False
            for page in pages:
                page.ready |= ok
            self._moving.remove(pages)
            self._emit(Moved(self.role, request.id, link, ok, ordinal=ordinal))
            finish(ok)

        self.transfers.start(request, link, end, ordinal)

    def _show(self, request: Request, tier: Tier, page: HostPage) -> None:
        if self._with_pages:
            self._hardware.wait_for_side_stream()  # the kernel that fills the page may still be running
            content = b"".join(page.buffers)
            padding = bytes(-len(content) % 16)  # as in LightLLM's pages, with which these are compared
            self._emit(Stored(self.role, request.id, tier, page.end, content + padding))
