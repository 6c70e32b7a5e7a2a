"""Finding, loading and saving cases."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import xxhash
import yaml

from hybridcheck.core.documents import Invalid, check_format, convert, read_documents, write_atomically
from hybridcheck.core.errors import UsageError
from hybridcheck.schedule.case import (
    FORMAT,
    Case,
)
from hybridcheck.schedule.connectors import through_connector
from hybridcheck.schedule.fixed import policy_of_connector
from hybridcheck.schedule.validation import validate

SUFFIXES = (".yaml", ".yml", ".json", ".jsonl")


@dataclass(frozen=True)
class CaseFile:
    path: Path
    case: Case
    line: int | None = None
    has_golden: bool = True  # if it is in a folder that has goldens

    @property
    def name(self) -> str:
        return f"{self.path.stem}:{self.line}" if self.line else self.path.stem

    @property
    def is_bundled(self) -> bool:
        return any(self.path.resolve().is_relative_to(each.resolve()) for each in (bundled_cases(), known_defects()))


def known_defects() -> Path:
    """It has a folder of cases for each engine."""
    return bundled_cases().with_name("findings")


def bundled_cases() -> Path:
    """Inside the package when it was installed from a wheel, and at the top of the repository otherwise."""
    package = Path(__file__).parents[1]
    return package / "bundled/cases" if (package / "bundled").is_dir() else package.parents[1] / "cases"


def is_case_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and path.is_file()


def files_in(folder: Path) -> list[Path]:
    return sorted(filter(is_case_file, folder.rglob("*")))


def load_cases(paths: Iterable[Path], overrides: Mapping[str, Any] = {}) -> list[CaseFile]:
    """Every case in the given files and folders, with `overrides` put into its config."""
    cases = []
    for path in paths:
        documents = [
            document for file in (files_in(path) if path.is_dir() else [path]) for document in read_documents(file)
        ]
        if not documents:
            raise UsageError(f"{path}: there is no case here; name a {', '.join(SUFFIXES)} file or a folder with some")
        for document in documents:
            try:
                check_format(document.data, FORMAT)
                file = CaseFile(document.path, convert(document.data, Case), document.line)
                if policy_of_connector(overrides) and file.is_bundled and path.is_dir():
                    case = through_connector(file.case, overrides)
                else:
                    validate(case := with_config(file.case, overrides))
            except Invalid as invalid:
                if invalid.place in [("config", key) for key in overrides]:
                    raise UsageError(f"--set {invalid.place[1]} does not suit {document.path}: {invalid}") from None
                raise document.error(invalid) from None
            if case:
                cases.append(replace(file, case=case))
    return cases


def with_config(case: Case, overrides: Mapping[str, Any]) -> Case:
    return msgspec.structs.replace(case, config={**case.config, **overrides})


def format_step(step: object) -> str:
    return _flow(msgspec.to_builtins(step)).removeprefix("{").removesuffix("}")


def format_case(case: msgspec.Struct) -> str:
    """YAML with one step on each line."""
    header = msgspec.to_builtins(case)
    steps = header.pop("steps")
    lines = [f"{key}: {_flow(value)}" for key, value in header.items()]
    return "\n".join([*lines, "steps:" if steps else "steps: []", *(f"  - {format_step(step)}" for step in steps), ""])


def save_case(case: msgspec.Struct, comment: str, folder: Path) -> Path:
    """Under a name that follows from its content."""
    text = format_case(case)
    path = folder / f"{xxhash.xxh3_64_hexdigest(text.encode())[:8]}.yaml"
    write_atomically(path, f"# {' '.join(comment.split())}\n{text}")
    return path


def _flow(value: Any) -> str:
    plain = msgspec.json.decode(msgspec.json.encode([value]))  # no shared objects, which YAML would write as aliases
    return yaml.safe_dump(plain, default_flow_style=True, sort_keys=False, width=sys.maxsize).strip()[1:-1]
