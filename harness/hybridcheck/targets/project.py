"""hybridcheck.yaml, at the top of the user's checkout."""

from pathlib import Path

from msgspec import field

from hybridcheck.core.documents import load_file
from hybridcheck.schedule.case import Strict
from hybridcheck.targets.spec import TargetSpec

FILE_NAME = "hybridcheck.yaml"
FORMAT = 1


class Project(Strict, frozen=True, kw_only=True):
    format: int
    names: dict[str, str] | None = field(default_factory=dict)  # ours: theirs
    scope: list[str] | None = None  # added to the target's own
    exclude: list[str] | None = None  # taken out of it
    cases: list[str] | None = None  # which `check` plays beside the bundled ones
    known: str | None = None  # the default for --known, relative to this file


def load_project(checkout: Path) -> Project:
    path = checkout / FILE_NAME
    return load_file(path, Project, FORMAT) if path.exists() else Project(format=FORMAT)


def known_file(specs: list[TargetSpec]) -> Path | None:
    """The default for --known. Of two sides, the second is the one under test."""
    if specs[-1].kind.place == "here":
        return None
    folder = specs[-1].checkout or Path()
    return folder / name if (name := load_project(folder).known) else None
