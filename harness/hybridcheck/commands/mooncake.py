"""Reads a production trace in Mooncake's format."""

import gzip
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, TextIO

from msgspec import Meta, Struct

from hybridcheck.core.documents import Invalid, convert, parse_json
from hybridcheck.core.errors import UsageError
from hybridcheck.schedule.validation import MAX_REQUEST_TOKENS

BLOCK_TOKENS = 512
MAX_LINE_CHARACTERS = 1 << 20
MAX_REQUESTS = 1_000_000


class Line(Struct):
    """Other keys are allowed. Timestamps are not used: requests arrive in order, as fast as earlier ones end."""

    input_length: Annotated[int, Meta(ge=1, le=MAX_REQUEST_TOKENS)]
    output_length: Annotated[int, Meta(ge=0)]
    hash_ids: list[int]

    def __post_init__(self) -> None:
        if len(self.hash_ids) != (expected := -(-self.input_length // BLOCK_TOKENS)):
            raise ValueError(
                f"there are {len(self.hash_ids)} hash_ids; give {expected}, one for each {BLOCK_TOKENS} tokens"
            )


def read_trace(path: Path, limit: int | None, max_new_tokens: int) -> dict[str, Line]:
    """By the name of their place in the file, with outputs of 1 to `max_new_tokens` tokens."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = dict(islice(_lines(path, file), min(limit or MAX_REQUESTS + 1, MAX_REQUESTS + 1)))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path}: this is not a whole gzip file ({error}); check it, or its name") from None
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: this is not UTF-8; save it as UTF-8, or name it *.gz if it is gzipped") from None
    if not lines:
        raise UsageError(f"{path}: there is no request here; give a file with one JSON object on each line")
    if len(lines) > MAX_REQUESTS:
        raise UsageError(f"{path}: the trace passes the limit of {MAX_REQUESTS} requests; use --limit")
    for line in lines.values():
        line.output_length = max(1, min(line.output_length, max_new_tokens))
    return lines


def _lines(path: Path, file: TextIO) -> Iterator[tuple[str, Line]]:
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(text) > MAX_LINE_CHARACTERS:
            raise UsageError(f"{path}:{number}: the line is over the limit of 1 MiB; put one request on each line")
        if text.strip():
            document = parse_json(path, text, number)
            try:
                yield f"line {number}", convert(document.data, Line)
            except Invalid as invalid:
                raise document.error(invalid) from None
