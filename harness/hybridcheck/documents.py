"""Reading and writing the user's files, with errors that name the file, the place and the fix."""

import json
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec
import yaml

from hybridcheck.errors import UsageError, suggest

MAX_FILE_BYTES = 4 << 20
MAX_DEPTH = 16

T = TypeVar("T")
Place = tuple[str | int, ...]

TYPE_NAMES = {
    "int": "a whole number",
    "float": "a fraction",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "a mapping",
    "null": "nothing",
}


class Invalid(Exception):
    def __init__(self, place: Place, problem: str) -> None:
        super().__init__(problem)
        self.place = place


@dataclass(frozen=True)
class Document:
    path: Path
    data: Any
    line: int | None = None  # in a JSON Lines file
    root: yaml.Node | None = None

    def error(self, invalid: Invalid) -> UsageError:
        line = self._line_of(invalid.place) if self.root else self.line
        where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in invalid.place).lstrip(".")
        return UsageError(f"{self.path}{f':{line}' if line else ''}: at {where or 'the top level'}, {invalid}")

    def _line_of(self, place: Place) -> int:
        node: Any = self.root
        for part in place:
            if isinstance(node, yaml.MappingNode):
                node = next((value for key, value in node.value if key.value == part), node)
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
                node = node.value[part]
        return int(node.start_mark.line + 1)


def read_documents(path: Path) -> list[Document]:
    """A YAML or JSON file is one document, and a JSON Lines file one per line."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path}: the file is over the limit of {MAX_FILE_BYTES >> 20} MiB; split it")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
    if path.suffix.lower() == ".jsonl":
        return [_parse_json(path, line, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    return [_parse_json(path, text, None) if path.suffix.lower() == ".json" else _parse_yaml(path, text)]


def load_file(path: Path, kind: type[T], newest_format: int) -> T:
    """A file that holds one versioned document."""
    documents = read_documents(path)
    if len(documents) != 1:
        raise UsageError(f"{path}: there are {len(documents)} documents here; keep exactly one")
    try:
        check_format(documents[0].data, newest_format)
        return convert(documents[0].data, kind)
    except Invalid as invalid:
        raise documents[0].error(invalid) from None


def check_format(data: Any, newest: int) -> None:
    """Comes before any other check, since a newer format may have other keys."""
    version = data.get("format") if isinstance(data, dict) else None
    if isinstance(version, int) and not 1 <= version <= newest:
        fix = "upgrade hybridcheck" if version > newest else f"write `format: {newest}`"
        raise Invalid(("format",), f"format {version} is not one that this version reads; {fix}")


def convert(data: Any, kind: type[T], place: Place = ()) -> T:
    """msgspec's conversion, with its complaint put in plain words."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        problem, _, location = str(error).partition(" - at `")
        parts = re.findall(r"\.(\w+)|\[(\d+)\]", location)
        inner: Place = tuple(name or int(index) for name, index in parts)
        problem, extra = _reword(problem, _names_at(kind, inner))
        raise Invalid(place + inner + extra, problem) from None


def write_atomically(path: Path, text: str) -> None:
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            scratch.write_text(text, encoding="utf-8")
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"{path}: cannot write ({error.strerror}); choose another path") from None


def _reword(problem: str, names: list[str]) -> tuple[str, Place]:
    if found := re.match(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        return f"`{found[1]}` is not a known key; {suggest(found[1], names)}", (found[1],)
    if found := re.match(r"Object missing required field `(.*)`", problem):
        return f"`{found[1]}` is missing; add it", ()
    if found := re.match(r"Invalid enum value '?(.*?)'?$", problem):
        return f"`{found[1]}` is not allowed; {suggest(found[1], names)}", ()
    if problem.startswith("Expected"):
        plain = re.sub(r"`(.*?)`", _plain_type, problem.removeprefix("Expected "))
        wanted, _, got = plain.partition(", got ")
        hint = " (in quotes)" if wanted == "text" else ""
        return f"{f'found {got}' if got else 'the value is out of range'}; write {wanted}{hint}", ()
    return problem, ()


def _plain_type(found: re.Match[str]) -> str:
    names = found[1].split(" | ")
    return " or ".join(TYPE_NAMES.get(name, name) for name in names if name != "null" or len(names) == 1)


def _names_at(kind: Any, place: Place) -> list[str]:
    """The keys and literal values that are allowed at a place inside `kind`."""
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        fields = {field.name: field.type for field in msgspec.structs.fields(kind)}
        keys = [part for part in place if isinstance(part, str)]
        return _names_at(fields.get(keys[0]), tuple(keys[1:])) if keys else list(fields)
    if isinstance(kind, str):
        return [] if place else [kind]
    return [name for argument in get_args(kind) for name in _names_at(argument, place)]


def _parse_json(path: Path, text: str, line: int | None) -> Document:
    where = f"{path}:{line}" if line else str(path)

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise UsageError(f"{where}: the key `{key}` appears twice in one object; keep one")
        return dict(pairs)

    try:
        return Document(path, json.loads(text, object_pairs_hook=without_duplicates), line)
    except json.JSONDecodeError as error:
        place = f"{path}:{line or error.lineno}: at column {error.colno}"
        raise UsageError(f"{place}, this is not JSON ({error.msg}); correct the syntax") from None
    except (RecursionError, ValueError):
        raise UsageError(f"{where}: a value is nested too deeply or has too many digits; simplify it") from None


class _Loader(yaml.SafeLoader):
    """Refuses what plain loading lets through: duplicate keys, deep nesting, and aliases, which can multiply a file."""

    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent):
            raise _Refused("aliases are not supported; write the value out", event.start_mark)
        if self.depth == MAX_DEPTH:
            raise _Refused(f"nesting passes the limit of {MAX_DEPTH}; flatten it", event.start_mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                raise _Refused(f"the key `{key.value}` appears twice; keep one", key.start_mark)
            seen.add(str(key.value))
        return node


class _Refused(yaml.MarkedYAMLError):
    def __init__(self, problem: str, mark: Any) -> None:
        super().__init__(problem=problem, problem_mark=mark)


def _parse_yaml(path: Path, text: str) -> Document:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        return Document(path, root and loader.construct_document(root), root=root)
    except yaml.MarkedYAMLError as error:
        is_unclosed = "flow" in (error.context or "")  # an open bracket is noticed far from where it is
        mark = error.context_mark if is_unclosed else error.problem_mark
        place = f"{path}:{mark.line + 1}: at column {mark.column + 1}" if mark else str(path)
        problem = error.problem if isinstance(error, _Refused) else f"this is not YAML ({error.problem}); correct it"
        raise UsageError(f"{place}, {problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path}: this is not YAML ({' '.join(str(error).split())}); correct it") from None
