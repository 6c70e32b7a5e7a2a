"""When HiCache's copies land, and which of them fail. A copy has no one owner, so it is the newest request's."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hybridcheck.core.errors import TargetFault
from hybridcheck.drivers.sglang.requests import Tracked
from hybridcheck.session.hooks import after, around
from hybridcheck.session.names import spelling
from hybridcheck.simulator.streams import Stream, current_stream
from hybridcheck.simulator.threads import Process, Task, world
from hybridcheck_reference.events import Event, Link, Moved, Request, Role

QUIET_STEPS, LONG_SECONDS = 12, 10


class Clock:
    """Counts a schedule's steps, and holds each copy back for as many as its request says."""

    def __init__(self) -> None:
        self.step = self._num_waiting = self._num_quiet = 0
        self._sleepers: list[Task] = []
        self._landings: list[tuple[int, Stream, int]] = []
        self._hurried: Process | None = None
        self._ordinals = Counter[tuple[str, Link]]()

    @property
    def is_idle(self) -> bool:
        return not self._num_waiting and all(stream.query() for _, stream, _ in self._landings)

    def tick(self, is_quiet: bool = False) -> None:
        """No timeout passes while anything happens, since a case says how long each copy takes."""
        self.step += 1
        self._num_quiet = self._num_quiet + 1 if is_quiet and self.is_idle else 0
        world.now_seconds += LONG_SECONDS if self._num_quiet > QUIET_STEPS else 1e-6
        for _, stream, count in (each for each in self._landings if each[0] <= self.step):
            stream.land(count)
        self._landings = [each for each in self._landings if each[0] > self.step]
        world.wake(self._sleepers)
        world.give_way()

    def draw(self, request: Request, link: Link) -> tuple[int, bool]:
        """The steps that its next copy takes, and whether that fails."""
        ordinal, delays = self._ordinals[request.id, link], request.delay.get(link) or (0,)
        self._ordinals[request.id, link] += 1
        return delays[ordinal % len(delays)], request.fail.get(link) == ordinal

    def sleep(self, num_steps: int) -> None:
        due, process = self.step + num_steps, world.task.process
        self._num_waiting += 1
        world.wait(lambda: self.step >= due or process is self._hurried, self._sleepers)
        self._num_waiting -= 1

    @contextmanager
    def hurried(self) -> Iterator[None]:
        """A thread of this node that gets a turn meanwhile does not sleep."""
        self._hurried = world.task.process
        world.wake(self._sleepers)
        try:
            yield
        finally:
            self._hurried = None

    def queue(self, copy: Callable[[], None], num_steps: int) -> None:
        (stream := current_stream()).queue(copy)
        self._landings.append((self.step + 1 + num_steps, stream, stream.num_queued))


class Tiers:
    def __init__(self, clock: Clock, role: Role, tell: Callable[[Event], None]) -> None:
        self._clock, self._role, self._tell = clock, role, tell
        self._controller: Any = None
        self._refused: set[str] = set()
        self.newest: Request | None = None

    def watch(self, tree: Any, by_rid: Callable[[str], Tracked]) -> None:
        self._controller = controller = tree.cache_controller
        around(tree, "init_load_back", lambda real, params: self._load(real, params, by_rid(params.req.rid).request))
        after(tree, "init_load_back", lambda loaded, params: _count(loaded, by_rid(params.req.rid)))
        if controller.enable_storage:
            around(controller, "_page_transfer", lambda real, *more: self._prefetch(real, by_rid, *more))
            around(controller, "_page_backup", lambda real, *more: self._store("backup", real, *more))

    def carry(self, copy: Callable[[], None], is_load: bool) -> None:
        """Without HiCache it is a retraction's, which SGLang makes on its own stream."""
        if self._controller:
            self._clock.queue(copy, 0 if is_load or not self.newest else self._clock.draw(self.newest, "offload")[0])
        else:
            copy()

    def before_forward(self) -> None:
        """The GPU is behind the scheduler, so other threads get in first. Each layer then waits for its load."""
        if self._controller:
            world.give_way()
            counter = self._controller.layer_done_counter
            counter.wait_until(counter.num_layers - 1)

    def _load(self, real: Any, params: Any, request: Request) -> Any:
        """A failed load is one that the device has no room for."""
        if "load" not in request.fail or request.id in self._refused:
            return real(params)

        def refuse(*arguments: object, **keywords: object) -> None:
            self._refused.add(request.id)
            self._tell(Moved(self._role, request.id, "load", False))

        self._controller.load = refuse
        try:
            return real(params)
        finally:
            del self._controller.load

    def _prefetch(self, real: Any, by_rid: Callable[[str], Tracked], operation: Any) -> Any:
        """This copy does have an owner, unless that has ended, and a lost file excuses only its failure."""
        try:
            owner = by_rid(getattr(operation, "handle", operation).rid).request
        except TargetFault:
            owner = None
        return self._store("prefetch", real, operation, owner=owner)

    def _store(self, link: Link, real: Any, *arguments: object, owner: Request | None = None) -> Any:
        request = self.newest
        assert request
        num_steps, fails = self._clock.draw(request, link)
        self._clock.sleep(num_steps)
        backend, method = self._controller.storage_backend, "_get_page" if link == "prefetch" else "_set_page"
        method = spelling(backend, method) if hasattr(backend, method) else method[1:4]
        if fails:
            setattr(backend, method, lambda *_, **__: None if link == "prefetch" else False)
        if fails or owner:
            self._tell(Moved(self._role, (owner or request).id, link, not fails))
        try:
            return real(*arguments)
        finally:
            vars(backend).pop(method, None)


def _count(loaded: Any, tracked: Tracked) -> None:
    if loaded:  # a count, or before 1.0 the slots
        tracked.loaded_tokens += loaded[0] if isinstance(loaded[0], int) else len(loaded[0])
