"""SGLang compiles its page hashing on first use. That is done as the target loads, where no watchdog runs."""

import fcntl
import os
import sys
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch
from torch.utils import cpp_extension

from hybridcheck.session import Undrivable, module_of


def build_now(loader: Callable[[], object]) -> None:
    """If the build fails, the runs that hash a page are inconclusive, and the others go on."""
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"  # where pip puts ninja
    failures: list[Exception] = []

    def load(real: Callable[..., Any], **options: Any) -> Any:
        try:
            return _load_once(real, **options)
        except Exception as error:
            failures.append(error)
            raise

    try:
        with mock.patch.object(cpp_extension, "load", partial(load, cpp_extension.load)):
            loader()
    except RuntimeError as error:
        # SGLang wraps whatever went wrong. Unless that was the compiler, the disk or the platform, it is its own bug.
        if not failures and not isinstance(error.__cause__, OSError | None):
            raise
        setattr(
            module_of(loader), loader.__name__, partial(_refuse, failures[-1] if failures else error.__cause__ or error)
        )


def _load_once(real: Callable[..., Any], sources: list[str], **options: Any) -> Any:
    """Builds are kept by their content. torch keeps them by name, so a base and a tree would rebuild in turn."""
    options.pop("build_directory", None)
    beside = (path for source in sources for path in Path(source).parent.iterdir())
    files = {path.name: path.read_bytes() for path in sorted(beside) if path.is_file() and path.suffix != ".py"}
    digest = sha256(repr((files, options, sys.prefix, sys.version, torch.__version__)).encode()).hexdigest()
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    folder = Path(root, f"hybridcheck-build-{digest[:16]}")  # in which a run with a mutant may delete
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "jobs.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "lock").unlink(missing_ok=True)  # torch's own, which a killed build leaves and it waits for
        for name, content in files.items():
            if not (folder / name).exists() or (folder / name).read_bytes() != content:
                (folder / name).write_bytes(content)
        copies = [str(folder / Path(source).name) for source in sources]
        return real(sources=copies, build_directory=str(folder), **options)


def _refuse(cause: BaseException) -> NoReturn:
    lines = str(cause).splitlines() or [type(cause).__name__]
    reason = next((line for line in lines if "error:" in line or "not found" in line), lines[-1])[:500]
    message = f"SGLang's hashing extension was not built ({reason}); it needs g++, ninja and OpenSSL's headers"
    raise Undrivable(message, part="page hashes")
