"""What hybridcheck.yaml says. For a change it is read on both sides, so that a change cannot narrow its own test."""

import os
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from hybridcheck.changes.repository import moved
from hybridcheck.changes.scope import matches
from hybridcheck.core.errors import UsageError
from hybridcheck.subjects.known import Known, load_known
from hybridcheck.targets.project import FILE_NAME, load_project


@dataclass(frozen=True)
class Settings:
    scope: tuple[str, ...] = ()  # from the top, as is the next
    exclude: tuple[str, ...] = ()
    cases: tuple[Path, ...] = ()
    known: list[Known] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()  # unless a change of behaviour is allowed


def settings_of(top: Path, folders: Sequence[str], known_file: Path | None = None) -> Settings:
    """Of the files in those folders together. `known_file` takes the place of those that they name."""
    scope, exclude, cases, known_files = list[str](), list[str](), list[Path](), list[Path]()
    for folder in folders:
        project = load_project(top / folder)
        scope += (os.path.normpath(Path(folder, entry)) for entry in project.scope or ())
        exclude += (os.path.normpath(Path(folder, entry)) for entry in project.exclude or ())
        cases += (Path(os.path.relpath(top / folder / entry)) for entry in project.cases or ())
        if project.known:
            known_files.append(top / folder / project.known)
    known = [entry for path in ([known_file] if known_file else known_files) for entry in load_known(path)]
    return Settings(tuple(scope), tuple(exclude), tuple(cases), known)


def settings_of_both(
    base: Path, top: Path, folders: Sequence[str], files: Set[str], known_file: Path | None, untracked: Set[str]
) -> Settings:
    """Either side can widen the scope. Only both can exclude a file, or accept a finding."""
    now, before = settings_of(top, folders, known_file), Settings()
    with suppress(UsageError):  # the change may be the one that adds or mends the file
        before = settings_of(base, folders, known_file and moved(known_file, top, base))
    if not base.exists():  # nothing that matters has changed
        before = now
    accepted = [replace(entry, reason="") for entry in before.known]
    name = os.path.relpath(known_file.resolve(), top) if known_file else ""
    is_own_word = bool(known_file) and (name in untracked or name not in files)  # it is no part of the change
    known = [entry for entry in now.known if is_own_word or replace(entry, reason="") in accepted]
    notes = [
        f"This change adds the known finding {entry.signature}, which excuses nothing until it is merged."
        for entry in now.known
        if entry not in known
    ]
    notes += (
        f"This change excludes {entry} from the scope, which has no effect until it is merged."
        for entry in now.exclude
        if entry not in before.exclude
    )
    notes += (
        f"{entry}, in the scope of {FILE_NAME}, matches no file."
        for entry in now.scope
        if not any(matches(path, [entry]) for path in files)
    )
    exclude = tuple(entry for entry in now.exclude if entry in before.exclude)
    doubts = (doubt for folder in folders for doubt in _narrowed(base / folder, top / folder))
    return Settings((*now.scope, *before.scope), exclude, now.cases, known, tuple(notes), tuple(doubts))


def _narrowed(base: Path, tree: Path) -> Iterator[str]:
    """The runs follow the working tree's file, so what only the base's would run has not been tested."""
    try:
        before, now = load_project(base), load_project(tree)
    except UsageError:
        return
    if not before.target:
        return
    if (before.target, before.overrides or {}) != (now.target, now.overrides or {}):
        yield f"this change alters `target` or `set` in {FILE_NAME}, so the base's set-up was not tested"
    elif now.families and not set(now.families) >= set(before.families or ["all"]):
        yield f"this change narrows `families` in {FILE_NAME}, so the others were not tested"
