"""What passes between the harness and a server that runs an engine's own layers, through files in one folder."""

from msgspec import Struct

ORDER_FILE, ERRORS_FILE, REACHED_FILE, LOCK_FILE = "order.json", "errors.jsonl", "reached.jsonl", "janitors.lock"


class Launching(Struct, frozen=True):
    target: str
    module: str  # that starts the server
    device: str
    needs: tuple[str, ...]  # packages


class Raised(Struct, frozen=True):
    """An exception in one of its processes."""

    name: str
    message: str
    frames: tuple[tuple[str, int, str], ...]  # in the engine's own code: a file, a line and a function, outermost first
    is_ours: bool  # or the machine's
    is_fatal: bool  # to a thread or a process. If not, it was caught and logged
