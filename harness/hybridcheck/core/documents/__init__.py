"""Reading and writing the user's files, with errors that name the file, the place and the fix."""

from pathlib import Path
from typing import TypeVar

from hybridcheck.core.documents.parsing import MAX_FILE_BYTES, MAX_RECORDED_BYTES, parse_json, read_documents
from hybridcheck.core.documents.typed import Invalid, Place, check_format, convert
from hybridcheck.core.documents.writing import check_writable, write_atomically
from hybridcheck.core.errors import UsageError

__all__ = [
    "MAX_FILE_BYTES",
    "MAX_RECORDED_BYTES",
    "Invalid",
    "Place",
    "check_format",
    "check_writable",
    "convert",
    "load_file",
    "parse_json",
    "read_documents",
    "write_atomically",
]

T = TypeVar("T")


def load_file(path: Path, kind: type[T], newest_format: int, limit_bytes: int = MAX_FILE_BYTES) -> T:
    """A file that holds one versioned document."""
    documents = read_documents(path, limit_bytes)
    if len(documents) != 1:
        raise UsageError(f"{path}: there are {len(documents)} documents here; keep exactly one")
    try:
        check_format(documents[0].data, newest_format)
        return convert(documents[0].data, kind)
    except Invalid as invalid:
        raise documents[0].error(invalid) from None
