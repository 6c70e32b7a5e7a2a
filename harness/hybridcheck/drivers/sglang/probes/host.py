"""Follows HiCache's loads, and times its storage threads. A backup has no one owner, so it is the newest request's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hybridcheck.session import Probe, TargetFault, Wrapper, events, wrap
from hybridcheck.simulator.world import Task, world

from ..node import Server
from ..requests import Served, number_of
from .steps import row_of

ORPHANED_STEPS = 200  # fewer than the runner waits before it reports a hang
TRANSFERS = [f"batch_{verb}{version}" for verb in ("get", "set") for version in ("", "_v1", "_v2")]


class Host(Probe[Server]):
    needs = ("steps",)

    def applies(self) -> bool:
        return self.node.has_host

    def attach(self) -> None:
        tree = self.node.scheduler.tree_cache
        self._controller, self._num_orphaned_steps = tree.cache_controller, 0
        self._loading: Served | None = None
        self._refused: set[str] = set()
        self._failing: set[Task] = set()  # the storage threads whose present copy is to fail
        wrap(tree, "init_load_back", self._load_back)
        wrap(self._controller, "load", self._load)
        if self.config.has_storage:
            wrap(self._controller, "_page_transfer", self._prefetch)
            wrap(self._controller, "_page_backup", lambda: self._store("backup", None))
        if self.config.connector:
            for name in TRANSFERS:
                wrap(self._controller.storage_backend, name, self._call_backend)

    def after_step(self) -> None:
        """A queued load holds its pages, so the requests that would start it may never be let in."""
        is_orphaned = self._controller.load_queue and all(row_of(each) is None for each in self.node.requests.values())
        self._num_orphaned_steps = self._num_orphaned_steps + 1 if is_orphaned else 0
        if self._num_orphaned_steps > (ORPHANED_STEPS if self.node.requests else 0):
            raise TargetFault("load-never-started", "a load from the host is still queued, and its request has gone")

    def _load_back(self, params: Any) -> Wrapper:
        self._loading = tracked = self.node.of(params.req.rid)
        loaded = yield
        self._loading = None
        if loaded:
            tracked.loaded_tokens += loaded[0]
        return loaded

    def _load(self) -> Wrapper:
        """A failed load is one that the device has no room for."""
        if (tracked := self._loading) and "load" in tracked.request.fail and tracked.name not in self._refused:
            self._refused.add(tracked.name)
            self.emit(events.Moved(self.role, tracked.name, "load", False))
            return None
        return (yield)

    def _prefetch(self, operation: Any) -> Wrapper:
        """This copy does have an owner, unless that has ended, and a lost file excuses only its failure."""
        return self._store("prefetch", self.node.requests.get(number_of(operation.handle.rid)))

    def _store(self, link: events.Link, owner: Served | None) -> Wrapper:
        request = self.node.newest
        assert request
        num_steps, fails = self.node.deployment.draw(request, link)
        world.sleep_for_steps(num_steps)
        if fails or owner:
            self.emit(events.Moved(self.role, owner.name if owner else request.id, link, not fails))
        if not fails:
            return (yield)
        self._failing.add(world.task)
        try:
            with self._storage_gone(link):
                return (yield)
        finally:
            self._failing.remove(world.task)

    def _call_backend(self) -> Wrapper:
        """One that keeps no files in the run's folder, or has a cache before them, has not noticed the failure."""
        result = yield
        return _failed(result) if world.task in self._failing else result

    @contextmanager
    def _storage_gone(self, link: events.Link) -> Iterator[None]:
        """A read finds no file, and a write no folder."""
        folder = self.node.deployment.storage
        away = folder.rename(folder.with_suffix(".away"))
        if link == "backup":
            folder.touch()
        try:
            yield
        finally:
            folder.unlink(missing_ok=True)
            away.rename(folder)


def _failed(result: Any) -> Any:
    """With None for each page that was read, and False for each success."""
    if isinstance(result, dict):
        return {pool: _failed(pages) for pool, pages in result.items()}
    if isinstance(result, list):
        return [*map(_failed, result)]
    return False if isinstance(result, int) else None


PROBE = Host
