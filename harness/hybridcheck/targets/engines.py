"""In a child process: finds an engine's sources and their driver. The session is imported only for an engine."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from hybridcheck.core.errors import UsageError
from hybridcheck.execution.target import Target
from hybridcheck.targets.child_options import given
from hybridcheck.targets.project import driver_folder, load_project
from hybridcheck.targets.spec import KINDS, TargetSpec

if TYPE_CHECKING:
    from hybridcheck.session import Tree

NEEDS = ("torch", "greenlet", "triton", "xxhash")


def find_engine(spec: TargetSpec) -> "tuple[Tree, Path]":
    if missing := [name for name in NEEDS if not find_spec(name)]:
        needed = " and ".join(f"`{name}`" for name in missing)
        raise UsageError(f"running {spec.kind.engine} needs {needed}; install that for {sys.executable}")
    from hybridcheck.session import Tree, renames

    tree = Tree(spec.kind.engine, KINDS[spec.head].marker, spec.argument)
    renames.add(load_project(tree.top).names or {})
    renames.add(given().names, is_inferred=True)
    return tree, Path(given().driver or driver_folder(spec))


def open_engine(spec: TargetSpec) -> Target:
    tree, folder = find_engine(spec)
    from hybridcheck.session.target import Driven

    return Driven(tree, folder)


def followed_renames() -> dict[str, str]:
    module = sys.modules.get("hybridcheck.session.renames")
    return dict(module.followed) if module else {}
