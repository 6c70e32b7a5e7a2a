"""The names that a target needs of a checkout: finding them, following renames, and saying which are missing."""

import re
import sys
import tomllib
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hybridcheck.core.errors import TargetFault, Undrivable
from hybridcheck.session.outline import Scope, Sources, closest, successor
from hybridcheck.targets.project import FILE_NAME, FORMAT

CORE = "core"  # the part that every run needs


@dataclass(frozen=True)
class Missing:
    part: str
    owner: str  # a class, or nothing for what is at the top of a module
    name: str
    guess: str | None


@dataclass
class Found:
    part: str
    scope: Scope
    spellings: dict[str, str] = field(default_factory=dict)


class OldName(TargetFault, AttributeError):  # type: ignore[misc]
    pass


class Alias:
    """Our spelling of a renamed member. The checkout's own code cannot use it, or half a rename would pass."""

    def __init__(self, ours: str, theirs: str) -> None:
        self.ours, self.theirs = ours, theirs

    def __get__(self, instance: object, owner: type) -> Any:
        if sys._getframe(1).f_globals["__name__"].startswith("hybridcheck."):
            return getattr(owner if instance is None else instance, self.theirs)
        if self.ours not in getattr(instance, "__dict__", ()):
            place = f"{Path((caller := sys._getframe(1)).f_code.co_filename).name}:{caller.f_lineno}"
            raise OldName("old-name", f"{place} still uses {owner.__name__}.{self.ours}, which is now {self.theirs}")
        return vars(instance)[self.ours]

    def __set__(self, instance: object, value: object) -> None:
        if sys._getframe(1).f_globals["__name__"].startswith("hybridcheck."):
            setattr(instance, self.theirs, value)
        else:
            vars(instance)[self.ours] = value


def spelling(owner: object, name: str) -> str:
    """The checkout's name for a member, for replacing it."""
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    return next((alias.theirs for each in classes if isinstance(alias := vars(each).get(name), Alias)), name)


def released_version(package: Path) -> str:
    """That of the wheel that it came from. A checkout's egg-info is as old as its last build, and so proves nothing."""
    found = distributions(name=package.name, path=[str(package.parent)])
    return next((each.version for each in found if each.read_text("WHEEL")), "")


def _precedes(version: str, release: str) -> bool:
    """A development build's number does not count, since without tags it is 0.0 or 0.1."""
    if not (numbers := re.match(r"\d+(\.\d+)*", version)) or "dev" in version:
        return False
    return [*map(int, numbers[0].split("."))] < [*map(int, release.split("."))]


class Names:
    """`folder` has names.toml, which lists what is needed, and outlines.toml, which has all that stood beside it."""

    def __init__(
        self,
        folder: Path,
        package: Path,
        renames: Mapping[str, str],
        inferred: Mapping[str, str] = {},
        root: Path | None = None,
        top: Path | None = None,
        version: str = "",
    ) -> None:
        """`renames` are the checkout's own word, and `inferred` come from a diff. `top` has its hybridcheck.yaml.

        If names.toml has a `release`, only a `version` before that may lack a part. Any other tree has lost it.
        """
        self._inferred, self.renamed = inferred, dict[str, str]()  # those of them that were needed
        table = tomllib.loads((folder / "names.toml").read_text())
        self._outlines = tomllib.loads((folder / "outlines.toml").read_text())
        self.sources, self._later, self._renames = Sources(package, root), table.get("later", {}), renames
        self._top = top or self.sources.root
        self.is_old = _precedes(version, table.get("release", "0"))
        self.parts = {CORE, *table["parts"]}
        if self.is_old or "release" not in table:
            self.parts -= {part for part, marks in table["parts"].items() if not any(map(self._is_marked, marks))}
        self.missing: list[Missing] = []
        self.found: dict[str, list[Found]] = {}
        for part in (part for part in table["uses"] if part in self.parts):
            for key, members in table["uses"][part].items():
                self._find(part, key, members)

    def has(self, part: str) -> bool:
        return part in self.parts and all(part not in (each.part, each.part.partition(".")[0]) for each in self.missing)

    def keys_of(self, part: str) -> list[str]:
        return [key for key, found in self.found.items() if found[0].part == part]

    def spelled(self, key: str, name: str) -> str:
        return next((found.spellings[name] for found in self.found[key] if name in found.spellings), name)

    def places(self, names: Set[str]) -> Iterator[tuple[str, str]]:
        """The file of each, and its spelling."""
        for found in (found for parts in self.found.values() for found in parts):
            yield from (
                (str(found.scope.path), found.spellings[name]) for name in sorted(names & found.spellings.keys())
            )

    def module(self, key: str) -> Any:
        return import_module(self.sources.module_name(self.found[key][0].scope))

    def load(self, their: SimpleNamespace, keys: list[str]) -> None:
        """Imports those scopes. `their` gains the classes and what is at the top of modules, under our names."""
        usable = [(key, found) for key in keys for found in self.found.get(key, ()) if self.has(found.part)]
        for key, found in usable:
            module = self.module(key)
            if not found.scope.name:
                vars(their).update({ours: vars(module).get(theirs) for ours, theirs in found.spellings.items()})
                continue
            vars(their)[key] = owner = getattr(module, found.scope.name)
            for ours, theirs in found.spellings.items():
                if ours != theirs and isinstance(owner, type):
                    setattr(owner, ours, Alias(ours, theirs))

    def error(self) -> Undrivable:
        """Every missing name at once, with the lines that would mend it."""
        lines = {}
        for each in self.missing:
            is_alone = all(other.guess == each.guess for other in self.missing if other.name == each.name)
            key = each.name if is_alone or not each.owner else f"{each.owner}.{each.name}"
            place = f"  # in {each.owner}" * bool(each.owner)
            lines[key] = f"  {key}: {each.guess}{place}" if each.guess else f"  # {key}: (no likely name){place}"
        count = f"{len(lines)} name{'s' * (len(lines) != 1)} that hybridcheck uses"
        fix = f"if these are the new ones, add the lines to {self._top / FILE_NAME}"
        details = (f"format: {FORMAT}", "names:", *lines.values())
        return Undrivable(f"the checkout lacks {count}; {fix}", details=details)

    def in_one_line(self) -> str:
        error = self.error()
        entries = (line.partition("  # in")[0].strip("# ") for line in error.details[2:])
        return f"{error}: names: {{{', '.join(entries)}}}"

    def _is_marked(self, mark: str) -> bool:
        """The name in a mark is its last word, as in `def evict`."""
        keyword, space, name = mark.rpartition(" ")
        return any(self.sources.mentions(keyword + space + each) for each in self._spellings(name))

    def _spellings(self, name: str, owner: str = "") -> list[str]:
        declared = self._declared(name, owner)
        inferred = (self._inferred.get(key) for each in declared for key in (f"{owner}.{each}", each))
        return [*declared, *filter(None, inferred)]

    def _note(self, name: str, theirs: str, owner: str = "") -> None:
        if theirs not in self._declared(name, owner):
            self.renamed[name] = theirs

    def _declared(self, name: str, owner: str) -> list[str]:
        known = [name, *self._later.get(name, ())]
        given = (self._renames.get(key) for each in known for key in (f"{owner}.{each}", each))
        return [*known, *(theirs.rpartition(".")[2] for theirs in given if theirs)]

    def _find(self, part: str, key: str, members: list[str]) -> None:
        """A module is known by what is in it, so one that has only moved needs no word from the user."""
        outline, is_module, sources = self._outlines[key].split(), key.endswith(".py"), self.sources
        if key in self.found:
            scopes = [self.found[key][0].scope]
        elif is_module:
            scopes = [each for name in members for word in self._spellings(name) for each in sources.modules_with(word)]
        else:
            scopes = next(filter(None, map(sources.named, self._spellings(key))), [])
        scope = closest(scopes, outline) or sources.likest(outline, is_module)
        if not (scopes or is_module):
            self.missing.append(Missing(part, "", key, scope.name if scope else None))
        if not scope:
            self.missing += [Missing(part, "", name, None) for name in members if is_module]
            return
        if scopes and not is_module:
            self._note(key, scope.name)
        owner, present = "" if is_module else key, sources.all_members(scope)
        self.found.setdefault(key, []).append(found := Found(part, scope))
        for name in members:
            if theirs := next((word for word in self._spellings(name, owner) if word in present), None):
                found.spellings[name] = theirs
                self._note(name, theirs, owner)
            else:
                self.missing.append(Missing(part, owner, name, successor(name, outline, scope.members)))
