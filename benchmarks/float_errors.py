"""The largest error in any cell of the bundled engine's Qwen3.5, beside its bound, over `cases/linear_full/`."""

from pathlib import Path

import numpy as np

from hybridcheck.checks.oracle import Oracle
from hybridcheck.checks.run import Run
from hybridcheck.schedule.files import load_cases, with_config
from hybridcheck.targets.bundled import Bundled
from hybridcheck_reference.events import Cells
from hybridcheck_reference.qwen import BOUNDS

CASES = Path(__file__).resolve().parents[1] / "cases/linear_full"


def errors(case):
    oracle = Oracle(case, "real")
    plan, model = oracle.plan("normal"), oracle.model
    run = Run(case, plan, oracle, Bundled().run(plan))
    for _, event in run.events:
        if isinstance(event, Cells) and event.end <= (reference := run.reference(event.request)).num_tokens:
            for component, words in event.components.items():
                if component == "logits":
                    expected = model.logits(reference.final[event.end - len(words) : event.end])
                else:
                    expected = reference.rows(component, event.end, len(words))
                yield np.abs(model.decode(component, words) - expected).max(initial=0)


if __name__ == "__main__":
    cases = [file.case for file in load_cases([CASES]) if "real" in file.case.models]
    for dtype, bound in BOUNDS.items():
        varied = (with_config(case, {"linear_att_ssm_data_type": dtype}) for case in cases)
        print(f"{dtype}: {max(error for case in varied for error in errors(case)):.2g}, and the bound is {bound:g}")
