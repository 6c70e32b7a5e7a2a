"""`export`: from a failing case to a folder with a server command, a script and a draft report."""

from collections.abc import Iterator
from pathlib import Path

from hybridcheck.checks.oracle import Oracle
from hybridcheck.core.documents import check_writable, write_atomically
from hybridcheck.core.errors import UsageError
from hybridcheck.core.findings import by_nearness
from hybridcheck.export.engines import ENGINES
from hybridcheck.export.folder import conditions_of, files_of, needs_small_pools
from hybridcheck.export.scheduler_test import scheduler_test
from hybridcheck.export.study import Study
from hybridcheck.schedule.case import under_policy, without_expectations
from hybridcheck.schedule.files import load_cases
from hybridcheck.subjects.base import Selection, Subject
from hybridcheck.subjects.records import records_for
from hybridcheck.subjects.results import Result
from hybridcheck.targets.spec import TargetSpec


def check_export(spec: TargetSpec, folder: Path) -> None:
    """Before the engine is started."""
    if spec.kind.engine not in ENGINES:
        raise UsageError(f"{spec} has no server command to export; give --target vllm, sglang or lightllm:PATH")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} is already there, so nothing was written; name a new or an empty folder")
    check_writable(folder / "report.md")


def export(
    subject: Subject, spec: TargetSpec, path: Path, selection: Selection, python: str, folder: Path
) -> Iterator[str]:
    """Yields what to tell the user."""
    failure, engine = _first_failure(subject, path, selection), spec.kind.engine
    study = Study(subject, failure, by_nearness(failure.findings)[0].signature, ENGINES[engine])
    study.run(selection.on_progress)
    plan = Oracle(study.case, "witness").plan(study.result.mode)
    options = subject.targets[0].server_options(plan, needs_small_pools(study, engine))
    records = {each.name: each for each in records_for(spec.kind.findings, study.signature, study.case, plan.mode)}
    record = records.get(path.stem) or next(iter(records.values()), None)  # a record's own case has its name
    files = files_of(study, engine, options, subject.capabilities, record)
    if study.needs_exact_step or study.unforceable:
        selection.on_progress("trying it on the scheduler alone")
        if test := scheduler_test(study, spec, subject.capabilities.release, options, python):
            files["test_scheduler.py"] = test
            files["report.md"] += "\n`pytest test_scheduler.py` shows it on vLLM's own scheduler, with no GPU.\n"
    for name, text in files.items():
        write_atomically(folder / name, text)
    (folder / "serve.sh").chmod(0o755)
    yield f"Wrote {', '.join(files)} in {folder}, for {study.signature}."
    yield from conditions_of(study, engine)


def _first_failure(subject: Subject, path: Path, selection: Selection) -> Result:
    files = load_cases([path], selection.overrides)
    if len(files) > 1:
        raise UsageError(f"{path} has {len(files)} cases; give export a file with one")
    if lacking := subject.lacks(case := files[0].case):
        raise UsageError(f"{path} cannot run on this target, which lacks {', '.join(lacking)}")
    case = under_policy(without_expectations(case), subject.capabilities.policies.get(case.family))
    modes = tuple(mode for mode in selection.modes(subject) if mode in case.modes)
    for result in subject.check(case, "witness", modes):
        if result.findings:
            return result
    raise UsageError(f"{path} does not fail on this target, so there is nothing to export; see `hybridcheck verify`")
