"""Which later faults follow from one that has been found, so that one cause is one finding."""

from functools import cached_property

from msgspec.structs import replace

from hybridcheck.checks.history import History
from hybridcheck.checks.run import Run
from hybridcheck.core.findings import Finding, Harm


class Taints:
    """A fault at one position of a request can reach only those that have the same tokens up to there."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._sources: list[tuple[str, int, Finding]] = []

    @cached_property
    def _history(self) -> History:
        return History(self._run)

    def add(self, request: str, position: int, finding: Finding) -> None:
        self._sources.append((request, position, finding))

    def cause(self, request: str, end: int) -> Finding | None:
        """The finding that accounts for a fault in the request's first `end` tokens."""
        for source, position, finding in self._sources:
            if position < end and self._history.shares(request, source, position + 1):
                return finding
        return None


def more_of(cause: Finding, harm: Harm) -> Finding:
    """`first_of_each` adds it to its cause."""
    return replace(cause, harm=harm)
