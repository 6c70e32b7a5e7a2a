"""A LightLLM checkout as a target: its own router, scheduler, caches and PD transfers, with the witness as the model.

This runs only in a child process, because `stand_ins` patches torch and the standard library for good.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hybridcheck.core.errors import AdapterFault, Undrivable
from hybridcheck.drivers.lightllm import stand_ins
from hybridcheck.drivers.lightllm.checkout import Checkout
from hybridcheck.drivers.lightllm.start import start
from hybridcheck.execution.blame import Blame, Stopped, gaps_told_by
from hybridcheck.execution.runner import Session
from hybridcheck.execution.target import Capabilities, Target
from hybridcheck.execution.trace import Plan
from hybridcheck.schedule.features import Feature
from hybridcheck.session.wants import cause_of, misuses_a_stand_in, wants_a_gpu_or_a_package
from hybridcheck.simulator.threads import world

ALWAYS: frozenset[Feature] = frozenset({"pause", "delay", "stop", "tp", "dp"})
PARTS: dict[str, set[Feature]] = {
    "host": {"host"},
    "storage": {"storage", "failed-disk"},
    "mtp": {"mtp"},
    "pd": {"lost-page"},
}


class LightLLM(Target):
    def __init__(self, folder: str) -> None:
        path = Path(folder).expanduser()
        self.checkout = Checkout(path)
        self.capabilities = Capabilities(
            f"LightLLM at {path} on CPU, with Triton interpreted or as NumPy twins",
            ("linear_full",),
            ("witness",),
            ("normal", "pd") if "pd" in self.checkout.parts else ("normal",),
            ALWAYS.union(*(PARTS[part] for part in self.checkout.parts)),
            untested=stand_ins.UNTESTED,
            sources=self.checkout.sources,
            needs_draft_room=True,  # which its launcher sees to
            lists_cache=True,
            page_layout="lightllm",
            replaced=self.checkout.replaced,
            renamed=self.checkout.renamed,
        )

    @contextmanager
    def open(self, plan: Plan) -> Iterator[Session]:
        checkout, parts = self.checkout, _parts(plan)
        part = parts[0] if parts and not checkout.failure else "LightLLM"
        try:
            with gaps_told_by(self._needs_more_of_us):
                with Blame(0, self.capabilities.sources):
                    if checkout.failure:
                        raise checkout.failure.with_traceback(checkout.failure_trace)
                    if lacking := [each for each in parts if each in PARTS and not checkout.names.has(each)]:
                        raise Undrivable(checkout.names.in_one_line(), part=lacking[0])
                    session = start(checkout, plan)
                yield session
        except Undrivable as error:
            raise error if error.part else self._undrivable(str(error), part) from None
        except (Stopped, AdapterFault) as stop:
            if not (cause := stop.__cause__) or not (isinstance(stop, AdapterFault) or self._needs_more_of_us(cause)):
                raise
            raise self._undrivable(cause_of(cause, "lightllm"), part) from None
        finally:
            world.end()

    def _undrivable(self, cause: str, part: str) -> Undrivable:
        message = f"the checkout at {self.checkout.path} cannot be driven ({cause})"
        return Undrivable(f"{message}; see docs/lightllm.md for what is needed", part=part)

    def _needs_more_of_us(self, error: BaseException) -> bool:
        """Whether the checkout's code failed only for want of a package, a GPU or something that a stand-in lacks."""
        if isinstance(error, AttributeError) and error.name:
            if isinstance(error.obj, stand_ins.Options):  # most of the launcher does not run
                return self.checkout.names.sources.mentions(f".{error.name} =")
            if isinstance(error.obj, getattr(self.checkout.their, "TpPartBaseModel", ())):
                return self.checkout.would_have_set(error.obj, error.name)
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        if error is self.checkout.failure and not (
            isinstance(error, SyntaxError) or str(self.checkout.path) in files[-1]
        ):
            return not isinstance(error, ImportError)  # a library has failed as it was imported
        return misuses_a_stand_in(error) or wants_a_gpu_or_a_package(error, "lightllm")


def _parts(plan: Plan) -> list[str]:
    """What it needs beyond one plain server."""
    config = plan.config
    needs = {"pd": plan.mode == "pd", "mtp": config.mtp_step, "storage": config.has_storage, "host": config.host_pages}
    return [part for part, is_needed in (needs | {"dp": config.dp > 1, "tp": config.tp > 1}).items() if is_needed]
