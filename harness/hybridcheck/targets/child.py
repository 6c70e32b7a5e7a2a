"""A target that runs in a child process."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from msgspec.structs import replace

from hybridcheck.core.child_process import refuse_if_disk_is_full
from hybridcheck.core.errors import Misfit, Undrivable
from hybridcheck.core.findings import SILENT, Finding
from hybridcheck.execution.audits import SharedEntries
from hybridcheck.execution.blame import Stopped
from hybridcheck.execution.runner import FullSession, Session
from hybridcheck.execution.target import OptionValue, Target
from hybridcheck.execution.trace import Frames, Plan, Trace
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck.targets.spec import TargetSpec
from hybridcheck.targets.templates import child_process, template_of
from hybridcheck_reference.config import ModelName

SILENCE_SECONDS = 120  # as the watchdog counts them, so no load on the machine adds to them
# A target that has hung once is given this, or ten times its slowest answer. Shrinking a hang would take hours.
LEAST_SILENCE_SECONDS = 20
CALLS = [name for name in dir(FullSession) if not name.startswith("_")]


class Child(Target):
    """The runner itself runs over there (see `serve`), so a scheduler step costs no round trip."""

    def __init__(self, spec: TargetSpec, python: str, options: ChildOptions) -> None:
        self._options, self._traces_lines = options, options.always_traces
        self._variant: tuple[str, ModelName, str] | None = None  # what `plainer` was asked, and which answer this is
        self._has_hung = False
        with ExitStack() as stack:
            self._template = stack.enter_context(template_of(spec, python, options))
            self._child = stack.enter_context(closing(child_process(spec, python, options)))
            self.capabilities = self._start()
            self._stack = stack.pop_all()

    def run(self, plan: Plan) -> Trace:
        trace = Trace(misfits=plan.without_probes)
        try:
            self._ask(("trace" if self._traces_lines else "run", self._variant, plan), trace)
        except Stopped as stopped:
            trace.failure = stopped.finding
        except Undrivable as error:
            if isinstance(error, Misfit) and error.part not in plan.without_probes:
                return self.run(replace(plan, without_probes=plan.without_probes | {error.part: str(error)}))
            return Trace(undriven=(error.part, str(error)), misfits=plan.without_probes)
        return trace

    @contextmanager
    def open(self, plan: Plan) -> Iterator[Session]:
        """For a caller with a loop of its own. Each call is a round trip."""

        def call(name: str, *arguments: object) -> Any:
            return self._ask((name, arguments))

        self._ask(("open", self._variant, plan))
        try:
            yield cast(Session, SimpleNamespace(**{name: partial(call, name) for name in CALLS}))
        except BaseException:
            self._child.stop()
            raise
        self._ask(None)

    def plainer(self, family: str, model: ModelName) -> Iterator[tuple[str, Target]]:
        """They borrow this one's process, so only this one is closed."""
        for feature, capabilities in self._ask(("plainer", family, model)):
            other = copy(self)
            other._variant, other.capabilities = (family, model, feature), capabilities
            yield feature, other

    def options_to_vary(self) -> dict[str, tuple[OptionValue, ...]]:
        return dict(self._ask(("options", None, None)))

    def server_options(self, plan: Plan, with_pools: bool) -> dict[str, dict[str, Any]]:
        return dict(self._ask(("server options", plan, with_pools)))

    def trace_lines(self, is_wanted: bool) -> None:
        self._traces_lines = is_wanted or self._options.always_traces

    def restart(self) -> None:
        """The next run has a fresh process. It is no fork, which would have its template's addresses."""
        self._child.stop()
        self._template = None

    def interrupt(self) -> None:
        """Ends a run that another thread is waiting for."""
        self._child.interrupt()

    def close(self) -> None:
        self._stack.close()

    def _start(self) -> Any:
        if self._template and (capabilities := self._child.start_as_fork(self._template, self._options)):
            return capabilities
        return self._child.start()

    def _ask(self, request: object, trace: Trace | None = None) -> Any:
        """Frames may come before the answer. A crash or a hang is raised as Stopped."""
        if not self._child.is_running:
            self._start()
        entries, trace = SharedEntries(), trace or Trace()
        try:
            self._child.send(request)
            while isinstance(message := self._child.receive(self._patience_seconds), Frames):
                trace.frames += map(entries.share, message)
                trace.reached = message.reached
        except (EOFError, OSError) as error:
            message = self._ending(isinstance(error, TimeoutError), trace.frames[-1].step if trace.frames else 0)
        except Undrivable:
            raise
        except BaseException:
            self._child.stop()  # or the rest of this run would be read as the next one's
            raise
        if isinstance(message, Finding):
            refuse_if_disk_is_full(message.message)
            raise Stopped(message)
        return message

    @property
    def _patience_seconds(self) -> float:
        hurried = max(LEAST_SILENCE_SECONDS, 10 * self._child.slowest_seconds)
        return min(SILENCE_SECONDS, hurried) if self._has_hung or self._options.mutation else SILENCE_SECONDS

    def _ending(self, is_silent: bool, step: int) -> Finding:
        if is_silent:
            message = f"the target has spun or slept for {self._patience_seconds:.0f} s without an answer"
            if self._has_hung:
                message += f", and once before for {SILENCE_SECONDS} s"
            self._has_hung = True
            return Finding("hang", SILENT, message, step, self._child.stop_hung())
        ending, output = self._child.cause_of_death(), self._child.last_output()
        signature = f"crash.{ending}".replace(" ", "-")
        return Finding("crash", signature, f"the target's process ended with {ending}", step, output)
