"""A repository whose own code is a connector, and which `check` runs under an installed engine."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybridcheck.changes.scope import Scope
from hybridcheck.schedule.connectors import KNOWN_CONNECTORS, KnownConnector, known_connector
from hybridcheck.schedule.fixed import NAME_KEYS
from hybridcheck.targets.scopes import IN_ANY_REPOSITORY

PACKAGE_FOLDERS = (".", "src", "python")


def connector_in(folder: Path) -> KnownConnector | None:
    """The one that a folder is a checkout of."""
    own = (each for each in KNOWN_CONNECTORS if each.package)
    return next((each for each in own if (folder / each.package / "integration" / each.policy).is_dir()), None)


def package_in(home: Path, overrides: Mapping[str, Any]) -> Path | None:
    """That of the connector which `overrides` name."""
    known = known_connector(overrides)
    names = [known.package] if known else [str(overrides.get(key) or "").rpartition(":")[0] for key in NAME_KEYS]
    packages = (home / folder / name.partition(".")[0] for name in names if name for folder in PACKAGE_FOLDERS)
    return next(filter(Path.is_dir, packages), None)


def import_from(home: Path, overrides: Mapping[str, Any]) -> None:
    """Or a child would run an installed copy of the connector, which UCM's wheel imports as the interpreter starts."""
    if package := package_in(home.resolve(), overrides):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")]))


def with_connector(scope: Scope, home: Path, overrides: Mapping[str, Any]) -> Scope:
    """If the connector that `overrides` name is a package in `home`, that is to `check` as an engine's would be."""
    if scope.package or not (package := package_in(home, overrides)):
        return scope

    def from_top(path: Path) -> str:
        return os.path.relpath(path, scope.root)

    return replace(
        scope,
        package=from_top(package),
        traced=(from_top(package), *scope.included),
        unrelated=tuple(from_top(home / entry) for entry in IN_ANY_REPOSITORY),
        import_folders=(from_top(package.parent),),
        is_connector=True,
    )
