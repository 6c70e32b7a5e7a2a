"""Today's practice, beside which `faults` scores the search."""

from functools import cache
from pathlib import Path

import numpy as np

from hybridcheck.checks.oracle import Oracle
from hybridcheck.checks.run import Run
from hybridcheck.schedule.case import Case
from hybridcheck.schedule.features import models_of
from hybridcheck.schedule.files import bundled_cases, load_cases
from hybridcheck.targets.faults import Faulty
from hybridcheck_reference.config import ModelName
from hybridcheck_reference.events import Cells
from hybridcheck_reference.families import FAMILIES

KL_GATE = 0.005


def by_fixed_cases(target: Faulty) -> tuple[bool, bool] | tuple[None, None]:
    """The family's bundled cases with the real model: by token IDs alone, and with a gate on each case's mean KL.

    A crash or a hang counts for both, since nobody would miss one.
    """
    if not FAMILIES[target.fault.family].has_real_model:
        return None, None
    by_kl = False
    for path in sorted((bundled_cases() / target.fault.family).iterdir()):
        case, _ = _fixed_case(path, "witness")
        if "real" not in models_of(case):
            continue
        for mode in case.modes:
            for model in ("witness", "real"):  # the witness only to save time where the fault never fires
                oracle = _fixed_case(path, model)[1]
                plan = oracle.plan(mode)
                run = Run(case, plan, oracle, target.run(plan))
                if not target.fired_steps:
                    break
            else:
                if run.trace.failure or any(_differs(run, request) for request in run.outcomes):
                    return True, True
                by_kl = by_kl or not _mean_kl(run) <= KL_GATE
    return False, by_kl


@cache
def _fixed_case(path: Path, model: ModelName) -> tuple[Case, Oracle]:
    [file] = load_cases([path])
    return file.case, Oracle(file.case, model)


def _differs(run: Run, request: str) -> bool:
    model, first = run.oracle.model, len(run.plan.requests[request].prompt)
    return model.pick(model.logits(run.reference(request).final[first - 1 : -1])) != run.outcomes[request].tokens


def _mean_kl(run: Run) -> float:
    """From the reference's distribution to the target's, over all output tokens."""
    model, divergences = run.oracle.model, []
    for _, event in run.events:
        if (
            isinstance(event, Cells)
            and "logits" in event.components
            and event.end >= len(run.plan.requests[event.request].prompt)
        ):
            actual = model.decode("logits", event.components["logits"]).astype(np.float64)
            expected = model.logits(run.reference(event.request).final[event.end - len(actual) : event.end])
            if len(expected) == len(actual):
                p, q = (logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True) for logits in (expected, actual))
                divergences += (np.exp(p) * (p - q)).sum(-1).ravel().tolist()
    return float(np.mean(divergences or [0]))
