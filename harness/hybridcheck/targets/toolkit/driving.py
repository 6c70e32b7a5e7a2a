"""Giving up on a part of an outside engine that cannot run here."""

from collections.abc import Iterator
from contextlib import contextmanager

from hybridcheck.core.errors import AdapterFault, Undrivable
from hybridcheck.execution.blame import Stopped
from hybridcheck.execution.trace import Plan
from hybridcheck.targets.toolkit.wants import cause_of, wants_a_gpu_or_a_package


@contextmanager
def driving(title: str, package: str, plan: Plan) -> Iterator[None]:
    """A fault of ours, or a want of this machine's, is no finding. The package's name is that of its page too."""
    try:
        yield
    except (Stopped, AdapterFault) as stop:
        cause = stop.__cause__
        if not cause or not (isinstance(stop, AdapterFault) or wants_a_gpu_or_a_package(cause, package)):
            raise
        message = f"{title} cannot be driven ({cause_of(cause, package)}); see docs/{package}.md"
        raise Undrivable(message, part=f"{plan.config.family.name}, {plan.mode}") from None
