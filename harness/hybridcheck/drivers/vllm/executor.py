"""An executor that runs each step only when its result is asked for, so that an async one really is in flight."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Step:
    scheduled: Any
    matched: dict[str, int] = field(default_factory=dict)  # the hit of each request that it gave its first blocks
    tokens: dict[str, list[int]] = field(default_factory=dict)  # of each request that was not running before it
    held: dict[str, list[list[Any]]] = field(default_factory=dict)  # each request's blocks, as it was scheduled
    hazards: dict[str, list[str]] = field(default_factory=dict)  # of those blocks
    transfers: dict[str, set[str]] = field(default_factory=dict)  # what its output will say of PD
    then: list[Callable[[], None]] = field(default_factory=list)
    output: Any = None

    @property
    def connectors(self) -> list[Any]:
        """The metadata of each. A MultiConnector's has that of its own."""
        metadata = self.scheduled.kv_connector_metadata
        return [*getattr(metadata, "metadata", [metadata])]


class Later(Future[Any]):
    def __init__(self, get: Callable[[], Any]) -> None:
        super().__init__()
        self._get = get

    def result(self, timeout: float | None = None) -> Any:
        return self._get()


class LateExecutor:
    def __init__(self, runner: Any, on_submit: Callable[[Step], None], run: Callable[[Step], Any]) -> None:
        self._runner, self._on_submit, self._run = runner, on_submit, run
        self.in_flight: deque[Step] = deque()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def initialize_from_config(self, configs: list[Any]) -> None:
        self.groups = {
            name: index for index, each in enumerate(configs[0].kv_cache_groups) for name in each.layer_names
        }
        self._runner.initialize_from_config(configs)

    def get_kv_connector_handshake_metadata(self) -> None:
        """With any, NIXL's scheduler side would open a socket."""

    def then(self, work: Callable[[], None]) -> None:
        """Once all that is in flight has run."""
        if self.in_flight:
            self.in_flight[-1].then.append(work)
        else:
            work()

    def catch_up(self) -> None:
        """The scheduler still hears of each step only when it asks."""
        if self.in_flight:
            self._finish(self.in_flight[-1])

    def execute_model(self, scheduled: Any, non_block: bool = False) -> Any:
        self.in_flight.append(step := Step(scheduled))
        self._on_submit(step)
        return Later(lambda: None if scheduled.num_scheduled_tokens else self._finish(step))

    def sample_tokens(self, grammar: object, non_block: bool = False) -> Any:
        step = self.in_flight[-1]
        return Later(lambda: self._finish(step)) if non_block else self._finish(step)

    def _finish(self, step: Step) -> Any:
        while step.output is None:
            first = self.in_flight[0]
            first.output = self._run(first)
            for work in first.then:
                work()
            self.in_flight.popleft()
        return step.output
