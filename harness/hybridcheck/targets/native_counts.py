"""In a child process: has the native libraries of a side of a change write their coverage counts."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path


def write_counts(root: str) -> None:
    """One that was built without coverage has none."""
    mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for path in sorted(each for each in mapped if each.startswith(f"{root}/") and ".so" in Path(each).suffixes):
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            library["__gcov_dump"]()
            library["__gcov_reset"]()
