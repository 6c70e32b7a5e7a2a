"""An engine under its driver, as a target. It runs only in a child process, since stand-ins patch torch for good."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from hybridcheck.core.errors import AdapterFault, CannotStart, Undrivable
from hybridcheck.execution.blame import Blame, Stopped, recognising_gaps
from hybridcheck.execution.runner import Session
from hybridcheck.execution.target import OptionValue, Target
from hybridcheck.execution.trace import Plan
from hybridcheck.schedule.case import Action, Submit
from hybridcheck.session import hooks, outside
from hybridcheck.session.loading import importing, load_driver, part
from hybridcheck.session.misfits import is_ours, misfit
from hybridcheck.session.tree import Tree
from hybridcheck.simulator.patching import do_nothing, patch
from hybridcheck.simulator.world import world
from hybridcheck_reference.config import config_class
from hybridcheck_reference.events import Request


class Driven(Target):
    def __init__(self, tree: Tree, folder: Path) -> None:
        """`folder` is the driver's."""
        self._tree, self._folder, self._driver = tree, folder, load_driver(folder, tree)
        self._is_answering: bool | None = None
        self._failure: BaseException | None = None  # of a checkout's own import, which is a finding in every run
        try:
            with importing(tree, folder):
                capabilities = self._driver.describe(tree)
                part("stand_ins").install(tree)
                part("deployment")
        except CannotStart as error:
            if not (tree.is_named and _is_surely_broken(error.__cause__, tree.package)):
                raise
            self._failure = error.__cause__
        for name in (*self._driver.request_probes, *self._driver.other_probes):
            with suppress(Exception):  # now, for all forks. The run that needs it says why it does not fit
                part(f"probes.{name}")
        self._num_modules = len(sys.modules)
        self._failure_trace = self._failure.__traceback__ if self._failure else None
        self.capabilities = replace(
            capabilities,
            sources=(tree.folder,),
            release=tree.version,
            replaced=(*capabilities.replaced, *hooks.replaced),
            probes=(*self._driver.request_probes, *self._driver.other_probes),
            request_probes=self._driver.request_probes,
        )

    def sources_of(self, plan: Plan) -> tuple[Path, ...]:
        return (*self.capabilities.sources, *outside.sources_of(plan.config, self._tree))

    @contextmanager
    def open(self, plan: Plan) -> Iterator[Session]:
        deployment, sources = None, self.sources_of(plan)
        _collect_garbage(len(sys.modules) > self._num_modules)
        self._num_modules = len(sys.modules)
        try:
            with recognising_gaps(partial(self._is_ours, plan)):
                with Blame(0, sources):
                    if self._failure:
                        raise self._failure.with_traceback(self._failure_trace)
                    deployment = part("deployment").start(plan, self._tree)
                try:
                    yield deployment
                except BaseException:
                    with suppress(Exception):
                        deployment.close()
                    raise
                with Blame(len(plan.steps) + 1, sources):
                    deployment.close()
            self._raise_swallowed(plan)
        except Undrivable as error:
            error.part = error.part or _part(plan)
            raise
        except (Stopped, AdapterFault) as stop:
            self._raise_swallowed(plan)
            if not (cause := stop.__cause__):
                raise
            if isinstance(stop, Stopped) and plan.config.connector:
                stop.finding = outside.explained(stop.finding, cause, plan.config, self._tree)
            # An installed release starts on a GPU, and answers a request there.
            has_got_far = deployment or outside.has_raised(cause, plan.config, self._tree)
            is_beyond_belief = not (self._tree.is_named or (has_got_far and self._answers_a_request(plan)))
            if isinstance(stop, AdapterFault) or self._is_ours(plan, cause) or is_beyond_belief:
                raise misfit(cause, self._tree.package, self._folder, _part(plan)) from None
            raise
        finally:
            world.end()

    def options_to_vary(self) -> dict[str, tuple[OptionValue, ...]]:
        """Without those that are keys of a case, which every search draws."""
        family = self.capabilities.families[0]
        drawn = config_class(family, self.capabilities.policies.get(family)).__struct_encode_fields__
        with suppress(Exception):  # the lines that need one then stay unrun, which the verdict says
            return {name: values for name, values in part("variations").variations().items() if name not in drawn}
        return {}

    def server_options(self, plan: Plan, with_pools: bool) -> dict[str, dict[str, Any]]:
        return {role: part("flags").options_for(plan, role, with_pools) for role in plan.roles}

    def _answers_a_request(self, like: Plan) -> bool:
        if self._is_answering is None:
            self._is_answering, request = False, Request("a", np.arange(1, 4), 2)
            steps = (Action(submit=Submit(id="a", prompt=(), max_new_tokens=2)),)
            plan = Plan(
                type(like.config)(), like.model, "normal", steps, {"a": request}, without_probes=like.without_probes
            )
            with suppress(Undrivable):
                self._is_answering = not self.run(plan).failure
        return self._is_answering

    def _is_ours(self, plan: Plan, error: BaseException) -> bool:
        if error is self._failure or outside.lacks_own_module(error, plan.config):
            return False
        return is_ours(error, self._tree.package) or bool(part("stand_ins").lacks(error, self._tree))

    def _raise_swallowed(self, plan: Plan) -> None:
        for error in world.shared(hooks.HookErrors):
            try:
                with Blame(0, self.sources_of(plan)):
                    raise error
            except AdapterFault:
                raise misfit(error, self._tree.package, self._folder, _part(plan)) from None
            except Stopped:
                continue


def _collect_garbage(
    has_imported: bool, collect: Callable[[], int] = gc.collect, freeze: Callable[[], None] = gc.freeze
) -> None:
    """Only between runs, so that no destructor of an earlier engine takes part in one."""
    world.end()
    collect()
    world.end()
    if has_imported:  # or each later collection would go through the new modules
        freeze()
    gc.disable()
    patch(gc, collect=lambda *_: 0, freeze=do_nothing, unfreeze=do_nothing)  # which an engine calls as it starts


def _is_surely_broken(error: BaseException | None, package: str) -> bool:
    """Any other error may come of this machine's libraries, or of a compiled module that has not been built."""
    if isinstance(error, ImportError):
        return f"{error.name}.".startswith(f"{package}.") and "._" not in str(error.name)
    return isinstance(error, SyntaxError | NameError)


def _part(plan: Plan) -> str:
    """The first thing that it needs beyond one plain server."""
    config = plan.config
    needs = {"pd": plan.mode == "pd", "mtp": config.mtp_step, "storage": config.has_storage, "host": config.host_pages}
    needs |= {"dp": config.dp > 1, "tp": config.tp > 1}
    return next((name for name, is_needed in needs.items() if is_needed), config.family.name)
