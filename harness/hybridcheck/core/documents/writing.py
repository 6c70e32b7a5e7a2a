"""A file is replaced whole or not at all."""

import os
from contextlib import suppress
from pathlib import Path

from hybridcheck.core.errors import UsageError


def write_atomically(path: Path, text: str) -> None:
    content = text.encode(errors="backslashreplace")
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(content)
            return
        real = path.resolve()
        real.parent.mkdir(parents=True, exist_ok=True)
        if own := next((folder for folder in real.parents if folder.name == ".hybridcheck"), None):
            # So that a run leaves `git status` as it was. One that is there already may be the user's.
            with suppress(FileExistsError), (own / ".gitignore").open("x") as ignore:
                ignore.write("*\n")
        scratch = real.with_name(f".hybridcheck-{os.getpid()}.tmp")
        try:
            scratch.write_bytes(content)
            scratch.replace(real)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"{path}: cannot write ({error.strerror}); choose another path") from None


def check_writable(path: Path) -> None:
    """For before a long run."""
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
        problem = "it is a folder" if path.is_dir() else f"{nearest} does not allow it"
        raise UsageError(f"{path}: cannot write ({problem}); choose another path")
