"""Names that code may see as text. No reading can show that their renaming is harmless, so a run must use them."""

import ast
import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from hybridcheck.changes.constants import PLAIN_BASES, uses_of_class
from hybridcheck.changes.fates import Fates
from hybridcheck.changes.logs import is_log_call
from hybridcheck.changes.marks import Mark, position_of
from hybridcheck.changes.meaning import PLAIN_DECORATORS
from hybridcheck.changes.needs import Need
from hybridcheck.changes.renames import WORD
from hybridcheck.changes.sources import Definition, Source, SourceTree, class_name_in, read_source
from hybridcheck.changes.statements import Function

ATTRIBUTE_LOOKUP = re.compile(r"""attr\([^,]+,(?!\s*["']\w+["']\s*[,)])""")
OTHER_LOOKUPS = ("globals()", "vars(", "import_module(", "attrgetter(", "methodcaller(", ".__dict__")
LINES_AROUND = 15  # of a lookup, in which its name is taken to be put together
OWN_LOOKUP = re.compile(
    r"""attr\((self|cls),(?!\s*["']\w+["']\s*[,)])|\b(vars|dir|getmembers)\((self|cls)\b"""
    r"""|\b(self|cls)\.__dict__(?!(\[|\.\w+\()["'])"""
)
FIELD_READERS = re.compile(r"\b(_?asdict|fields|vars)\(|\.(_fields|__dict__|__annotations__|__dataclass_fields__)\b")
# Their members' names are values, or the keys of a message.
NAMING_BASES = re.compile(r"\w*(Enum|Flag)|BaseModel|Struct|TypedDict")
NAMELESS_DECORATORS = re.compile(rf"{PLAIN_DECORATORS.pattern}|(\w+\.)*(dataclass|total_ordering|unique|jit)(\(.*\))?")
PLACEHOLDER = re.compile(r"%[sd]|\{[^{}]*\}")
SETTINGS = (".cfg", ".ini", ".json", ".toml", ".yaml", ".yml")
QUOTED = re.compile(r'"[\w.:]+"')
FRAGMENT = re.compile(r"""\b(\w+)(?=\{|%[sd]|["']\s*\+)|(?:\}|%[sd]|\+\s*["'])(\w+)""")  # beside a gap in a string
STRINGS = (ast.Constant, ast.JoinedStr, ast.BinOp)
LEAST_LETTERS = 3  # that a built name must spell out. `{a}_{b}` could be any


class Reflection:
    def __init__(self, new: SourceTree, fates: Fates, others: Sequence[str]) -> None:
        """`others` are the settings and the native sources that may matter."""
        self._new, self._fates, self._others = new, fates, others
        self._texts = fates.texts | {path: new[path].text for path in fates.paths}

    def needs(self) -> Iterator[Need]:
        for source, definition, was, now, is_member in self._renamed():
            builders = [*self._builders(was), *self._builders(now)]
            for path, node in builders:
                proof = Mark(path, "value", position_of(node))
                yield Need("tree", path, node.lineno, (proof,), f"it may spell `{was}`, and was never evaluated")
            is_seen = self._sees_member if is_member else self._sees_global
            if builders or was in self._quoted_elsewhere or is_seen(source, definition, now):
                shortfall = f"code may know `{was}` by name, and nothing used `{now}`"
                yield Need("tree", source.path, definition.node.lineno, _uses(source, definition, now), shortfall)

    def _renamed(self) -> Iterator[tuple[Source, Definition, str, str, bool]]:
        """In the tree. An attribute of `self` is defined by its class."""
        for origin, place in self._fates.moves.items():
            was, (path, _, now) = origin.partition(":")[2], place.partition(":")
            if was != now:
                yield self._new[path], self._new[path].bindings[now][-1], was, now, False
        for was, fate in self._fates.members.items():
            for source in map(self._new.__getitem__, self._fates.paths):
                for owner, names in source.members.items():
                    if fate.new_name and fate.new_name in names and owner in fate.classes:
                        yield source, _definition_in(source, owner, fate.new_name), was, fate.new_name, True

    def _sees_global(self, source: Source, definition: Definition, name: str) -> bool:
        node = definition.node
        if not _has_plain_decorators(node) or "globals()" in source.text:
            return True
        if isinstance(node, ast.ClassDef) and any(map(_registers_subclasses, self._relatives(name))):
            return True
        as_value = re.compile(rf"(?<!class )(?<!def )\b{name}\b(?![.(])")
        holders = (path for path, text in self._mentioning(name) if ".__name__" in text and as_value.search(text))
        return isinstance(node, ast.ClassDef | Function) and any(_reads_names(self._new[path]) for path in holders)

    def _sees_member(self, source: Source, definition: Definition, name: str) -> bool:
        owner = definition.name if isinstance(definition.node, ast.ClassDef) else definition.owner.rpartition(".")[2]
        if any(OWN_LOOKUP.search(ast.unparse(each)) for each in self._relatives(owner)):
            return True
        if isinstance(definition.node, Function):
            return not _has_plain_decorators(definition.node) or self._extends_a_library(owner)
        if any(map(NAMING_BASES.fullmatch, self._fates.kin([owner]))):
            return True
        is_spread = re.compile(rf"\b({owner}|cls)\([^()]*\*\*").search
        return any(FIELD_READERS.search(text) or is_spread(text) for _, text in self._mentioning(owner))

    def _extends_a_library(self, owner: str) -> bool:
        """Whose class may have called a method by its old name."""
        relatives = {each.name: each for each in self._relatives(owner)}
        bases = {ast.unparse(base) for each in relatives.values() for base in each.bases}
        foreign = (base for base in bases if class_name_in(base) not in relatives)
        return not all(PLAIN_BASES.fullmatch(base) or base.endswith(("Enum", "NamedTuple")) for base in foreign)

    def _mentioning(self, words: str) -> Iterator[tuple[str, str]]:
        """Paths and texts. Parsing every file of an engine would take a minute."""
        whole = re.compile(rf"\b{words}\b")
        return ((path, text) for path, text in self._texts.items() if words in text and whole.search(text))

    def _relatives(self, name: str) -> Iterator[ast.ClassDef]:
        """The class and its ancestors."""
        pending, seen = [name], {name}
        while pending:
            wanted = pending.pop()
            for path, _ in self._mentioning(f"class {wanted}"):
                for each in self._new[path].definitions:
                    if isinstance(each.node, ast.ClassDef) and each.name == wanted:
                        yield each.node
                        parents = {class_name_in(ast.unparse(base)) for base in each.node.bases}
                        pending += parents - seen
                        seen |= parents

    @cached_property
    def _quoted_elsewhere(self) -> set[str]:
        """What settings and native code may pass to a lookup."""
        names = set[str]()
        for path in self._others:
            text = read_source(self._new.root / path)
            names.update(WORD.findall(text if path.endswith(SETTINGS) else " ".join(QUOTED.findall(text))))
        return names

    def _builders(self, name: str) -> Iterator[tuple[str, ast.expr]]:
        """The strings that could be put together as the name."""
        for path, fragments in self._fragments.items():
            lines = {line for line, fragment in fragments if fragment in name}
            if not lines:
                continue
            for node in self._new[path].nodes():
                if isinstance(node, STRINGS) and node.lineno in lines and _spells(node, name):
                    yield path, node

    @cached_property
    def _fragments(self) -> dict[str, list[tuple[int, str]]]:
        return {path: [*_fragments_in(text)] for path, text in self._texts.items() if _looks_up(text)}


def _looks_up(text: str) -> bool:
    return any(each in text for each in OTHER_LOOKUPS) or bool(ATTRIBUTE_LOOKUP.search(text))


def _fragments_in(text: str) -> Iterator[tuple[int, str]]:
    """What is spelled out of the strings that are put together near a lookup, each with its line."""
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if '"' not in line and "'" not in line:
            continue
        fragments = map("".join, FRAGMENT.findall(line))
        for fragment in (each for each in fragments if len(each.strip("_")) >= LEAST_LETTERS):
            if _looks_up("\n".join(lines[max(index - LINES_AROUND, 0) : index + LINES_AROUND])):
                yield index + 1, fragment


def _definition_in(source: Source, owner: str, name: str) -> Definition:
    own = (each for each in source.definitions if each.name == name and each.owner.rpartition(".")[2] == owner)
    classes = (each for each in source.definitions if each.name == owner and isinstance(each.node, ast.ClassDef))
    return next(own, None) or next(classes)


def _uses(source: Source, definition: Definition, name: str) -> tuple[Mark, ...]:
    if isinstance(definition.node, Function):
        return (Mark(source.path, "call", position_of(definition.node)),)
    if isinstance(definition.node, ast.ClassDef) and definition.name == name:
        return uses_of_class(source, name)
    return (Mark(source.path, "use", name=name),)


def _has_plain_decorators(node: ast.stmt) -> bool:
    return all(NAMELESS_DECORATORS.fullmatch(ast.unparse(each)) for each in getattr(node, "decorator_list", ()))


def _registers_subclasses(node: ast.ClassDef) -> bool:
    has_hook = any(isinstance(each, Function) and each.name == "__init_subclass__" for each in node.body)
    return has_hook or any(each.arg == "metaclass" and "ABCMeta" not in ast.unparse(each) for each in node.keywords)


def _reads_names(source: Source) -> bool:
    """Whether it takes the name of a class or a function, other than for a message."""
    pending: list[ast.AST] = [source.tree] if source.tree else []
    while pending:
        match node := pending.pop():
            case ast.Attribute(ast.Name(), "__name__"):
                return True
            case ast.Raise() | ast.Assert() | ast.FunctionDef(name="__repr__" | "__str__"):
                continue
        if not is_log_call(node):
            pending += ast.iter_child_nodes(node)
    return False


def _spells(node: ast.expr, name: str) -> bool:
    template = _template(node)
    if not re.fullmatch(r"[\w.:]+", PLACEHOLDER.sub("", template)):
        return False
    parts = re.split(r"[.:]", PLACEHOLDER.sub("*", template))[-1].split("*")  # of a dotted path, the last name
    is_distinctive = len(parts) > 1 and any(len(part.strip("_")) >= LEAST_LETTERS for part in parts)
    return is_distinctive and bool(re.fullmatch(r"\w+".join(parts), name))


def _template(node: ast.expr) -> str:
    """With `{}` for all that is not spelled out."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr(parts):
            return "".join(map(_template, parts))
        case ast.BinOp(left, ast.Add(), right):
            return _template(left) + _template(right)
    return "{}"
