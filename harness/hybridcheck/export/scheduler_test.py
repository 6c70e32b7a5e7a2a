"""A pytest file that plays a case's exact steps on vLLM's own scheduler, for a timing that no client can force."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hybridcheck.checks.oracle import Oracle
from hybridcheck.core.releases import precedes
from hybridcheck.export.folder import render
from hybridcheck.export.study import Study
from hybridcheck.schedule.case import Action, Submit
from hybridcheck.targets.spec import VLLM, TargetSpec

SHOWN_STATUS = 7  # of the file, run as a script, if its own assertions fail


def scheduler_test(
    study: Study, spec: TargetSpec, release: str, options: Mapping[str, Mapping[str, Any]], python: str
) -> str | None:
    """It has no runner and no connector, so it is tried, and given only if it fails."""
    config = study.case.settings()
    is_plain = config.family.resumes_anywhere and not (config.host_pages or config.mtp_step or study.unforceable)
    if spec.kind.engine != VLLM.engine or "main" not in options or not is_plain:
        return None
    own = {name: value for name, value in options["main"].items() if name != "enable_prompt_tokens_details"}
    values = {"options": own, "steps": [*_steps(study)], "has_group_specs": precedes(release, "0.35")}
    text = render("test_scheduler.py", shown_status=SHOWN_STATUS, **values)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "test_scheduler.py")).write_text(text)
        imports = [str(spec.checkout.resolve())] if spec.checkout else []
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "HF_HUB_OFFLINE": "1", "TMPDIR": folder}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*imports, os.environ.get("PYTHONPATH")]))
        done = subprocess.run([python, path], env=environment, capture_output=True)
    return text if done.returncode == SHOWN_STATUS else None


def _steps(study: Study) -> Iterator[tuple[Any, ...]]:
    requests = Oracle(study.case, "witness").requests
    for step in (*study.case.steps, "drain"):
        match step:
            case "drain":
                yield ("drain",)
            case Action(submit=Submit() as submit):
                yield "add", submit.id, requests[submit.id].prompt.tolist(), submit.max_new_tokens, submit.priority
            case Action(step=int(count)):
                yield "step", count
            case Action(until=span) if span:
                yield "until", span.id, span.tokens
            case Action(abort=str(name)):
                yield "abort", name
