"""Plants a mutant in a fork whose engine is already imported, where that is the same as importing it anew."""

import ast
import gc
import re
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType

from hybridcheck.changes.mutations import Mutation
from hybridcheck.changes.statements import Function
from hybridcheck.execution.trace import Branches
from hybridcheck.targets.loader import Loader

# These only call their function. Another, such as `triton.jit`, may have read or copied it.
PLAIN_DECORATOR = re.compile(
    r"(\w+\.)*(staticmethod|classmethod|(cached_)?property|setter|(lru_)?cache|contextmanager|override|abstractmethod"
    r"|no_grad|inference_mode)(\(.*)?"
)


class LiveMutants:
    def __init__(self, loader: Loader, at_import: Branches) -> None:
        """`at_import` is empty if the import was not traced. Then only a mark can say that a function has not run."""
        self._loader, self._lines, self._uncalled = loader, at_import.lines(), loader.uncalled_functions()
        self._functions: dict[str, list[FunctionType]] = defaultdict(list)
        if not (at_import or self._uncalled):
            return
        # Found once, in the template, since going through all objects would copy a fork's memory.
        for each in gc.get_objects():
            if type(each) is FunctionType:
                self._functions[each.__code__.co_filename].append(each)

    def plant(self, mutation: Mutation) -> bool:
        """Returns whether that could be done."""
        self._loader.mutation = mutation
        if not (loader := self._loader.loaded.get(mutation.path)):
            return True
        function = _outermost_function(ast.parse(loader.get_data(loader.path)), mutation.line)
        if not function or not all(PLAIN_DECORATOR.fullmatch(ast.unparse(each)) for each in function.decorator_list):
            return False
        body = range(function.body[0].lineno, (function.end_lineno or 0) + 1)
        was_traced_idle = mutation.path in self._lines and self._lines[mutation.path].isdisjoint(body)
        if mutation.line not in body or not (was_traced_idle or (mutation.path, function.lineno) in self._uncalled):
            return False
        place = function.name, min(each.lineno for each in (function, *function.decorator_list))
        code = next((each for each in _nested(self._loader.compile(loader)) if _place(each) == place), None)
        live = [each for each in self._functions[loader.path] if _place(each.__code__) == place]
        if not (code and live) or any(each.__code__.co_freevars != code.co_freevars for each in live):
            return False
        for each in live:
            each.__code__ = code
        return True


def _outermost_function(module: ast.Module, line: int) -> Function | None:
    functions = (node for node in ast.walk(module) if isinstance(node, Function))  # breadth first
    return next((each for each in functions if each.lineno <= line <= (each.end_lineno or 0)), None)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _place(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno
