"""Finding and importing SGLang, installed or in a folder. `their` has what we use of it, under our names."""

import os
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hybridcheck.core.errors import UsageError
from hybridcheck.session.names import Names, released_version
from hybridcheck.targets.child_options import given
from hybridcheck.targets.project import load_project

their: Any = SimpleNamespace()


class Source:
    lifts_refusal = False  # of the decode radix cache, for the node that is starting

    def __init__(self, folder: str) -> None:
        top = Path(folder).expanduser().resolve()
        if folder:
            roots = [root for root in (top / "python", top) if (root / "sglang/srt").is_dir()]
            if not roots:
                raise UsageError(f"{folder} has no sglang/srt folder; name the top of a checkout or an unpacked wheel")
            sys.path.insert(0, str(roots[0]))
        # A checkout's Rust core is not built, and a change to the Python one should be what runs.
        if folder or given().always_traces:
            os.environ.setdefault("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", "python")
        if not (spec := find_spec("sglang")) or not spec.origin:
            raise UsageError(f"{sys.executable} has no sglang; name an interpreter that has it with --python")
        self.package = Path(spec.origin).resolve().parent
        root, renames = self.package.parent, load_project(top).names or {}
        self.version = released_version(self.package)
        self.names = Names(Path(__file__).parent, self.package / "srt", renames, given().names, root, top, self.version)
        core = os.environ.get("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", "default")
        self.lists_cache = core == "python" and self.names.has("latest")  # the Rust core does not show its nodes
        self.title = " ".join(
            filter(None, ["SGLang", self.version, folder and f"at {folder}", f"with its {core} tree core"])
        )
        if self.names.missing:
            raise self.names.error()

    def definitions(self, names: Iterable[str]) -> list[tuple[str, str]]:
        """The file of each function."""
        return [(str(scope.path), name) for name in names for scope in self.names.sources.modules_with(name)]

    def load(self) -> None:
        self.names.load(their, [*self.names.found])

    def set(self, key: str, **values: object) -> None:
        """Variables at the top of one of its modules."""
        vars(self.names.module(key)).update({self.names.spelled(key, name): value for name, value in values.items()})
