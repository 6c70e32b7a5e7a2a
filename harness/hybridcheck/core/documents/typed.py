"""From plain data to a type, with msgspec's complaints put in plain words."""

import re
from typing import Any, TypeVar, get_args

import msgspec

from hybridcheck.core.errors import suggest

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


def check_format(data: Any, newest: int) -> None:
    """Comes before any other check, since a newer format may have other keys."""
    version = data.get("format") if isinstance(data, dict) else None
    if isinstance(version, int) and not 1 <= version <= newest:
        fix = "upgrade hybridcheck" if version > newest else f"write `format: {newest}`"
        raise Invalid(("format",), f"format {version} is not one that this version reads; {fix}")


def convert(data: Any, kind: type[T], place: Place = ()) -> T:
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        problem, _, location = str(error).partition(" - at `")
        parts = re.findall(r"\.(\w+)|\[(\d+)\]", location)
        inner: Place = tuple(name or int(index) for name, index in parts)
        problem, extra = _reword(problem, _names_at(kind, inner))
        raise Invalid(place + inner + extra, problem) from None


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
        fields = {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
        keys = [part for part in place if isinstance(part, str)]
        return _names_at(fields.get(keys[0]), tuple(keys[1:])) if keys else list(fields)
    if isinstance(kind, str):
        return [] if place else [kind]
    return [name for argument in get_args(kind) for name in _names_at(argument, place)]
