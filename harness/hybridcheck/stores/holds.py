"""The serialisation test: one call is held in mid-copy, and another must end before the first is let go."""

import fcntl
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from hybridcheck.core.watchdog import wait_for
from hybridcheck.stores.invariants import WATCHDOG_SECONDS, Broken
from hybridcheck.stores.pages import key_of
from hybridcheck.stores.player import Player

IsHeld = Callable[[], bool]


def hold(player: Player, held: str, at: str, other: str) -> None:
    """A store that cannot be held `at` that place is not judged."""
    player.dump(["held load", "other load"])
    player.restart()  # or a cache could answer without the file
    numbers = range(player.geometry.shards)
    for name in ("held dump", "other dump"):
        player.model.block(name).expect(numbers)

    def call(role: str, verb: str) -> object:
        name = f"{role} {verb}"
        if verb == "lookup":
            return player.store.lookup([key_of("other load")])
        return player.read([name]) if verb == "load" else player.write([name], numbers)

    with ThreadPoolExecutor(2) as threads:
        with _in_copy(player) if at == "copy" else _at_file(player) as is_held:
            first = threads.submit(call, "held", held)
            if not _comes_to_be_held(first, is_held):
                player.outcome.not_promised.add("serialisation")
                return
            second = threads.submit(call, "other", other)
            is_stalled = _stalls(second)
            if not is_stalled and at == "file" and first.done():  # Linux ends a lease after 45 s, so nothing was shown
                player.outcome.not_promised.add("serialisation")
                return
        first.result(), second.result()
    player.model.count("serialisation")
    if is_stalled:
        message = f"a {other} ended only after the {held} of another block, held at its {at}, was let go"
        raise Broken("serialisation.stalled", message)


def _stalls(call: Future[Any]) -> bool:
    try:
        wait_for(lambda seconds: wait([call], seconds).done, os.getpid(), WATCHDOG_SECONDS)
    except TimeoutError:
        return True
    return False


def _comes_to_be_held(call: Future[Any], is_held: IsHeld) -> bool:
    while not is_held():
        if wait([call], 0.001).done:
            return False
    return True


@contextmanager
def _in_copy(player: Player) -> Iterator[IsHeld]:
    """Stops the first copy. If that stops the dispatcher, nothing else can start, and there is no need to wait."""
    holders: list[threading.Thread] = []
    released = threading.Event()

    def before_copy() -> None:
        if not holders:
            holders.append(threading.current_thread())
            released.wait()

    def is_held() -> bool:
        if dispatcher in holders:
            player.model.count("serialisation")
            raise Broken("serialisation.dispatcher", "a copy runs on the thread that dispatches all the others")
        return bool(holders)

    dispatcher = player.store.watch_copies(before_copy) if hasattr(player.store, "watch_copies") else None
    try:
        yield is_held
    finally:
        released.set()


@contextmanager
def _at_file(player: Player) -> Iterator[IsHeld]:
    """A lease stops anyone who opens the file, and tells its holder that someone is waiting."""
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    descriptors = [os.open(path, os.O_RDWR) for path in player.files_of("held load")[:1]]
    try:
        leased = [descriptor for descriptor in descriptors if _lease(descriptor)]
        yield lambda: any(fcntl.fcntl(descriptor, fcntl.F_GETLEASE) != fcntl.F_WRLCK for descriptor in leased)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _lease(descriptor: int) -> bool:
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError:  # the store keeps the file open, or the file system has no leases
        return False
    return True
