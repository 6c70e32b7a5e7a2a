"""`init`: a first case, its golden and a CI workflow, for a user's repository."""

import shlex
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import jinja2

from hybridcheck.commands.golden import propose
from hybridcheck.core.documents import check_writable, write_atomically
from hybridcheck.core.errors import UsageError
from hybridcheck.targets import open_target
from hybridcheck.targets.spec import BUNDLED, parse_target


def start_repository(folder: Path, target: str, python: str | None, show: Callable[[str], None]) -> str:
    """Returns what to tell the user."""
    case, golden, workflow = paths = [
        folder / name for name in ("cases/first.yaml", "golden/first.json", ".github/workflows/hybridcheck.yml")
    ]
    for path in paths:
        if path.exists() or path.is_symlink():
            raise UsageError(f"{path} is already there, so nothing was written; move it, or name another folder")
        check_writable(path)
    if (spec := parse_target(target)).is_server:
        raise UsageError("a live server needs no case of yours to begin with; run `hybridcheck golden record` on it")
    show(f"asking {target} for its family")
    with closing(open_target(target, python)) as opened:
        family = opened.capabilities.families[0]

    templates = jinja2.Environment(loader=jinja2.PackageLoader("hybridcheck.commands"), keep_trailing_newline=True)
    write_atomically(case, templates.get_template("first.yaml.j2").render(family=family))
    with closing(open_target(BUNDLED)) as drafter:
        for change in propose([case], drafter, show):
            change.apply()
    write_atomically(workflow, templates.get_template("workflow.yml.j2").render(target=target, extra=spec.kind.extra))

    options = ["--target", target] * (spec != BUNDLED) + ["--python", str(python)] * bool(python)
    commands = (["verify", str(case.parent)], ["fuzz", "--budget", "60s"])
    return "\n".join(
        [
            f"Wrote {case}, {golden} and {workflow}. Next:",
            *(f"  {shlex.join(['hybridcheck', *command, *options])}" for command in commands),
            "For CI, set the repository variable HYBRIDCHECK_SOURCE, as the workflow's first line says.",
            "Shrunk failures go to .hybridcheck/, which belongs in your .gitignore.",
        ]
    )
