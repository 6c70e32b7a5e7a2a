"""In a child process that runs a mutant: a mutation can change a path, so nothing is deleted outside its own folder."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hybridcheck.core.errors import UsageError

DELETING = ("os.remove", "os.rmdir", "os.truncate", "shutil.rmtree")  # Python's audit events
SHARED_MEMORY = "/dev/shm"
BUILD_PREFIX = "hybridcheck-build-"  # of the folders in which a driver keeps an engine's compiled extension


class Deletions:
    def __init__(self) -> None:
        self._refused: list[Path] = []

    def confine(self) -> None:
        self._folders = Path(tempfile.gettempdir()).resolve(), Path(SHARED_MEMORY)
        sys.addaudithook(self._on_event)

    @contextmanager
    def reported(self) -> Iterator[None]:
        """The target may catch a refusal, or crash on it, and neither says anything of the mutant."""
        try:
            yield
        finally:
            if self._refused:
                raise UsageError(f"it would have deleted {self._refused[0]}, which is outside its temporary folder")

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in DELETING or isinstance(arguments[0], int):
            return
        path = Path(os.fsdecode(arguments[0]))
        if event in ("os.remove", "os.rmdir") and arguments[1] != -1:  # in an open folder, as within an `rmtree`
            path = Path(f"/proc/self/fd/{arguments[1]}", path)
        is_link_itself = path.is_symlink() and event != "os.truncate"
        path = path.parent.resolve() / path.name if is_link_itself else path.resolve()
        is_in_our_build = path.parent.name.startswith(BUILD_PREFIX)
        if not is_in_our_build and not any(folder in path.parents for folder in self._folders):
            self._refused.append(path)
            raise PermissionError(f"a run of a mutant may not delete {path}")
