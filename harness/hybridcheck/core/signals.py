"""The signals that ask a command to stop. Each ends it as Ctrl-C does, with a report of what was found."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

TERMINATIONS = (signal.SIGTERM, signal.SIGHUP)
_has_hung_up = False


@contextmanager
def on_stop(handle: Callable[[int], None], numbers: Sequence[int] = (signal.SIGINT, *TERMINATIONS)) -> Iterator[None]:
    def receive(number: int, _: object) -> None:
        global _has_hung_up
        if number == signal.SIGHUP:
            if _has_hung_up:  # the terminal and the shell both send it, and the second would cut the clean-up
                return
            _has_hung_up = True
        handle(number)

    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    before = {each: signal.signal(each, receive) for each in numbers if each != signal.SIGHUP or not is_under_nohup}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def interrupt(_: int) -> None:
    raise KeyboardInterrupt


def has_hung_up() -> bool:
    """Then nobody is left to wait for a slow clean-up."""
    return _has_hung_up
