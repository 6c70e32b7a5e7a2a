"""A LightLLM checkout as a target: its own scheduler, tree, CPU cache and PD backends, with the witness as the model.

This runs only in a child process, because `stand_ins` patches torch for good.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hybridcheck.core.errors import AdapterFault, TargetFault
from hybridcheck.execution.blame import Stopped
from hybridcheck.execution.runner import Session
from hybridcheck.execution.target import Capabilities, Target
from hybridcheck.execution.trace import Plan
from hybridcheck.schedule.features import Feature
from hybridcheck.targets.lightllm import stand_ins
from hybridcheck.targets.lightllm.checkout import Checkout
from hybridcheck.targets.lightllm.pd import Pair
from hybridcheck.targets.lightllm.worker import Worker

FEATURES: frozenset[Feature] = frozenset({"host", "pause", "delay", "lost-page"})


class LightLLM(Target):
    def __init__(self, folder: str) -> None:
        path = Path(folder).expanduser()
        self.checkout = Checkout(path)
        self.capabilities = Capabilities(
            f"LightLLM at {path} on CPU, with interpreted Triton",
            ("linear_full",),
            ("witness",),
            ("normal", "pd") if self.checkout.has_pd else ("normal",),
            FEATURES if self.checkout.has_pd else FEATURES - {"lost-page"},
            untested=stand_ins.UNTESTED,
            sources=(self.checkout.path / "lightllm",),
        )

    @contextmanager
    def open(self, plan: Plan) -> Iterator[Session]:
        session: Session
        try:
            session = Worker(self.checkout, plan, "main") if plan.mode == "normal" else Pair(self.checkout, plan)
        except Exception as error:
            raise self.checkout.unsupported(error) from None
        try:
            yield session
        except (Stopped, AdapterFault) as stop:
            if (cause := stop.__cause__) and (isinstance(stop, AdapterFault) or _needs_more_of_us(cause)):
                raise self.checkout.unsupported(cause) from None
            raise


def _needs_more_of_us(error: BaseException) -> bool:
    """Whether the checkout's code failed only for want of a package, a GPU or something that a stand-in lacks."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    is_stand_in = isinstance(error, AttributeError) and type(error.obj).__module__.startswith("hybridcheck.targets")
    wants_a_gpu = any("/torch/cuda/" in file or "/torch/distributed/" in file for file in files)
    return not isinstance(error, TargetFault) and (is_stand_in or wants_a_gpu or isinstance(error, ImportError))
