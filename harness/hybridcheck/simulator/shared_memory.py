"""Shared memory that is private to this process, so that runs cannot meet in it and even a crash leaves none behind."""

import mmap
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from multiprocessing import shared_memory
from typing import Any

from hybridcheck.execution.blame import LibraryError
from hybridcheck.simulator.patching import patch
from hybridcheck.simulator.world import world

HEAP_BYTES = 1 << 20
FOLDER = "/dev/shm"


class SegmentExists(LibraryError, FileExistsError):
    pass


class NoSegment(LibraryError, FileNotFoundError):
    pass


class SharedMemory:
    def __init__(self, name: str, create: bool = False, size: int = 0, track: bool = True) -> None:
        self._segments = segments = world.process.segments
        if create == (name in segments):
            raise (SegmentExists if create else NoSegment)(
                "shared-memory", f"the segment {name} is {'already' if create else 'not'} there"
            )
        if create:
            # A mapping costs nothing until it is touched, and then far more than the heap does.
            segments[name] = mmap.mmap(-1, int(size), mmap.MAP_PRIVATE) if size > HEAP_BYTES else bytearray(size)
        self.name, self.buf, self.size = name, memoryview(segments[name]), len(segments[name])

    def close(self) -> None:
        pass

    def unlink(self) -> None:
        self._segments.pop(self.name, None)


class _Folder:
    def __init__(self) -> None:
        self.path = tempfile.mkdtemp()
        world.at_end.callback(shutil.rmtree, self.path)


def install_segments() -> None:
    patch(shared_memory, SharedMemory=SharedMemory)


def install_files() -> None:
    """Files in /dev/shm are kept in a scratch folder, which each run has afresh."""
    patch(os, **{name: partial(_redirected, getattr(os, name)) for name in ("open", "unlink", "stat", "statvfs")})


def _redirected(call: Callable[..., Any], path: Any, *arguments: Any, **keywords: Any) -> Any:
    if isinstance(path, str) and path.startswith(FOLDER):
        path = world.shared(_Folder).path + path.removeprefix(FOLDER)
    return call(path, *arguments, **keywords)
