"""hybridcheck.yaml, at the top of the user's checkout."""

from pathlib import Path
from typing import Any

from msgspec import field

from hybridcheck.core.documents import load_file
from hybridcheck.core.errors import UsageError
from hybridcheck.schedule.case import Strict
from hybridcheck.targets.spec import TargetSpec

FILE_NAME = "hybridcheck.yaml"
FORMAT = 1


class Project(Strict, frozen=True, kw_only=True):
    format: int
    names: dict[str, str] | None = field(default_factory=dict)  # the driver's name: upstream's
    scope: list[str] | None = None  # added to the target's own
    exclude: list[str] | None = None  # taken out of it
    cases: list[str] | None = None  # which `check` plays beside the bundled ones
    known: str | None = None  # the default for --known, relative to this file
    driver: str | None = None  # the folder of the checkout's own driver, relative to this file
    target: str | None = None  # the default for --target. The next two apply only to it
    overrides: dict[str, Any] | None = field(default=None, name="set")  # defaults for --set
    families: list[str] | None = None  # the default for --family
    build: str | None = None  # a shell command that builds the native code in place


def load_project(checkout: Path) -> Project:
    path = checkout / FILE_NAME
    return load_file(path, Project, FORMAT) if path.exists() else Project(format=FORMAT)


def known_file(specs: list[TargetSpec]) -> Path | None:
    """The default for --known. Of two sides, the second is the one under test."""
    if specs[-1].kind.place == "here":
        return None
    folder = specs[-1].checkout or Path()
    return folder / name if (name := load_project(folder).known) else None


def bundled_driver(spec: TargetSpec) -> Path:
    return Path(__file__).resolve().parents[1] / "drivers" / spec.kind.engine.lower()


def driver_folder(spec: TargetSpec) -> Path:
    """The checkout's own, if it names one."""
    top = spec.checkout or Path()
    if not (name := load_project(top).driver):
        return bundled_driver(spec)
    if not (top / name / "__init__.py").is_file():
        raise UsageError(f"{top / FILE_NAME} names the driver {name}, and there is none; run `hybridcheck driver copy`")
    return (top / name).resolve()
