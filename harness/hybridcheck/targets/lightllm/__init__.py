"""A LightLLM checkout as a target: its own scheduler, tree, CPU cache and PD backends, with the witness as the model.

This runs only in a child process, because `stand_ins` patches torch for good.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hybridcheck.core.errors import TargetFault, UsageError
from hybridcheck.execution.runner import Session
from hybridcheck.execution.target import Capabilities, Feature, Target
from hybridcheck.execution.trace import Plan
from hybridcheck.targets.lightllm import stand_ins
from hybridcheck.targets.lightllm.checkout import Checkout
from hybridcheck.targets.lightllm.pd import Pair
from hybridcheck.targets.lightllm.worker import Worker

FEATURES: frozenset[Feature] = frozenset({"host", "pause", "delay", "lost-page"})


class LightLLM(Target):
    def __init__(self, path: Path) -> None:
        self.checkout = Checkout(path)
        self.capabilities = Capabilities(
            f"LightLLM at {path} on CPU, with interpreted Triton",
            ("linear_full",),
            ("witness",),
            ("normal", "pd") if self.checkout.has_pd else ("normal",),
            FEATURES if self.checkout.has_pd else FEATURES - {"lost-page"},
            untested=stand_ins.UNTESTED,
        )

    @contextmanager
    def open(self, plan: Plan) -> Iterator[Session]:
        try:
            session = Worker(self.checkout, plan, "main") if plan.mode == "normal" else Pair(self.checkout, plan)
        except Exception as error:
            raise self.checkout.unsupported(error) from None
        yield cast(Session, _Guarded(session, self.checkout))


class _Guarded:
    """Lets through only the exceptions that are the checkout's own doing. The rest say that it is not supported."""

    def __init__(self, session: Session, checkout: Checkout) -> None:
        self._session, self._checkout = session, checkout

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: object) -> Any:
            try:
                return getattr(self._session, name)(*arguments)
            except (TargetFault, UsageError):
                raise
            except Exception as error:
                if self._is_theirs(error):
                    raise
                raise self._checkout.unsupported(error) from None

        return call

    def _is_theirs(self, error: Exception) -> bool:
        files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
        ours = [file for file in files if file.parent.name == "lightllm" and file.parent.parent.name == "targets"]
        last = next(file for file in reversed(files) if file in ours or file.is_relative_to(self._checkout.path))
        wants_more_of_us = isinstance(error, AttributeError) and type(error.obj).__module__.startswith(__name__)
        wants_a_gpu = any("/torch/cuda/" in str(file) or "/torch/distributed/" in str(file) for file in files)
        return last not in ours and not (wants_more_of_us or wants_a_gpu or isinstance(error, ImportError))
