"""Finding, loading, validating and saving cases."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import xxhash
import yaml

from hybridcheck.case import FORMAT, Action, Case, Submit, Verbatim, prompt_length
from hybridcheck.documents import Invalid, Place, check_format, convert, read_documents, write_atomically
from hybridcheck.errors import UsageError, suggest
from hybridcheck.paths import PATHS
from hybridcheck_reference.config import FAMILIES, Config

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


def bundled_cases() -> Path:
    """Inside the package when it was installed from a wheel, and at the top of the repository otherwise."""
    package = Path(__file__).parent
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
                case = with_config(convert(document.data, Case), overrides)
                validate(case)
            except Invalid as invalid:
                raise document.error(invalid) from None
            cases.append(CaseFile(document.path, case, document.line))
    return cases


def with_config(case: Case, overrides: Mapping[str, Any]) -> Case:
    return msgspec.structs.replace(case, config={**case.config, **overrides})


def validate(case: Case) -> None:
    """Raises Invalid for what the types cannot say."""
    if case.family not in FAMILIES:
        raise Invalid(("family",), f"`{case.family}` is not a known family; {suggest(case.family, FAMILIES)}")
    config = convert(case.config, FAMILIES[case.family], ("config",))
    for index, path in enumerate(case.requires):
        if path not in PATHS:
            raise Invalid(("requires", index), f"`{path}` is not a known path; {suggest(path, PATHS)}")

    earlier: dict[str, Submit] = {}
    for index, step in enumerate(case.steps):
        match step:
            case Action(submit=Submit() as submit):
                _validate_submit(submit, earlier, config, ("steps", index, "submit"))
                earlier[submit.id] = submit
            case Action(abort=str(name)) | Action(pause=str(name)) if name not in earlier:
                raise Invalid(("steps", index), f"no request `{name}` has been submitted; submit it first")
            case Action(save_slot=str()) if case.family != "server":
                raise Invalid(("steps", index), "only a live server has slots; write `family: server`")
            case Action(restore_slot=str(name)) if Action(save_slot=name) not in case.steps[:index]:
                raise Invalid(("steps", index), f"no slot has been saved as `{name}`; save it first")
            case Action(evict=str()) if case.family == "server":
                pass
            case Action(lose_storage=str()) if not config.windowed:
                raise Invalid(("steps", index), "this family stores whole pages; use `evict: storage`")
            case Action(evict="storage") | Action(damage_storage=int()) | Action(lose_storage=str()) if (
                not config.has_storage
            ):
                raise Invalid(("steps", index), f"there is no storage tier; set `{config.storage_switch}`")
    if not earlier:
        raise Invalid(("steps",), "there is no request to check; add a `submit` step")


def format_step(step: object) -> str:
    return _flow(msgspec.to_builtins(step)).removeprefix("{").removesuffix("}")


def format_case(case: msgspec.Struct) -> str:
    """YAML with one step on each line."""
    header = msgspec.to_builtins(case)
    steps = header.pop("steps")
    lines = [f"{key}: {_flow(value)}" for key, value in header.items()]
    return "\n".join([*lines, "steps:", *(f"  - {format_step(step)}" for step in steps), ""])


def save_case(case: msgspec.Struct, comment: str, folder: Path) -> Path:
    """Under a name that follows from its content."""
    text = format_case(case)
    path = folder / f"{xxhash.xxh3_64_hexdigest(text.encode())[:8]}.yaml"
    write_atomically(path, f"# {' '.join(comment.split())}\n{text}")
    return path


def _flow(value: Any) -> str:
    plain = msgspec.json.decode(msgspec.json.encode([value]))  # no shared objects, which YAML would write as aliases
    return yaml.safe_dump(plain, default_flow_style=True, sort_keys=False, width=sys.maxsize).strip()[1:-1]


def _validate_submit(submit: Submit, earlier: dict[str, Submit], config: Config, place: Place) -> None:
    if submit.id in earlier:
        raise Invalid((*place, "id"), f"`{submit.id}` is already used; give each request its own id")
    for index, segment in enumerate(submit.prompt):
        if isinstance(segment, Verbatim) and segment.output and segment.output not in earlier:
            raise Invalid((*place, "prompt", index), f"no request `{segment.output}` comes earlier; submit it first")
    length = prompt_length(submit, earlier)
    if not length:
        raise Invalid((*place, "prompt"), "the prompt is empty; give it at least one token")
    total = length + submit.max_new_tokens
    for key, limit in (("device_tokens", config.device_tokens), ("max_req_total_len", config.max_request_tokens)):
        if total > limit:
            raise Invalid(place, f"prompt and output take {total} tokens and {key} is {limit}; raise {key}")
    if submit.accept and not config.mtp_step:
        raise Invalid((*place, "accept"), "there are no drafts to accept; set mtp_step above 0")
