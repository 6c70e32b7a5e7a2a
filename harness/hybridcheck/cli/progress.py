"""Says what is running: on a terminal in one bar that leaves nothing behind, and in a log once a minute."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, RenderableType
from rich.control import Control
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import ControlType
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from hybridcheck.core.progress import Progress
from hybridcheck.reports.output import printable

LOG_SECONDS = 60
BAR_COLUMNS, FRAMES_A_SECOND = 24, 4


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with status 1, which is a verdict."""
        self.quiet = True


@contextmanager
def showing(progress: Progress | None = None, is_quiet: bool = False) -> Iterator[Callable[[str], None]]:
    """Gives the function that is told each step."""
    console, spinner = _Console(stderr=True, quiet=is_quiet), Spinner("dots")
    latest, last_logged = "starting", time.monotonic()

    def words() -> str:
        if progress and (total := progress.total):
            return printable([f"{total - progress.done} of {total} left; {latest}"])
        return printable([latest])

    def line() -> RenderableType:
        total = progress and progress.total
        bar = ProgressBar(total, progress.done, BAR_COLUMNS) if progress and total else spinner
        (row := Table.grid(padding=(0, 1))).add_row(bar, Text(words(), no_wrap=True, overflow="ellipsis"))
        return row

    def show(message: str) -> None:
        nonlocal latest, last_logged
        latest = message
        if not console.is_terminal and time.monotonic() > last_logged + LOG_SECONDS:
            last_logged = time.monotonic()
            console.out(words(), highlight=False)

    live = Live(console=console, get_renderable=line, transient=True, refresh_per_second=FRAMES_A_SECOND)
    if console.is_terminal and not is_quiet:
        live.start(refresh=True)
    try:
        yield show
    finally:
        with suppress(OSError):  # a terminal that has gone must not take the report with it
            live.stop()


def show_first_failure(message: str) -> None:
    announce(f"First failure: {message}")


def announce(message: str) -> None:
    """Any job may call this, so it first clears the bar that job 0 draws."""
    console = _Console(stderr=True)
    with suppress(OSError), console:
        console.control(Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)))
        console.out(printable([message]), highlight=False)
