"""The child's side of `child`: loads the target, then does what it is asked."""

import gc
import sys
import traceback
from contextlib import nullcontext
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from hybridcheck.core.child_process import run_as_child
from hybridcheck.core.errors import AdapterFault, CannotStart, Undrivable, UsageError
from hybridcheck.execution.adapter import Adapter
from hybridcheck.execution.audits import Condenser
from hybridcheck.execution.blame import Blame, Stopped
from hybridcheck.execution.runner import run_plan
from hybridcheck.execution.target import Target
from hybridcheck.execution.trace import Branches, Frame, Frames, Reached
from hybridcheck.targets.child_options import Loader, Tracer, given
from hybridcheck.targets.engines import followed_renames, open_engine
from hybridcheck.targets.spec import parse_target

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


def serve(pipe: "Connection[Any, Any]", name: str) -> None:
    try:
        gc.set_threshold(50_000)
        loader = Loader(options := given())
        tracer = Tracer((*parse_target(name).kind.traced, *options.scope))
        with tracer.tracing() if options.always_traces else nullcontext():
            target = load(name)
        gc.freeze()  # or each full collection goes through all of torch
        pipe.send(target.capabilities)
        while True:
            try:
                request = pipe.recv()
            except EOFError:
                return target.close()
            try:
                pipe.send(_answer(pipe, target, request, tracer, loader))
            except Undrivable as error:
                pipe.send(error)
    except UsageError as error:
        pipe.send(error)
    except Exception:
        pipe.send(AdapterFault(traceback.format_exc()))


def _answer(
    pipe: "Connection[Any, Any]", target: Target, request: tuple[str, Any, Any], tracer: Tracer, loader: Loader
) -> object:
    if request[0] == "plainer":
        return [(feature, other.capabilities) for feature, other in target.plainer(*request[1:])]
    verb, variant, plan = request
    target = dict(target.plainer(*variant[:2]))[variant[2]] if variant else target
    sources = target.capabilities.sources
    if verb in ("run", "trace"):
        condenser, unsent = Condenser(), list[Frame]()

        def record(frame: Frame) -> None:
            """An empty frame begins a step of the schedule, and must be known even if this process then dies."""
            unsent.append(condenser.condense(frame))
            if not frame.events or len(unsent) == FRAMES_AT_ONCE:
                pipe.send(Frames(unsent))
                unsent.clear()

        with tracer.tracing() if verb == "trace" else nullcontext():
            failure = run_plan(plan, target.open, record, sources)
        last = Frames(unsent)
        last.reached = Reached(tracer.take() if verb == "trace" else Branches(), *loader.take(), followed_renames())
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
