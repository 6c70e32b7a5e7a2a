"""From source trees to the targets that run them, with what each one's process must be told."""

import filecmp
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import msgspec

from hybridcheck.changes import native, repository
from hybridcheck.changes.change import Change
from hybridcheck.changes.needs import Side
from hybridcheck.changes.renames import respell
from hybridcheck.changes.scope import ENVIRONMENTS, Scope, matches
from hybridcheck.changes.sources import read_source
from hybridcheck.commands.connector_repository import with_connector
from hybridcheck.commands.settings import Settings, settings_of, settings_of_both
from hybridcheck.core.errors import UsageError
from hybridcheck.core.processes import Guard
from hybridcheck.subjects.base_runs import BaseRuns
from hybridcheck.subjects.known import Known
from hybridcheck.subjects.reach import Reach
from hybridcheck.subjects.review import Purpose
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck.targets.project import FILE_NAME, driver_folder, load_project
from hybridcheck.targets.spec import TargetSpec, recognise


@dataclass(frozen=True)
class Sides:
    """One tree, or a base and then a tree."""

    specs: list[TargetSpec]
    child_options: tuple[ChildOptions, ...]
    reach: Reach
    purpose: Purpose | None = None
    known: list[Known] | None = None  # in place of the file that the options name
    cases: tuple[Path, ...] = ()  # the project's own
    notes: tuple[str, ...] = ()
    base_runs: BaseRuns | None = None
    is_tentative: bool = False  # whether the runs have options of the engine's that nobody has asked for
    doubts: tuple[str, ...] = ()  # unless a change of behaviour is allowed

    def count_native_lines(self, reach: Reach) -> None:
        for side, options in zip(get_args(Side), reversed(self.child_options), strict=False):
            if options.counts_native_lines:
                reach.native.update((side, mark) for mark in native.lines_run(Path(str(options.root))))


def target_in(top: Path, named: TargetSpec | None) -> TargetSpec:
    if not (spec := named or recognise(top)):
        raise UsageError(
            f"{top} is no checkout of LightLLM, SGLang or vLLM; name an adapter with --target module:factory, "
            f"or a connector in {FILE_NAME}, as `hybridcheck init` does for LMCache and UCM"
        )
    if spec.kind.place != "child":
        raise UsageError(f"the target {spec} runs none of your sources; name a checkout, or an adapter")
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
    """With every run traced."""
    scope = _scope(spec, top.resolve(), settings_of(top.resolve(), ["."]))
    return Sides([spec], (_child_options(spec, scope, always_traces=True),), Reach(scope))


def of_checkouts(specs: list[TargetSpec]) -> Sides | None:
    """For `compare`, if both targets are checkouts of one engine."""
    old, new = (spec.checkout for spec in specs)
    if not (old and new and specs[0].kind == specs[1].kind and all(recognise(top) for top in (old, new))):
        return None
    package = specs[1].kind.package
    before, after = ({str(path.relative_to(top)) for path in (top / package).rglob("*.py")} for top in (old, new))
    same = filecmp.cmpfiles(old, new, before & after, shallow=False)[0]
    scope = _scope(specs[1], new.resolve(), settings_of(new.resolve(), ["."]))
    change = Change(old, scope, sorted((before | after) - {*same}), sorted(after), str(old))
    child_options = (
        ChildOptions(root=str(old.resolve()), marks=tuple(change.marks["base"])),
        _with_change(change, _child_options(specs[1], scope)),
    )
    return Sides(specs, child_options, Reach(scope, change))


@dataclass(frozen=True)
class Request:
    """What `check` is asked, beyond its target."""

    folder: Path  # where the user is
    revision: str | None = None
    known: Path | None = None
    runs_anyway: bool = False
    traces: bool = False  # whether the runs must say which of all its lines they ran
    overrides: Mapping[str, Any] = field(default_factory=dict)
    python: str = sys.executable


@contextmanager
def against_base(spec: TargetSpec, request: Request, announce: Callable[[str], None]) -> Iterator[Sides]:
    top = repository.top_of(request.folder).resolve()
    commit = repository.merge_base(top, request.revision)
    places = [*dict.fromkeys([".", *(str(each.relative_to(top)) for each in _folders_in(top, request.folder, spec))])]
    home = home_of(top, request.folder.resolve())
    with closing(Guard()) as guard:
        scratch = guard.folder.resolve()
        snapshot, base = repository.Snapshot(top, commit, scratch / "git"), scratch / "base"
        paths = [path for path in snapshot.changed_files() if ".hybridcheck" not in Path(path).parts]
        scope = _scope_in_repository(spec, top, places, home, request)
        is_set_up = any(Path(path).name == FILE_NAME or matches(path, scope.drivers) for path in paths)
        will_run = request.runs_anyway or any(scope.may_matter(path) or matches(path, scope.drivers) for path in paths)
        command = load_project(home).build
        if will_run or is_set_up:
            snapshot.unpack(base, borrows_builds=not command)
        files = repository.files_of(top)
        settings = settings_of_both(base, top, places, files | {*paths}, request.known, scope.untracked)
        folders = _import_folders(top, _child_options(spec, scope))
        scope = replace(scope, included=settings.scope, excluded=settings.exclude)
        scope = replace(scope, import_folders=tuple(str(each.relative_to(top)) for each in folders))
        _copy_what_the_base_lacks(spec, request, paths, folders, top, base)
        if command and base.exists():
            scope = replace(scope, root=scratch / "tree", is_built=True)
            native.copy_files(top, (path for path in files if ENVIRONMENTS.isdisjoint(Path(path).parts)), scope.root)
        sources = sorted(path for path in files if Path(path).name != FILE_NAME)  # ours lists old names on purpose
        change = Change(base, scope, paths, sources, commit[:9])
        old = _moved(spec, top, base)
        if not spec.kind.engine:
            old = replace(spec, argument=respell(spec.argument, {now: was for was, now in change.renames.items()}))
        base_options = _base_options(folders, top, base, change)
        tree_options = _with_change(change, _child_options(spec, scope, request.traces))
        if command and scope.is_built and (change.needs_runs or request.runs_anyway):
            spec, tree_options = _moved(spec, top, scope.root), _in_copy(tree_options, folders, top, scope.root)
            commands = {repository.moved(home, top, copy): command for copy in (scope.root, base)}
            counts = any(mark.kind == "native" for marks in change.marks.values() for mark in marks)
            announce(f"Building your tree and the base: {command}")
            native.build(commands, request.python, counts, guard)
            base_options = msgspec.structs.replace(base_options, counts_native_lines=counts)
            tree_options = msgspec.structs.replace(tree_options, counts_native_lines=counts)
        reach = Reach(scope, change, base_is_head=commit == repository.commit_of(top, "HEAD"))
        sides = Sides([old, spec], (base_options, tree_options), reach, None, settings.known, settings.cases)
        yield replace(sides, notes=settings.notes, doubts=settings.doubts)


def _scope_in_repository(spec: TargetSpec, top: Path, places: list[str], home: Path, request: Request) -> Scope:
    """By the working tree's settings alone, since the base may not need to be unpacked."""
    untracked = frozenset(repository.untracked_files(top))
    scope = replace(_scope(spec, top, settings_of(top, places)), untracked=untracked)
    scope = with_connector(scope, home, request.overrides)
    if spec.kind.engine and (driver := driver_folder(spec)).is_relative_to(top):
        scope = replace(scope, drivers=(str(driver.relative_to(top)),))
    return scope


def _copy_what_the_base_lacks(
    spec: TargetSpec, request: Request, changed: Sequence[str], folders: list[Path], top: Path, base: Path
) -> None:
    """An adapter, or a connector's hooks, that the change adds."""
    may_have_moved = any(path.endswith(".py") and not (top / path).exists() for path in changed)
    if not (spec.kind.engine or may_have_moved):
        _copy_new_adapter(spec, folders, top, base)
    if base.exists() and (hooks := request.overrides.get("connector_hooks")):
        _copy_to_base(str(hooks), folders, top, base)


def home_of(top: Path, folder: Path) -> Path:
    """The one whose hybridcheck.yaml says what to run and how to build it."""
    return folder if (folder / FILE_NAME).exists() else top


def _moved(spec: TargetSpec, top: Path, copy: Path) -> TargetSpec:
    return replace(spec, argument=str(repository.moved(spec.checkout, top, copy))) if spec.checkout else spec


def _folders_in(top: Path, folder: Path, spec: TargetSpec) -> list[Path]:
    """Those, beside the top, that may have a hybridcheck.yaml."""
    folders = (each.resolve() for each in (folder, spec.checkout) if each)
    return [each for each in folders if each.is_relative_to(top)]


def _scope(spec: TargetSpec, top: Path, settings: Settings) -> Scope:
    """An engine that is not in this repository is to it as an adapter's libraries are."""
    scope = Scope(top, included=settings.scope, excluded=settings.exclude)
    home = (spec.checkout or top).resolve()
    kind = spec.kind.in_folder(home)
    if not (kind.marker and home.is_relative_to(top) and (home / kind.marker).is_dir()):
        return scope

    def from_top(*entries: str) -> tuple[str, ...]:
        return tuple(os.path.normpath(home.relative_to(top) / entry) for entry in entries)

    scope = replace(scope, traced=(*from_top(*kind.cache), *settings.scope))
    folders = from_top(kind.package_folder)
    return replace(
        scope, package=from_top(kind.package)[0], unrelated=from_top(*kind.unrelated), import_folders=folders
    )


def _child_options(spec: TargetSpec, scope: Scope, always_traces: bool = False) -> ChildOptions:
    options = ChildOptions(always_traces=always_traces)
    if spec.kind.cache:  # or all is traced that is no library's
        entries = scope.traced if scope.is_connector else scope.included
        patterns = tuple(f"{scope.root / entry}{end}" for entry in entries for end in ("", "/*"))
        options = msgspec.structs.replace(options, scope=patterns)
    if scope.package and (spec.kind.package_folder or scope.is_connector):
        options = msgspec.structs.replace(options, imports=(str((scope.root / scope.package).parent),))
    return options


def _with_change(change: Change, options: ChildOptions) -> ChildOptions:
    files = map(change.scope.place, change.texts)
    return msgspec.structs.replace(
        options,
        names=change.renames,
        scope=(*options.scope, *files) if change.scope.package else options.scope,
        root=str(change.scope.root),
        marks=tuple(change.marks["tree"]),
    )


def _import_folders(top: Path, tree: ChildOptions) -> list[Path]:
    entries = [*tree.imports, ".", *os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path, str(top)]
    folders = dict.fromkeys(Path(entry).resolve() for entry in entries if entry)
    return [folder for folder in folders if folder.is_relative_to(top)]


def _copy_new_adapter(spec: TargetSpec, folders: list[Path], top: Path, base: Path) -> None:
    """One that is newer than the base. It must import from there, or the working tree would be compared with itself."""
    copies = [repository.moved(folder, top, base) for folder in folders]
    in_base = {path.stem for copy in copies for path in copy.glob("*")}
    for folder in folders:
        imported = re.findall(r"(?m)^\s*(?:from|import) (\w*)", read_source(_file_of(spec.head, folder)))
        if not in_base.union([""]).isdisjoint(imported):
            _copy_to_base(spec.head, [folder], top, base)


def _copy_to_base(module: str, folders: list[Path], top: Path, base: Path) -> None:
    """Copies the working tree's file for it to the base, if that has none."""
    for own in (_file_of(module, folder) for folder in folders):
        if own.exists() and not (copy := repository.moved(own, top, base)).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(own, copy)


def _file_of(module: str, folder: Path) -> Path:
    return folder / f"{module.replace('.', '/')}.py"


def _base_options(folders: list[Path], top: Path, base: Path, change: Change) -> ChildOptions:
    off_limits = frozenset(change.scope.place(path) for path in change.paths if path in change.texts)
    names, marks = load_project(top).names or {}, tuple(change.marks["base"])
    return _in_copy(ChildOptions(off_limits=off_limits, names=names, root=str(base), marks=marks), folders, top, base)


def _in_copy(options: ChildOptions, folders: list[Path], top: Path, copy: Path) -> ChildOptions:
    """All that the working tree would import from the repository, this side must import from its copy."""
    imports = tuple(str(own) for folder in folders if (own := repository.moved(folder, top, copy)).is_dir())
    here = repository.moved(".", top, copy)
    return msgspec.structs.replace(options, folder=str(here if here.is_dir() else copy), imports=imports)
