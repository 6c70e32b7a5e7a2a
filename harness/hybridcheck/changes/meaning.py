"""What code says, apart from how it is spelled and where it stands. Code whose meaning is equal is unchanged.

The base's code is read as it should be in the tree: with each name moved and renamed as its definition was. So a use
that a rename or a move has missed differs from it, as does a use of something that is gone.
"""

import ast
import builtins
import re
from collections.abc import Hashable, Mapping
from functools import cached_property
from math import inf
from pathlib import PurePosixPath

from hybridcheck.changes.fates import READS_HINTS, Fates
from hybridcheck.changes.logs import callee, may_raise, only_logs
from hybridcheck.changes.renames import WORD, respell
from hybridcheck.changes.signatures import Signature
from hybridcheck.changes.sources import Definition, Source, SourceTree, bound_by, local_names
from hybridcheck.changes.statements import SUITES, Function

DOTTED = re.compile(r"[\w.:]{1,200}")
IGNORED = {"ctx", "type_comment", "kind", "simple", "type_params", *SUITES}
# Any other decorator may read a function's annotations, as Triton's and FastAPI's do.
PLAIN_DECORATORS = re.compile(
    r"(\w+\.)*(staticmethod|classmethod|(cached_)?property|setter|abstractmethod|override|overload|final|(lru_)?cache|contextmanager"
    r"|no_grad|inference_mode)(\(.*\))?"
)
ITERATOR_HINT = re.compile(r"(\w+\.)*(Iterable|Iterator|Generator)\b")
ITERATOR_MAKERS = {"chain", "enumerate", "filter", "islice", "iter", "map", "reversed", "zip"}
FORMAT_FIELD = re.compile(r"(\{\w*\.[\w.]+)")  # with attributes, which `str.format` looks up
READS_LOCALS = re.compile(r"\b(locals\(|vars\(\)|f_locals)|(?<![\w.])(eval|exec)\(")
LIBRARY_CLASS = re.compile(r"(?!typing|collections\.abc)[\w.]+\.[A-Z]\w*")
ONLY_NAME_A_CLASS = {"cast", "isinstance", "issubclass", "super"}
UNPROVEN = "may no longer fit"  # only the base's code can mean this, so it equals nothing


class Reader:
    """Of one definition in the tree."""

    def __init__(self, tree: SourceTree, source: Source, definition: Definition, fates: Fates) -> None:
        self.source, self.definition, self._tree, self.fates = source, definition, tree, fates
        self._owner = definition.owner.rpartition(".")[2]
        self._meanings: dict[ast.AST, Hashable] = {}

    @cached_property
    def locals(self) -> set[str]:
        node = self.definition.node
        if isinstance(node, Function):
            return local_names(node)
        return set() if isinstance(node, ast.ClassDef) else local_names(node) - self.source.bindings.keys()

    @cached_property
    def _keeps_annotations(self) -> bool:
        decorators = map(ast.unparse, getattr(self.definition.node, "decorator_list", ()))
        is_read = any(each in self.source.text for each in READS_HINTS)
        is_read |= self.definition.name in self.fates.with_hints_read
        return is_read or not all(map(PLAIN_DECORATORS.fullmatch, decorators))

    def can_read(self, name: ast.Name) -> bool:
        if name.id in self.locals:
            return self._bound_from.get(name.id, 0) <= name.lineno
        return name.id in self.source.bindings or name.id == "__file__" or hasattr(builtins, name.id)

    def may_have(self, attribute: str) -> bool:
        return self.fates.is_known(attribute)

    @cached_property
    def _bound_from(self) -> dict[str, float]:
        """The line from which a local variable can be read. An iterator never can."""
        lines: dict[str, float] = {}
        nodes = [*ast.walk(self.definition.node)]
        for node in nodes:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                lines[node.id] = min(lines.get(node.id, inf), node.lineno)
        for node in nodes:
            match node:
                case ast.arg(name, ast.expr() as hint) if ITERATOR_HINT.match(ast.unparse(hint)):
                    lines[name] = inf
                case ast.arg(name):
                    lines[name] = 0
                case ast.comprehension(target):
                    lines |= dict.fromkeys(local_names(target), 0)
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], ast.GeneratorExp()):
                    lines[name] = inf
                case ast.Assign([ast.Name(name)], ast.Call() as call) if callee(call) in ITERATOR_MAKERS:
                    lines[name] = inf
        return lines

    def suite(self, nodes: list[ast.AST]) -> list[ast.AST]:
        """Without the statements that do nothing, or only log."""
        return [node for node in nodes if not (_is_inert(node) or (only_logs(node, self) and not may_raise(node)))]

    def guards(self) -> Hashable:
        return tuple((header, self.meaning(tests)) for header, tests in self.definition.guards)

    def whole(self, node: ast.AST) -> Hashable:
        suites = (self.suite(getattr(node, name, [])) for name in SUITES)
        return self.meaning(node), *(tuple(map(self.whole, suite)) for suite in suites)

    def meaning(self, node: object) -> Hashable:
        """Of a compound statement, only its header's."""
        if isinstance(node, list):
            return tuple(map(self.meaning, node))
        if not isinstance(node, ast.AST):
            return repr(node)
        if node not in self._meanings:
            self._meanings[node] = self._read(node)
        return self._meanings[node]

    def _read(self, node: ast.AST) -> Hashable:
        match node:
            case ast.Name(name) if (origin := self._origin(node)) and self._tree.is_copy(self.source.path, name):
                return "copy", self._placed(origin)
            case ast.Name() | ast.Attribute() if origin := self._origin(node):
                return self._placed(origin)
            case ast.Name("__file__" | "__package__" as name):
                return name, PurePosixPath(self.source.path).parent
            case ast.Name(name):
                return self.local(name) if name in self.locals else ("unbound", name)
            case ast.Attribute(value, name):
                return self.meaning(value), self.member(name, value)
            case ast.Constant(str(text)):
                return "text", self._text(text)
            case ast.arg(name, annotation):
                return self.local(name), self._annotation(annotation)
            case ast.AnnAssign(target, _, value):
                return "Assign", (self.meaning(target),), self.meaning(value)
            case ast.Import(aliases) | ast.ImportFrom(names=aliases):
                origins = (self._placed(self._tree.imported(self.source.path, node, each)) for each in aliases)
                return "import", *origins, *(self.local(bound_by(each)) for each in aliases)
            case ast.Call(function, arguments, keywords):
                named = zip(self._keywords(node), (self.meaning(each.value) for each in keywords), strict=True)
                return "call", self.meaning(function), self.meaning(arguments), *named, self._fit(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                name = "" if node is self.definition.node else self.local(node.name)
                parts = self.meaning([node.args, node.decorator_list]), self._annotation(node.returns)
                return type(node).__name__, name, *parts
            case ast.ClassDef():
                name = "" if node is self.definition.node else self.local(node.name)
                return "class", name, self.meaning([node.bases, node.keywords, node.decorator_list])
            case ast.ExceptHandler(caught, name):
                return "except", self.meaning(caught), name and self.local(name)
        is_expression = isinstance(node, ast.expr)  # whose `body` and `orelse` are no suites
        fields = (
            value for name, value in ast.iter_fields(node) if name not in IGNORED or (is_expression and name in SUITES)
        )
        return type(node).__name__, *map(self.meaning, fields)

    def _origin(self, node: ast.expr) -> str | None:
        match node:
            case ast.Name(name) if name not in self.locals:
                return self._tree.origin(self.source.path, name)
            case ast.Attribute(value, name) if (module := self._origin(value)) and ":" not in module:
                return self._tree.member(module, name)
        return None

    def _annotation(self, annotation: ast.expr | None) -> Hashable:
        return self.meaning(annotation) if self._keeps_annotations else None

    def member(self, name: str, holder: ast.expr) -> str:
        return name

    def _placed(self, origin: str) -> str:
        return origin

    def local(self, name: str) -> str:
        return name

    def _text(self, text: str) -> str:
        if DOTTED.fullmatch(text):
            return self._tree.module(self.source.path, text) if "." in text.strip(".") else text
        parts = FORMAT_FIELD.split(text)
        parts[::2] = (respell(part, self.fates.renames) for part in parts[::2])  # words need not follow a rename
        return "".join(parts)

    def _keywords(self, call: ast.Call) -> list[str | None]:
        return [each.arg for each in call.keywords]

    def _fit(self, call: ast.Call) -> str | None:
        return None


class BaseReader(Reader):
    """Of one in the base."""

    _renamed: Mapping[str, str] = {}

    def expect(self, successor: Reader) -> None:
        """A local variable has been renamed if the one name has taken the place of the other in all of the function."""
        if READS_LOCALS.search(self.source.segment(self.definition.node)):
            return
        lost, gained = self.locals - successor.locals, successor.locals - self.locals
        self._renamed = {name: self.fates.renames[name] for name in lost if self.fates.renames.get(name) in gained}

    def member(self, name: str, holder: ast.expr) -> str:
        if name in self.fates.signatures:
            for before, after in self._signatures(ast.Attribute(holder, name)):
                if (before.manner == "property") != (after.manner == "property"):
                    return UNPROVEN
        if not (fate := self.fates.members.get(name)):
            return name
        if fate.new_name and self._is_from_a_library(holder):
            return UNPROVEN
        is_own = _is_self(holder)
        if fate.is_unique or (is_own and self._owner in fate.classes):
            return fate.new_name or UNPROVEN
        return UNPROVEN if fate.new_name and not is_own else name

    def _is_from_a_library(self, holder: ast.expr) -> bool:
        """Whether all that its file says of a name is that it holds an object of a library's class."""
        makers = self.source.makers.get(ast.unparse(holder), ())
        origins = [self._origin(maker) or ":" for maker in makers]
        return bool(origins) and all(LIBRARY_CLASS.fullmatch(origin) for origin in origins)

    def _placed(self, origin: str) -> str:
        return self.fates.moves.get(origin, origin)

    def local(self, name: str) -> str:
        return self._renamed.get(name, name)

    def _text(self, text: str) -> str:
        """One that is a name or a dotted path may be given to `getattr` or to an import."""
        meaning = super()._text(text)
        if not DOTTED.fullmatch(text):
            return FORMAT_FIELD.sub(lambda field: respell(field[0], self.fates.public_renames), meaning)
        if meaning != text:
            return self._placed(meaning)
        return WORD.sub(lambda word: self.fates.public_renames.get(word[0], word[0]), text)

    def _keywords(self, call: ast.Call) -> list[str | None]:
        renames, names = self.fates.renames, super()._keywords(call)
        lost = {name for before, after in self._signatures(call.func) for name in before.keywords - after.keywords}
        return [renames.get(name, name) if name and name in lost else name for name in names]

    def _fit(self, call: ast.Call) -> str | None:
        """Whether its arguments still go to the same parameters."""
        keywords = [each.arg for each in call.keywords]
        for before, after in self._signatures(call.func):
            if before.manner != after.manner:
                return UNPROVEN
            if None in keywords or any(isinstance(each, ast.Starred) for each in call.args):
                if not after.extends(before):
                    return UNPROVEN
            elif (given := before.bind(len(call.args), [*map(str, keywords)])) is not None:
                expected = tuple(
                    name if name in after.keywords else self.fates.renames.get(name, name) for name in given
                )
                if after.bind(len(call.args), [*map(str, self._keywords(call))]) != expected:
                    return UNPROVEN
        if callee(call) in ONLY_NAME_A_CLASS:
            return None
        # It may call a function that it is given, as `partial` does, with any of its other arguments.
        for argument in (*call.args, *(each.value for each in call.keywords)):
            if isinstance(argument, ast.Attribute) or getattr(argument, "id", "cls") not in {*self.locals, "cls"}:
                for before, after in self._signatures(argument):
                    if not after.extends(before.renamed(self.fates.renames, but={*WORD.findall(ast.unparse(call))})):
                        return UNPROVEN
        return None

    def _signatures(self, function: ast.expr) -> list[tuple[Signature, Signature]]:
        """The changed ones that it may have."""
        name = getattr(function, "attr", None) or getattr(function, "id", "")
        name = "__init__" if name == "cls" else name
        changed = self.fates.signatures.get(name, [])
        if isinstance(function, ast.Attribute) and (origin := self._origin(function)) and ":" not in origin:
            return []  # a library's
        if name == "__init__" or _is_self(getattr(function, "value", None)):
            return [(before, after) for owner, before, after in changed if self._owner in self.fates.kin([owner])]
        return [(before, after) for _, before, after in changed]


def _is_self(node: ast.AST | None) -> bool:
    match node:
        case ast.Name("self" | "cls") | ast.Call(ast.Name("super")):
            return True
    return False


def _is_inert(node: ast.AST) -> bool:
    """`global` shows in what the names refer to."""
    match node:
        case ast.Expr(ast.Constant()) | ast.Pass() | ast.Global() | ast.AnnAssign(value=None):
            return True
    return False
