"""The signals that ask a command to stop. Each ends it as Ctrl-C does, with a report of what was found."""

import gc
import os
import signal
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

TERMINATIONS = (signal.SIGTERM, signal.SIGHUP)
_has_hung_up = _is_collecting = False


@contextmanager
def on_stop(handle: Callable[[int], None], numbers: Sequence[int] = (signal.SIGINT, *TERMINATIONS)) -> Iterator[None]:
    def receive(number: int, frame: FrameType | None) -> None:
        global _has_hung_up
        if _is_in_a_collection(frame):
            threading.Timer(0.01, os.kill, (os.getpid(), number)).start()
            return
        if number == signal.SIGHUP:
            if _has_hung_up:  # the terminal and the shell both send it, and the second would cut the clean-up
                return
            _has_hung_up = True
        handle(number)

    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    before = {each: signal.signal(each, receive) for each in numbers if each != signal.SIGHUP or not is_under_nohup}
    gc.callbacks.append(_note_collection)
    try:
        yield
    finally:
        gc.callbacks.remove(_note_collection)
        for number, handler in before.items():
            signal.signal(number, handler)


def _note_collection(phase: str, details: object) -> None:
    global _is_collecting
    _is_collecting = phase == "start"


def _is_in_a_collection(frame: FrameType | None) -> bool:
    """A signal during a collection is handled in Hypothesis's callback or a finalizer, where Python drops errors."""
    callbacks = [getattr(callback, "__code__", None) for callback in (*gc.callbacks, weakref.finalize.__call__)]
    codes = (each.f_code for each, _ in traceback.walk_stack(frame))
    return _is_collecting or any(code in callbacks or code.co_name == "__del__" for code in codes)


def interrupt(_: int) -> None:
    raise KeyboardInterrupt


def has_hung_up() -> bool:
    """Then nobody is left to wait for a slow clean-up."""
    return _has_hung_up
