"""What a target is given, and the record of what it did."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from hybridcheck.core.findings import Finding
from hybridcheck.schedule.case import Mode, Step
from hybridcheck_reference.config import Config, ModelName
from hybridcheck_reference.events import Event, Request, Role
from hybridcheck_reference.weights import VOCAB_SIZE

Planted = Literal["wrong KV", "lost hit", "leaked slot", "torn handoff"]


class Plan(Struct, frozen=True):
    """A case made ready to run: one model, one mode, and token IDs in place of streams."""

    config: Config
    model: ModelName
    mode: Mode
    steps: tuple[Step, ...]
    requests: dict[str, Request]
    with_pages: bool = False  # whether to send Stored events
    with_contents: bool = False  # whether each audit shows all state, cached and live. A target may ignore it
    with_entries: bool = False  # whether audits must list what is cached. A target may always do so
    without_probes: dict[str, str] = {}  # of the target's driver, each with why it is left out
    planted: Planted | None = None  # a fault, by `driver test`

    @property
    def vocab_size(self) -> int:
        """For an engine that refuses other IDs. It is no larger than need be, since every step samples from it."""
        largest = max((int(request.prompt.max(initial=0)) for request in self.requests.values()), default=0)
        return (largest // VOCAB_SIZE + 1) * VOCAB_SIZE

    @property
    def prefill_role(self) -> Role:
        return "main" if self.mode == "normal" else "prefill"

    @property
    def decode_role(self) -> Role:
        return "main" if self.mode == "normal" else "decode"

    @property
    def roles(self) -> tuple[Role, ...]:
        return ("main",) if self.mode == "normal" else ("prefill", "decode")


class Frame(Struct, frozen=True):
    """The events of one call to the target. Steps count from 1, and the implicit drain follows the last."""

    step: int
    events: list[Event]


class Branches(dict[str, list[tuple[int, int]]]):
    """By file, each step of the target's code from line to line. A negative one enters or leaves a function."""

    def lines(self) -> dict[str, set[int]]:
        return {path: {end for _, end in steps if end > 0} for path, steps in self.items()}


class Reached(Struct, frozen=True):
    """What a run reached of the target's own code."""

    branches: Branches  # empty unless it was traced
    marks: frozenset[int] = frozenset()  # of a change, by their places in the child options
    files: frozenset[str] = frozenset()  # those of its side of the change that it imported or opened
    renames: dict[str, str] = {}  # of the change, that its driver has had to follow


class Frames(list[Frame]):
    """Several that cross a pipe together."""

    reached: Reached | None = None  # with the last of a run


class Trace(Struct):
    frames: list[Frame] = []
    failure: Finding | None = None  # the crash or hang that cut the run short
    undriven: tuple[str, str] | None = None  # the part of the target that could not be run, and why
    misfits: dict[str, str] = {}  # the probes that it was run without, and why
    reached: Reached | None = None

    def __iter__(self) -> Iterator[tuple[int, Event]]:
        return ((frame.step, event) for frame in self.frames for event in frame.events)
