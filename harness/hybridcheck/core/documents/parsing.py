"""From a file to plain data. Nothing in a file is run, and nothing in it is ignored."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from hybridcheck.core.documents.typed import Invalid, Place
from hybridcheck.core.errors import UsageError

MAX_FILE_BYTES = 4 << 20
MAX_RECORDED_BYTES = 256 << 20  # of the JSON that hybridcheck writes itself: goldens and reports
MAX_DEPTH = 16


@dataclass(frozen=True)
class Document:
    path: Path
    data: Any
    line: int | None = None  # in a JSON Lines file
    root: yaml.Node | None = None

    def __post_init__(self) -> None:
        try:
            json.dumps(self.data, ensure_ascii=False, skipkeys=True, default=str).encode()
        except UnicodeEncodeError:
            raise UsageError(f"{self.path}: an escape is half of a surrogate pair; write the character") from None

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


def read_documents(path: Path, limit_bytes: int = MAX_FILE_BYTES) -> list[Document]:
    """A YAML or JSON file is one document, and a JSON Lines file one per line."""
    try:
        with path.open("rb") as file:
            content = file.read(limit_bytes + 1)  # a pipe has no size to ask for
        if len(content) > limit_bytes:
            raise UsageError(f"{path}: the file is over the limit of {limit_bytes >> 20} MiB; split it")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
    if path.suffix.lower() == ".jsonl":
        return [parse_json(path, line, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    # YAML takes nearly all JSON, but not its tabs, and not quickly.
    is_json = path.suffix.lower() == ".json" or limit_bytes > MAX_FILE_BYTES
    return [parse_json(path, text, None) if is_json else _parse_yaml(path, text)]


def parse_json(path: Path, text: str, line: int | None) -> Document:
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
        if isinstance(node, yaml.MappingNode):
            for key, _ in node.value:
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
