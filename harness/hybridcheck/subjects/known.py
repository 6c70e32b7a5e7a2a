"""The file of findings that the user has accepted, so that CI gates on new ones only."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import asdict

from hybridcheck.core.documents import load_file
from hybridcheck.core.errors import suggest
from hybridcheck.core.findings import Finding
from hybridcheck.core.releases import precedes
from hybridcheck.schedule.case import Case, Strict
from hybridcheck.schedule.variants import CONDITIONS, PD
from hybridcheck_reference.config import CONFIGS
from hybridcheck_reference.families import FAMILIES

FORMAT = 1

Text = Annotated[str, Meta(min_length=1)]
Release = Annotated[str, Meta(pattern=r"^\d+(\.\d+)*$")]
Value = bool | int | str | None


class Need(Strict, frozen=True, kw_only=True):
    """A condition that has no name: a config key's, or several of which any one will do."""

    key: Text | None = None
    without: Value | UnsetType = UNSET  # the value that takes the condition away
    value: Value | UnsetType = UNSET  # the one that the defect needs, if not every other will do
    any: tuple["str | Need", ...] = ()

    def __post_init__(self) -> None:
        if self.any and (self.key, self.without, self.value) == (None, UNSET, UNSET):
            _check_names(self.any)
        elif self.key and self.without is not UNSET and self.without != self.value and not self.any:
            _check_values(self.key, [each for each in (self.without, self.value) if each is not UNSET])
        else:
            forms = "{key: K, without: V}, {key: K, value: V, without: another} or {any: [...]}"
            raise ValueError(f"this is no condition; write a name, {forms}")

    def is_set_in(self, case: Case) -> bool:
        """Whether `key` has a value that gives the condition."""
        value = msgspec.to_builtins(case.settings()).get(self.key, self.without)
        return value != self.without and self.value in (UNSET, value)

    def __str__(self) -> str:
        if self.any:
            return " or ".join(map(str, self.any))
        if self.value is UNSET:
            return f"{self.key} other than {msgspec.json.encode(self.without).decode()}"
        return f"{self.key} {msgspec.json.encode(self.value).decode()}"


class Known(Strict, frozen=True, kw_only=True):
    signature: Text  # exact: a pattern would also take in findings that nobody has seen yet
    reason: Text
    case: Text | None = None  # a case's name, after as many of its folders as tell it from others
    families: tuple[str, ...] = ()  # empty means all
    when: tuple[str | Need, ...] = ()  # all that the defect needs
    fixed_in: Release | None = None  # then it excuses only an installed engine that is older than that

    def __post_init__(self) -> None:
        _check_names(self.when)
        for family in self.families:
            if family not in FAMILIES:
                raise ValueError(f"`{family}` is not a known family; {suggest(family, FAMILIES)}")

    def applies_to(self, release: str) -> bool:
        return not self.fixed_in or precedes(release, self.fixed_in)

    def covers(self, finding: Finding, case_name: str, file: Path | None) -> bool:
        """Whether the entry is about this finding. It takes `excuse_known` to tell whether it is an excuse."""
        if finding.signature != self.signature or self.case in (None, case_name):
            return finding.signature == self.signature
        paths = (file.absolute().with_name(case_name), file.absolute()) if file else ()
        wanted = Path(str(self.case)).parts
        return any(path.parts[-len(wanted) :] == wanted for path in paths)


class Included(Known, frozen=True, kw_only=True):
    """From another file than the one that was named. It may be about much that a run leaves out."""


class KnownFile(Strict, frozen=True, kw_only=True):
    format: int
    known: list[Known]
    include: tuple[Text, ...] = ()  # other such files, relative to this one


def load_known(path: Path) -> list[Known]:
    """Its own entries first, and each file once."""
    entries, paths = list[Known](), [path]
    for each in paths:
        file = load_file(each, KnownFile, FORMAT)
        entries += file.known if each is path else (Included(**asdict(entry)) for entry in file.known)
        for other in (each.parent / name for name in file.include):
            if other.resolve() not in map(Path.resolve, paths):
                paths.append(other)
    return entries


def _check_names(needs: tuple[str | Need, ...]) -> None:
    names = [PD, *CONDITIONS]
    for need in needs:
        if isinstance(need, str) and need not in names:
            raise ValueError(f"`{need}` is not a known condition; {suggest(need, names)}")


def _check_values(key: str, values: list[Value]) -> None:
    types = {field.encode_name: field.type for kind in CONFIGS.values() for field in msgspec.structs.fields(kind)}
    if key not in types:
        raise ValueError(f"`{key}` is not a config key; {suggest(key, types)}")
    for value in values:
        try:
            msgspec.convert(value, types[key])
        except msgspec.ValidationError:
            raise ValueError(f"`{key}` cannot be {msgspec.json.encode(value).decode()}; see docs/cases.md") from None
