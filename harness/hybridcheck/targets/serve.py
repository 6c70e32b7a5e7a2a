"""The child's side of `child`: loads the target, then does what it is asked."""

import faulthandler
import gc
import sys
import traceback
from contextlib import nullcontext
from importlib import import_module
from typing import Any

from hybridcheck.core.child_process import run_as_child
from hybridcheck.core.errors import AdapterFault, CannotStart, Undrivable, UsageError
from hybridcheck.core.forks import serve_forks
from hybridcheck.core.merging import added
from hybridcheck.core.pipe import Pipe
from hybridcheck.execution.adapter import Adapter
from hybridcheck.execution.audits import Condenser
from hybridcheck.execution.blame import Blame, Stopped
from hybridcheck.execution.runner import run_plan
from hybridcheck.execution.target import Target
from hybridcheck.execution.trace import Branches, Frame, Frames, Reached
from hybridcheck.targets.child_options import ChildOptions, given
from hybridcheck.targets.deletions import Deletions
from hybridcheck.targets.engines import followed_renames, open_engine
from hybridcheck.targets.live_mutants import LiveMutants
from hybridcheck.targets.loader import Loader
from hybridcheck.targets.native_counts import write_counts
from hybridcheck.targets.spec import parse_target
from hybridcheck.targets.tracer import Tracer

FRAMES_AT_ONCE = 16


def load(name: str) -> Target:
    spec = parse_target(name)
    if spec.kind.engine:
        return open_engine(spec)
    try:
        made = getattr(import_module(spec.head), spec.argument)()
    except UsageError:
        raise
    except Exception as error:
        fix = "name a module that can be imported from here, and a factory in it that takes no arguments"
        message = f"the target {name} cannot be loaded ({type(error).__name__}: {error}); {fix}"
        raise CannotStart(message, cause=error) from None
    if isinstance(made, Adapter):
        try:
            from hybridcheck.targets.adapted import Adapted
        except ImportError as error:
            raise UsageError(
                f"an adapter needs torch and xxhash ({error}); install them for {sys.executable}"
            ) from None

        return Adapted([made], name)
    if not isinstance(made, Target):
        raise UsageError(f"{name} returned a {type(made).__name__}; return a CacheAdapter or a Target")
    return made


class Loaded:
    """The target, with what has watched its import."""

    def __init__(self, name: str, options: ChildOptions) -> None:
        gc.set_threshold(50_000)
        self.loader, self.deletions = Loader(options), Deletions()
        if options.mutation:
            self.deletions.confine()
        self.tracer = Tracer((*parse_target(name).kind.traced, *options.scope), options.always_traces)
        with self.deletions.reported(), self.tracer.tracing() if options.always_traces else nullcontext():
            self.target = load(name)
        faulthandler.disable()  # which removes any handler that a library has set, to print the C stack in its place
        faulthandler.enable(all_threads=False)
        self._at_import = self.tracer.take() if options.always_traces else Branches()
        self.mutants = LiveMutants(self.loader, self._at_import)
        gc.freeze()  # or each full collection goes through all of torch

    def suits(self, options: ChildOptions) -> bool:
        """In a fork: whether it can be what a new process with these options would be."""
        if options.always_traces and not self._at_import:
            return False
        if options.mutation:
            self.deletions.confine()
        return not options.mutation or self.mutants.plant(options.mutation)

    def reached(self, was_traced: bool) -> Reached:
        """What the import reached goes with the first run."""
        if given().counts_native_lines and not self.loader.mutation:
            write_counts(str(given().root))
        branches = Branches()
        if was_traced:
            branches, self._at_import = Branches(added(self._at_import, self.tracer.take())), Branches()
        return Reached(branches, *self.loader.take(), followed_renames())


def serve(pipe: Pipe, name: str) -> None:
    options = given()
    try:
        try:
            loaded = Loaded(name, options)
        except Exception:
            if options.is_template:  # then each fork has the error to tell
                (pipe := serve_forks(pipe)).recv()
            raise
        if options.is_template and not loaded.suits((pipe := serve_forks(pipe)).recv()):
            return pipe.send(None)
        pipe.send(loaded.target.capabilities)
        while True:
            try:
                request = pipe.recv()
            except EOFError:
                return loaded.target.close()
            try:
                pipe.send(_answer(pipe, loaded, request))
            except Undrivable as error:
                pipe.send(error)
    except UsageError as error:
        pipe.send(error)
    except Exception:
        pipe.send(AdapterFault(traceback.format_exc()))


def _answer(pipe: Pipe, loaded: Loaded, request: tuple[str, Any, Any]) -> object:
    target = loaded.target
    if request[0] == "plainer":
        return [(feature, other.capabilities) for feature, other in target.plainer(*request[1:])]
    if request[0] == "options":
        return target.options_to_vary()
    if request[0] == "server options":
        return target.server_options(*request[1:])
    verb, variant, plan = request
    target = dict(target.plainer(*variant[:2]))[variant[2]] if variant else target
    sources = target.sources_of(plan)
    if verb in ("run", "trace"):
        condenser, unsent = Condenser(), list[Frame]()

        def record(frame: Frame) -> None:
            """An empty frame begins a step of the schedule, and must be known even if this process then dies."""
            unsent.append(condenser.condense(frame))
            if not frame.events or len(unsent) == FRAMES_AT_ONCE:
                pipe.send(Frames(unsent))
                unsent.clear()

        with loaded.deletions.reported(), loaded.tracer.tracing() if verb == "trace" else nullcontext():
            failure = run_plan(plan, target.open, record, sources)
        last = Frames(unsent)
        last.reached = loaded.reached(verb == "trace")
        pipe.send(last)
        return failure
    try:
        with Blame(0, sources), target.open(plan) as session:
            pipe.send(None)
            for name, arguments in iter(pipe.recv, None):
                with Blame(0, sources):
                    result = getattr(session, name)(*arguments)
                pipe.send(result)
    except Stopped as stopped:
        return stopped.finding
    return None


if __name__ == "__main__":
    run_as_child(serve)
