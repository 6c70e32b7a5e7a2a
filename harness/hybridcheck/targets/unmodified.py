"""Starts an engine's own server, as `python -m hybridcheck.targets.unmodified FOLDER SCRATCH FLAGS...`."""

import logging
import marshal
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from hybridcheck.core.errors import TargetFault, UsageError
from hybridcheck.execution.unmodified import ERRORS_FILE, LOCK_FILE, ORDER_FILE, REACHED_FILE, Launching, Raised
from hybridcheck.targets.child_options import ChildOptions, given
from hybridcheck.targets.engines import find_engine
from hybridcheck.targets.loader import Loader
from hybridcheck.targets.spec import parse_target

# What takes long to import, and each of the server's processes would import for itself.
PRELOADED = (
    "torch._dynamo", "transformers.modeling_utils", "transformers.processing_utils", "fastapi",
    "transformers.models.auto.tokenization_auto", "transformers.models.auto.processing_auto",
)  # fmt: skip


class Logged(set[Any]):
    """Each new member is written down at once, since the process will be killed."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def add(self, member: Any) -> None:
        if member not in self:
            super().add(member)
            _append(self._path, member)


class SharingLoader(Loader):
    """A file of the engine's is given its marks once for all the processes."""

    def __init__(self, options: ChildOptions, folder: Path) -> None:
        super().__init__(options, lambda: Logged(folder / REACHED_FILE))
        self._folder = folder

    def compile(self, loader: Any) -> Any:
        kept = self._folder / f"{xxhash.xxh3_64_hexdigest(os.fsencode(loader.path))}.code"
        if kept.exists():
            return marshal.loads(kept.read_bytes())
        code = super().compile(loader)
        (draft := kept.with_suffix(f".{os.getpid()}-{threading.get_ident()}")).write_bytes(marshal.dumps(code))
        draft.replace(kept)
        return code


def start(folder: Path, scratch: Path, flags: list[str]) -> None:
    order = msgspec.json.decode((folder / ORDER_FILE).read_bytes(), type=Launching)
    if missing := [name for name in order.needs if not find_spec(name)]:
        raise UsageError(f"{sys.executable} lacks {', '.join(missing)}; install hybridcheck's `lightllm` extra for it")
    tree, _ = find_engine(parse_target(order.target))
    from hybridcheck.simulator.processes import absent, device, forks, janitor, loopback

    os.chdir(scratch)
    janitor.start(folder / LOCK_FILE)
    if order.device == "cpu":  # torch imports Triton, whose own functions, such as `tl.sum`, read this as they are made
        os.environ["TRITON_INTERPRET"] = "1"
    for name in PRELOADED:
        import_module(name)
    loopback.install(scratch)
    if order.device == "cpu":
        device.install(scratch)
        absent.install(tree.folder)
    SharingLoader(msgspec.structs.replace(given(), root=given().root or str(tree.top)), folder)
    _watch_errors(lambda error, is_fatal: _append(folder / ERRORS_FILE, _raised(error, is_fatal, tree.folder)))
    forks.install(scratch)
    sys.argv[1:] = flags
    try:
        runpy.run_module(order.module, run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        if isinstance(ending.code, int) and ending.code:
            os._exit(ending.code)  # or Python would wait for the processes that it has left running
        raise


def _watch_errors(note: Callable[[BaseException, bool], None]) -> None:
    make_record, run_process = logging.getLogRecordFactory(), BaseProcess.run

    def record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        made = make_record(*arguments, **keywords)
        if made.levelno >= logging.ERROR and (error := sys.exception()):
            note(error, False)
        return made

    def on_uncaught(kind: type[BaseException], error: Any, *others: object) -> None:
        if isinstance(error, Exception):
            traceback.print_exception(error)
            note(error, True)

    def run(process: BaseProcess) -> None:
        try:
            run_process(process)
        except Exception as error:
            note(error, True)
            raise

    def dump(kind: type[BaseException], error: BaseException, *others: Any, **keywords: Any) -> Any:
        note(error, False)  # its caller, in another process, will have only the text of its traceback
        return dump_remote(kind, error, *others, **keywords)

    if find_spec("rpyc"):
        vinegar: Any = import_module("rpyc.core.vinegar")
        dump_remote, vinegar.dump = vinegar.dump, dump
    logging.setLogRecordFactory(record)
    sys.excepthook, threading.excepthook = on_uncaught, lambda details: on_uncaught(*details[:2])
    BaseProcess.run = run  # type: ignore[method-assign,assignment]


def _raised(error: BaseException, is_fatal: bool, package: Path) -> Raised:
    from hybridcheck.session.misfits import is_ours

    while error.__cause__ and not isinstance(error, TargetFault):  # Triton's interpreter wraps what a kernel raises
        error = error.__cause__
    places = [*traceback.walk_tb(error.__traceback__)]
    codes = ((frame.f_code, line) for frame, line in places)
    frames = [
        (each.co_filename, line, each.co_name) for each, line in codes if each.co_filename.startswith(f"{package}/")
    ]
    if isinstance(error, SyntaxError) and str(error.filename).startswith(f"{package}/"):
        frames.append((str(error.filename), error.lineno or 0, "<module>"))
    innermost = str(places[-1][0].f_globals.get("__name__")) if places else ""
    was_raised_by_us = innermost.startswith(("hybridcheck", "triton."))  # whose interpreter lacks some of the language
    ours = not isinstance(error, TargetFault) and (was_raised_by_us or is_ours(error, package.name) or not frames)
    return Raised(type(error).__name__, " ".join(str(error).split()), tuple(frames), ours, is_fatal)


def _append(path: Path, value: object) -> None:
    """In one write, so that the lines of several processes do not mix."""
    with path.open("ab", buffering=0) as file:
        file.write(msgspec.json.encode(value) + b"\n")


if __name__ == "__main__":
    try:
        start(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
    except UsageError as error:
        sys.exit(str(error))
