"""SGLang's policy: tree nodes are copied out as they are used or evicted, and each kind of page has its own pool."""

from collections.abc import Callable
from itertools import takewhile

from hybridcheck_engine.eager_coordinator import EagerCoordinator
from hybridcheck_engine.kinds.base import StateKind
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.stack import Options, Stack
from hybridcheck_engine.tiers.base import Tiers
from hybridcheck_engine.tiers.host_pool import HostPage
from hybridcheck_engine.tree import PageNode
from hybridcheck_reference.config import SGLangConfig
from hybridcheck_reference.events import Arrived, Event, Hits, Loaded

HITS_TO_WRITE = {"write_through": 1, "write_through_selective": 2}
# Upstream waits 1 s, and 0.25 s for each 1,024 tokens. A step stands for 0.25 s.
TIMEOUT_STEPS, TIMEOUT_TOKENS_PER_STEP = 4, 1024


class HiCache(Tiers):
    def __init__(self, config: SGLangConfig, stack: Stack, options: Options, emit: Callable[[Event], None]) -> None:
        assert isinstance(stack.cache, EagerCoordinator)
        self.cache, self.config = stack.cache, config
        kinds = [kind for kind in self.cache.kinds if kind.is_cached]
        super().__init__(stack, options, emit, [[kind] for kind in kinds])
        self._pool_of = dict(zip(kinds, self.pools, strict=True))
        self._deadlines: dict[Sequence, float] = {}  # in steps, for each fetch that someone still wants
        if config.hicache_write_policy == "write_back":
            for kind in kinds:
                kind.before_eviction = self._write_back
        else:
            self.cache.after_insert = self._write_through

    def look_up(self, sequence: Sequence) -> None:
        limit = sequence.num_tokens - 1
        self._emit(Arrived(self.role, sequence.id, self._reach(sequence, limit)))
        if self.storage and self.role != "decode":  # which fetches only what it promises
            self._prefetch(sequence, limit, self.config.hicache_storage_prefetch_policy)

    def is_waiting(self, sequence: Sequence) -> bool:
        return self.transfers.num_steps < self._deadlines.get(sequence, 0)

    def load(self, sequence: Sequence) -> bool:
        start, end, ok = sequence.position, self._reach(sequence, sequence.num_tokens - 1), True
        sequence.branch_point = self._full_reach(sequence, sequence.num_tokens - 1)
        if end > start and self.cache.has_room_to_skip(sequence, end):
            pages = self._pin(sequence, end)  # first, since making room may write other pages back
            self.cache.skip_to(sequence, end)
            ok = self._restore(sequence, pages, end)
            self._unpin(pages)
            if ok:
                self.cache.insert(sequence, end)
        self.forget(sequence)
        return ok

    def promise(self, sequence: Sequence) -> int:
        """Counts only pages that are pinned on the host, or have a pinned page to be fetched into."""
        limit = self.cache.tail_start(sequence)
        end = self._prefetch(sequence, limit, "wait_complete")
        if sequence not in self._found:
            self._found[sequence] = self._pin(sequence, end)
        return end

    def redeem(self, sequence: Sequence) -> bool:
        pages = self._found[sequence]
        end = max((page.end for page in pages), default=sequence.position)
        is_whole = all(page.ready for page in pages) and self._restore(sequence, pages, end)
        self._emit(Loaded(self.role, sequence.id, sequence.position))
        self.forget(sequence)
        return is_whole

    def forget(self, sequence: Sequence) -> None:
        """A fetch that is still running keeps its own pins, so its pages cannot be reused under it."""
        self._deadlines.pop(sequence, None)
        super().forget(sequence)

    def _prefetch(self, sequence: Sequence, limit: int, policy: str) -> int:
        """Returns how far the request will reach if all goes well."""
        start, end = self._reach(sequence, limit), self._reach(sequence, limit, with_storage=True)
        if end - start < self.config.prefetch_threshold or not (found := self._pin(sequence, end)):
            return start
        self._found[sequence] = found
        storage_start = self._full_reach(sequence, limit)  # as upstream, a window alone does not make it a storage hit
        pages = [page for page in found if not page.ready]
        for page in pages:
            page.num_pins += 1
        timeout = 1 + TIMEOUT_STEPS + (end - start) // TIMEOUT_TOKENS_PER_STEP
        patience = {"best_effort": 0, "timeout": timeout, "wait_complete": float("inf")}[policy]
        self._deadlines[sequence] = self.transfers.num_steps + patience

        def finish(ok: bool) -> None:
            self._unpin(pages)
            if self._deadlines.pop(sequence, None) is not None and ok:
                sequence.storage_start = storage_start

        self._move(sequence.request, "prefetch", pages, self._read, finish)
        return end

    def _restore(self, sequence: Sequence, pages: list[HostPage], end: int) -> bool:
        if not self._load_pages(sequence, pages):
            return False
        start, sequence.position = sequence.position, end
        from_storage = max(0, end - max(start, sequence.storage_start))
        sequence.hits = Hits(start, end - start - from_storage, from_storage)
        return True

    def _write_through(self, sequence: Sequence, walked: list[PageNode]) -> None:
        """A request counts once for each node. A node on the host also takes along a window that it gains later."""
        sources: dict[HostPage, PageNode] = {}
        for node in walked:
            if node.end > sequence.num_counted_tokens:
                sequence.num_counted_tokens = node.end
                node.num_hits += 1
                if node.num_hits >= HITS_TO_WRITE[self.config.hicache_write_policy] or node.key in self.pools[0].pages:
                    sources |= {page: node for kind in self._pool_of if (page := self._claim(kind, node))}
        if not (pages := list(sources)):
            return
        let_go = self._hold(sequence, sources)
        name = f"offload {self._num_started[sequence.id, 'offload']} of {sequence.id}"
        self.copying[name] = [(page.pool.kinds[0], node) for page, node in sources.items()]

        def finish(ok: bool) -> None:
            let_go()
            del self.copying[name]
            if ok:
                self._back_up(sequence.request, pages)
            else:
                self._unpin(pages)

        self._move(sequence.request, "offload", pages, lambda page: self._write(sources[page], page), finish)

    def _hold(self, sequence: Sequence, sources: dict[HostPage, PageNode]) -> Callable[[], None]:
        """A copy holds what it reads, whatever becomes of its request. Returns what ends that."""
        path = sequence.path.copy()
        self.cache.tree.hold(path)
        self.held_paths.append(path)
        for page, node in sources.items():
            page.pool.kinds[0].pin(node)

        def let_go() -> None:
            for page, node in sources.items():
                page.pool.kinds[0].unpin(node)
            self.cache.tree.let_go(path)
            self.held_paths.remove(path)

        return let_go

    def _write_back(self, kind: StateKind, node: PageNode) -> None:
        """Eviction waits for this copy, as upstream's does."""
        if page := self._claim(kind, node):
            with self._hardware.on_side_stream():
                self._write(node, page)
            page.ready = True
            self._back_up(node.origin, [page])

    def _write(self, node: PageNode, page: HostPage) -> None:
        for kind, tensors in page.parts():
            kind.to_host(node, tensors)
        self._show(node.origin, "host", page)

    def _claim(self, kind: StateKind, node: PageNode) -> HostPage | None:
        """A new page for the node's state, if the host lacks it and has room."""
        pool = self._pool_of[kind]
        is_due = kind.has(node) and node.key not in pool.pages
        return pool.pin(node.key, node.start, node.end, node.origin.id) if is_due else None

    def _pin(self, sequence: Sequence, end: int) -> list[HostPage]:
        """All the pages that resuming at `end` needs and the device lacks, or none if they do not fit."""
        size, keys = self.config.page_tokens, sequence.keys
        wanted = [
            (pool, stop)
            for kind, pool in self._pool_of.items()
            for stop in self._page_ends(kind.first_needed(end), end)
            if not self._is_on_device(kind, keys[stop])
        ]
        pages: list[HostPage] = []
        for pool, stop in sorted(wanted, key=lambda item: keys[item[1]] not in item[0].pages):  # or new ones evict them
            if not (page := pool.pin(keys[stop], stop - size, stop, sequence.id)):
                self._unpin(pages)
                return []
            pages.append(page)
        return pages

    def _unpin(self, pages: list[HostPage]) -> None:
        """Last page first, so that a prefix is replaced from its end."""
        super()._unpin(pages[::-1])

    def _reach(self, sequence: Sequence, limit: int, with_storage: bool = False) -> int:
        """The longest prefix that the tiers together can resume."""

        def is_whole(kind: StateKind, end: int) -> bool:
            ends = self._page_ends(kind.first_needed(end), end)
            return kind.per_token or all(self._has(kind, sequence.keys[stop], with_storage) for stop in ends)

        ends = reversed(self._page_ends(0, self._full_reach(sequence, limit, with_storage)))
        return next((end for end in ends if all(is_whole(kind, end) for kind in self._pool_of)), 0)

    def _full_reach(self, sequence: Sequence, limit: int, with_storage: bool = False) -> int:
        def is_there(end: int) -> bool:
            return all(self._has(kind, sequence.keys[end], with_storage) for kind in self._pool_of if kind.per_token)

        return max(takewhile(is_there, self._page_ends(0, limit)), default=0)

    def _has(self, kind: StateKind, key: bytes, with_storage: bool) -> bool:
        pool = self._pool_of[kind]
        return self._is_on_device(kind, key) or pool.is_ready(key) or (with_storage and self._is_stored(pool, key))

    def _is_on_device(self, kind: StateKind, key: bytes) -> bool:
        node = self.cache.tree.nodes.get(key)
        return node is not None and kind.has(node)

    def _page_ends(self, start: int, end: int) -> range:
        return range(start + self.config.page_tokens, end + 1, self.config.page_tokens)
