"""Goldens: the reference's tokens, frozen, so that a change to the reference cannot pass unnoticed.

`cases/x/y.yaml` has its golden in `golden/x/y.json`.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import xxhash
from msgspec import Struct

from hybridcheck.checks.oracle import Oracle
from hybridcheck.checks.tokens import side_by_side
from hybridcheck.core.documents import MAX_RECORDED_BYTES, load_file
from hybridcheck.core.errors import UsageError
from hybridcheck.core.findings import Finding
from hybridcheck.schedule.case import Case, what_is_asked
from hybridcheck.schedule.files import CaseFile, files_in
from hybridcheck.subjects.results import Result
from hybridcheck_reference.config import ModelName
from hybridcheck_reference.models import reference_model

FORMAT = 1
HEAD_BYTES = 4096
CONFLICT = re.compile(r"^<{7}( |$)", re.MULTILINE)
T = TypeVar("T")


class Recording(Struct, forbid_unknown_fields=True):
    """One case with one model."""

    requests_hash: str
    weights_hash: str
    tokens: dict[str, list[int]]


class Golden(Struct, forbid_unknown_fields=True):
    format: int
    recordings: dict[str, Recording]


def golden_path(case_path: Path) -> Path | None:
    """None for a case that is in no folder called `cases`, at any depth."""
    case_path = case_path.resolve()
    for depth, folder in enumerate(case_path.parents):
        goldens = folder.parent / "golden"
        # A far folder that a whole project merely lies in is not that project's cases.
        if folder.name == "cases" and (depth < 2 or goldens.is_dir() or not Path.cwd().is_relative_to(folder)):
            path = goldens / case_path.relative_to(folder).with_suffix(".json")
            return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        if depth and (folder.name.startswith(".") or (folder / ".git").exists()):
            break
    return None


def recording_name(file: CaseFile, model: ModelName) -> str:
    return f"{model}, line {file.line}" if file.line else model


class Unfinished(UsageError):
    """A golden that is empty or has a merge conflict. Recording may replace it, and no other unreadable file."""


def load_golden(path: Path, kind: type[T], newest_format: int) -> T:
    try:
        return load_file(path, kind, newest_format, MAX_RECORDED_BYTES)
    except UsageError:
        if path.is_file() and os.access(path, os.R_OK) and path.stat().st_size <= MAX_RECORDED_BYTES:
            text = path.read_text("utf-8-sig", "replace")
            if not text.strip() or CONFLICT.search(text):
                problem = "has a merge conflict" if text.strip() else "is empty"
                raise Unfinished(f"{path}: the golden {problem}; run `hybridcheck golden record`") from None
        raise


def read_golden(path: Path) -> Golden:
    return load_golden(path, Golden, FORMAT) if path.exists() else Golden(FORMAT, {})


def format_golden(golden: Struct) -> str:
    """JSON with one request on each line, so that it diffs well."""

    def render(value: object, indent: str) -> str:
        if not isinstance(value, dict):
            return json.dumps(value)
        lines = (f"{indent}  {json.dumps(key)}: {render(item, indent + '  ')}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    return render(msgspec.to_builtins(golden), "") + "\n"


def record(file: CaseFile, model: ModelName, guesses: dict[str, list[int]]) -> Recording:
    """The reference's whole output for every request, aborted ones too. Guesses only save time."""
    oracle = Oracle(file.case, model)
    tokens = {request: oracle.output(request, guesses.get(request, ())) for request in oracle.requests}
    if bound := oracle.model.bounds.get("logits"):
        for request, output in tokens.items():
            logits = oracle.model.logits(oracle.run(request, output).final[-len(output) - 1 : -1])
            leads = np.diff(np.sort(logits[:, 0])[:, -2:]).ravel()
            if leads.min() <= 2 * bound:
                raise UsageError(
                    f"{file.path}: output token {leads.argmin()} of request {request} leads by only "
                    f"{leads.min():.1e} with the {model} model, so rounding could change it; "
                    "change that prompt or set `models: [witness]`"
                )
    return Recording(*_hashes(file.case, model), tokens)


def check_golden(file: CaseFile, result: Result) -> Iterator[Finding]:
    if not (file.has_golden and (path := golden_path(file.path))):
        return
    recording = read_golden(path).recordings.get(recording_name(file, result.model))
    fix = ("Review the case, then run `hybridcheck golden record` on it.",)
    if not recording:
        yield Finding(
            "token", "token.golden.missing", f"{path} has no golden for the {result.model} model", details=fix
        )
        return
    stored = (recording.requests_hash, recording.weights_hash, set(recording.tokens))
    if stored != (*_hashes(file.case, result.model), set(file.case.submits())):
        message = f"{path} is stale: it was recorded for other requests or other weights"
        yield Finding("token", "token.golden.stale", message, details=fix)
        return
    for answer in (each for each in result.answers if each.id not in result.tainted):
        expected = recording.tokens[answer.id]
        for index, token in enumerate(answer.tokens):
            if expected[index : index + 1] != [token]:
                message = f"request {answer.id} differs from {path} at output token {index}"
                yield Finding(
                    "token", "token.golden", message, details=side_by_side("golden", expected, answer.tokens, index)
                )
                return


def orphans(folders: Iterable[Path]) -> list[Path]:
    """The goldens that belong with these folders and whose case is gone."""
    found = []
    for folder in folders:
        if folder.is_dir() and (sample := golden_path(folder / "case.yaml")):
            wanted = {golden_path(path) for path in files_in(folder)}
            found += [path for path in sorted(sample.parent.rglob("*.json")) if path not in wanted and _is_ours(path)]
    return found


def _is_ours(path: Path) -> bool:
    """Other tools have folders called `golden` too. Ours begin with these keys, even in a merge conflict."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    return all(key in head for key in (b'"recordings"', b'"requests_hash"', b'"weights_hash"'))


def _hashes(case: Case, model: ModelName) -> tuple[str, str]:
    requests = [*map(what_is_asked, case.submits().values())]
    weights = xxhash.xxh3_64()
    for _, values in sorted(reference_model(case.settings(), model).weights.items()):
        weights.update(values.tobytes())
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(requests)), weights.hexdigest()
