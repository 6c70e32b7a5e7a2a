"""`driver copy` and `driver test`: an engine's repository takes over its driver, and tries it."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import yaml
from msgspec.structs import replace

from hybridcheck.checks.run import Run
from hybridcheck.core.documents import check_writable, write_atomically
from hybridcheck.core.errors import UsageError
from hybridcheck.execution.target import Target
from hybridcheck.execution.trace import Planted
from hybridcheck.schedule.case import Case, Mode
from hybridcheck.schedule.files import bundled_cases, known_defects, load_cases
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import open_target
from hybridcheck.targets.project import FILE_NAME, FORMAT, bundled_driver, driver_folder, load_project
from hybridcheck.targets.spec import TargetSpec, recognise

PLANTED_CASES = ("full/prefix_cache.yaml", "linear_full/any_policy.yaml")  # the first that the engine can run
# The mode that each fault is planted in, and the kinds of finding that count as catching it.
FAULTS: dict[Planted, tuple[Mode, tuple[str, ...]]] = {
    "wrong KV": ("normal", ("state",)),
    "lost hit": ("normal", ("hit",)),
    "leaked slot": ("normal", ("accounting",)),
    "torn handoff": ("pd", ("state", "crash")),
}


@dataclass(frozen=True)
class Outcome:
    is_ok: bool
    text: str


def engine_in(top: Path) -> TargetSpec:
    if not (spec := recognise(top)):
        raise UsageError(f"{top} is no checkout of LightLLM, SGLang or vLLM; name the top of one")
    return spec


def copy_driver(top: Path, name: str) -> str:
    """Returns what to tell the user."""
    spec, project, folder = engine_in(top), top / FILE_NAME, top / name
    if own := load_project(top).driver:
        folder = top / own
    if Path(os.path.relpath(folder, top)).parts[:1] in ((), ("..",)) or folder.is_relative_to(top / spec.kind.package):
        raise UsageError(
            f"the driver cannot be {folder}; name a folder in the checkout, and outside the engine's package"
        )
    if folder.exists() or folder.is_symlink():
        raise UsageError(f"{folder} is already there, so nothing was written; edit it, or move it away")
    text = None if own else _naming(project, folder.relative_to(top).as_posix())
    for path in (project, folder / "__init__.py"):
        check_writable(path)
    shutil.copytree(bundled_driver(spec), folder, ignore=shutil.ignore_patterns("__pycache__"))
    if text:
        write_atomically(project, text)
    return (
        f"Copied the driver of {spec.kind.engine} to {folder}, which {project} names.\n"
        f"Mend it there, try it with `hybridcheck driver test {top} --python EXE`, and commit both with your change."
    )


def try_driver(top: Path, python: str | None, show: Callable[[str], None]) -> Iterator[Outcome]:
    spec = engine_in(top)
    with closing(open_target(spec, python)) as target:
        yield Outcome(True, f"the driver in {driver_folder(spec)} starts {target.capabilities.description}")
        yield from trial(spec, target, show)


def trial(spec: TargetSpec, target: Target, show: Callable[[str], None]) -> Iterator[Outcome]:
    subject = SingleTarget(target)
    files = (file for name in PLANTED_CASES for file in load_cases([bundled_cases() / name]))
    case = next(each.case for each in files if not subject.lacks(each.case))
    yield from _fit(subject, [bundled_cases(), known_defects() / spec.kind.findings], show)
    [plain] = subject.check(case, "witness", ("normal",))
    if plain.findings:
        yield Outcome(False, f"a plain case fails with no fault planted ({plain.findings[0].message})")
    for fault in (fault for fault in FAULTS if FAULTS[fault][0] in subject.capabilities.modes):
        show(f"planting a fault: {fault}")
        yield _catch(subject, case, fault)


def _naming(project: Path, folder: str) -> str:
    """The file's text with one line more, so that its comments stay."""
    text = project.read_text("utf-8-sig") if project.exists() else f"format: {FORMAT}\n"
    longer = text.rstrip("\n") + "\n" + yaml.safe_dump({"driver": folder})
    try:
        if yaml.safe_load(longer) == yaml.safe_load(text) | {"driver": folder} and "driver" not in yaml.safe_load(text):
            return longer
    except yaml.YAMLError:
        pass
    raise UsageError(f"a line cannot be added to {project}; write `driver: {folder}` there, and run this again")


def _fit(subject: SingleTarget, folders: list[Path], show: Callable[[str], None]) -> Iterator[Outcome]:
    misfits, undriven = dict[str, str](), dict[str, str]()
    for file in load_cases(folders):
        if not subject.lacks(file.case):
            show(f"playing {file.name}")
            oracle = subject.oracle(file.case, "witness")
            for mode in (mode for mode in file.case.modes if mode in subject.capabilities.modes):
                trace = subject.target.run(oracle.plan(mode))
                misfits |= trace.misfits
                if trace.undriven and not trace.misfits and trace.undriven[0] != "options":
                    undriven.setdefault(*trace.undriven)
    yield from (Outcome(False, reason) for reason in dict.fromkeys(undriven.values()))
    for probe in subject.capabilities.probes:
        if probe in misfits:
            yield Outcome(False, misfits[probe])
        elif not undriven:  # or it may not have been tried
            yield Outcome(True, f"the probe `{probe}` fits")


def _catch(subject: SingleTarget, case: Case, fault: Planted) -> Outcome:
    (mode, kinds), oracle, results = FAULTS[fault], subject.oracle(case, "witness"), []
    for plan in (oracle.plan(mode), replace(oracle.plan(mode), planted=fault)):
        results.append(subject.judge(case, Run(oracle.case, plan, oracle, subject.target.run(plan))))
    usual = {finding.signature for finding in results[0].findings}
    caught = [each.signature for each in results[1].findings if each.kind in kinds and each.signature not in usual]
    if caught:
        return Outcome(True, f"a planted fault, {fault}, is caught as {caught[0]}")
    return Outcome(False, f"a planted fault, {fault}, is not caught")
