"""From source trees to the targets that run them, with what each one's process must be told."""

import filecmp
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from hybridcheck.changes import repository
from hybridcheck.changes.change import PROSE, Change, Scope
from hybridcheck.changes.diff import read_source
from hybridcheck.changes.renames import respell
from hybridcheck.core.errors import UsageError
from hybridcheck.core.processes import Guard
from hybridcheck.subjects.reach import Reach
from hybridcheck.subjects.review import Purpose
from hybridcheck.targets.probe import Probe
from hybridcheck.targets.project import load_project
from hybridcheck.targets.spec import KINDS, TargetSpec, parse_target, recognise

MAX_OFF_LIMITS = 300  # files, which go in a child's environment


@dataclass(frozen=True)
class Sides:
    """One tree, or a base and then a tree."""

    specs: list[TargetSpec]
    probes: tuple[Probe, ...]
    reach: Reach
    purpose: Purpose | None = None


def target_in(top: Path, named: TargetSpec | None, python: str | None = None) -> TargetSpec:
    if not (spec := named or recognise(top)):
        raise UsageError(
            f"{top} is no checkout of LightLLM, SGLang or vLLM; name an adapter with --target module:factory"
        )
    if spec.kind.place != "child":
        raise UsageError(f"the target {spec} runs none of your sources; name a checkout, or an adapter")
    if not named and (needs := spec.kind.needs) and spec.kind is KINDS[spec.head] and not _home_of(needs[0], python):
        return parse_target(needs[1])
    return spec


def as_installed(spec: TargetSpec, python: str | None) -> TargetSpec:
    """A folder of installed packages is as good as an unpacked wheel."""
    if not spec.kind.takes_checkout or spec.checkout:
        return spec
    return replace(
        spec, argument=_home_of(spec.kind.marker.removeprefix(f"{spec.kind.package_folder}/").split("/")[0], python)
    )


def _home_of(package: str, python: str | None) -> str:
    """The folder that an interpreter would import it from, if any."""
    code = f"import importlib.util as u, pathlib as p; print(p.Path(u.find_spec({package!r}).origin).parents[1])"
    with suppress(OSError):  # an interpreter that cannot be run is reported when the target starts
        return subprocess.run([python or sys.executable, "-c", code], capture_output=True, text=True).stdout.strip()
    return ""


def alone(spec: TargetSpec, top: Path) -> Sides:
    own = load_project(top).scope or ()
    scope = Scope(top.resolve(), (*spec.kind.scope, *map(os.path.normpath, own)), takes_loaded=not spec.kind.scope)
    patterns = [f"{scope.root / entry}{end}" for entry in own for end in ("", "/*")] if spec.kind.scope else []
    imports = (str(scope.root / spec.kind.package_folder),) * bool(spec.kind.package_folder)
    return Sides([spec], (Probe(imports=imports, always_traces=True, scope=tuple(patterns)),), Reach(scope))


def of_checkouts(specs: list[TargetSpec]) -> Sides | None:
    """For `compare`, if both targets are checkouts of one engine."""
    old, new = (spec.checkout for spec in specs)
    if not (old and new and specs[0].kind == specs[1].kind and all(recognise(top) for top in (old, new))):
        return None
    package = specs[1].kind.marker.rpartition("/")[0]
    before, after = ({str(path.relative_to(top)) for path in (top / package).rglob("*.py")} for top in (old, new))
    same = filecmp.cmpfiles(old, new, before & after, shallow=False)[0]
    tree = alone(specs[1], new)
    tree.reach.change = Change(old, tree.reach.scope, sorted((before | after) - {*same}), sorted(after), str(old))
    return Sides(specs, (Probe(), _told_of(tree.reach.change, tree.probes[0])), tree.reach)


@contextmanager
def against_base(
    spec: TargetSpec, top: Path, revision: str | None, runs_anyway: bool, is_named: bool
) -> Iterator[Sides]:
    commit, tree = repository.merge_base(top, revision), alone(spec, top)
    paths = [path for path in repository.changed_files(top, commit) if ".hybridcheck" not in Path(path).parts]
    if (deeper := spec.kind.deeper) and not is_named and any(Scope(top, deeper[1]).holds(path, {}) for path in paths):
        spec = replace(spec, head=deeper[0])
    with closing(Guard()) as guard:
        base = guard.folder.resolve() / "base"
        if runs_anyway or not all(path.endswith(PROSE) for path in paths):
            repository.unpack(top, commit, guard.folder.resolve())
        folders = _import_folders(top, tree.probes[0])
        may_have_moved = any(path.endswith(".py") and not (top / path).exists() for path in paths)
        if not (spec.kind.scope or may_have_moved):
            _lend_adapter(spec, folders, top, base)
        sources = sorted(path for path in repository.files_of(top) if path.endswith(".py"))
        tree.reach.change = change = Change(base, tree.reach.scope, paths, sources, commit[:9])
        old = replace(spec, argument=str(repository.moved(spec.checkout, top, base))) if spec.checkout else spec
        if not spec.kind.scope:
            old = replace(spec, argument=respell(spec.argument, {now: was for was, now in change.renames.items()}))
        probes = _base_probe(folders, top, base, change), _told_of(change, tree.probes[0])
        yield Sides([old, spec], probes, tree.reach)


def _told_of(change: Change, probe: Probe) -> Probe:
    files = (file for file in change.files if file.changed and "triton.jit" in file.new_text)
    kernels = tuple(change.scope.place(file.path) for file in files)
    return msgspec.structs.replace(probe, names=change.renames, kernels=kernels)


def _import_folders(top: Path, tree: Probe) -> list[Path]:
    entries = [*tree.imports, ".", *os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path, str(top)]
    folders = dict.fromkeys(Path(entry).resolve() for entry in entries if entry)
    return [folder for folder in folders if folder.is_relative_to(top)]


def _lend_adapter(spec: TargetSpec, folders: list[Path], top: Path, base: Path) -> None:
    """One that is newer than the base. It must import from there, or the working tree would be compared with itself."""
    copies = [repository.moved(folder, top, base) for folder in folders]
    theirs = {path.stem for copy in copies for path in copy.glob("*")}
    for own in (folder / f"{spec.head.replace('.', '/')}.py" for folder in folders):
        imported = re.findall(r"(?m)^\s*(?:from|import) (\w*)", read_source(own))
        if not theirs.union([""]).isdisjoint(imported) and not (copy := repository.moved(own, top, base)).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(own, copy)


def _base_probe(folders: list[Path], top: Path, base: Path, change: Change) -> Probe:
    """All that the working tree's side imports from the repository, this one must import from its copy."""
    imports = tuple(str(copy) for folder in folders if (copy := repository.moved(folder, top, base)).is_dir())
    here = repository.moved(".", top, base)
    off_limits = tuple(change.scope.place(file.path) for file in change.files[:MAX_OFF_LIMITS])
    return Probe(str(here if here.is_dir() else base), imports, off_limits, load_project(top).names or {})
