"""Bytecode by the content of its source, in the user's cache folder. A base and a tree share what has not changed."""

import _imp
import marshal
import os
import sys
from contextlib import suppress
from hashlib import sha256
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType
from typing import Any

DIGEST_BYTES = 32


def install() -> None:
    """Python compiles only a file that has no valid .pyc, so an installed library costs nothing here."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (which never raises)
    folder, compile_source = Path(home, "hybridcheck", "bytecode"), SourceFileLoader.source_to_code

    def source_to_code(loader: SourceFileLoader, source: Any, path: str, **options: Any) -> CodeType:
        if options or not isinstance(source, bytes | str):
            return compile_source(loader, source, path, **options)
        content = source.encode(errors="surrogatepass") if isinstance(source, str) else source
        entry = folder / sha256(MAGIC_NUMBER + bytes([sys.flags.optimize]) + content).hexdigest()
        if code := _load(entry):
            # As importlib does for a .pyc that was moved.
            _imp._fix_co_filename(code, os.fspath(path))  # type: ignore[attr-defined]
        else:
            _store(entry, code := compile_source(loader, source, path))
        return code

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[assignment,method-assign]


def _load(entry: Path) -> CodeType | None:
    """An entry begins with the digest of the rest, so one that is damaged or half written is compiled again."""
    with suppress(OSError):
        stored = entry.read_bytes()
        if sha256(body := stored[DIGEST_BYTES:]).digest() == stored[:DIGEST_BYTES]:
            code: CodeType = marshal.loads(body)
            return code
    return None


def _store(entry: Path, code: CodeType) -> None:
    body = marshal.dumps(code)
    with suppress(OSError):
        entry.parent.mkdir(0o700, parents=True, exist_ok=True)
        entry.write_bytes(sha256(body).digest() + body)
