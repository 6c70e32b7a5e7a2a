"""The conditions that stand between a run and a line, as far as the line's own file shows them."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from hybridcheck.changes.needs import quoted
from hybridcheck.changes.statements import Function

MAX_HOPS = 3  # from a name to what it was set from, or from a function to where it is used
EXITS = (ast.Return, ast.Continue, ast.Break)


class Guards:
    def __init__(self, text: str) -> None:
        self._tree = tree = ast.parse(text)
        self._parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self._uses, self._assignments = defaultdict[str, list[ast.AST]](list), defaultdict[str, list[ast.AST]](list)
        for node in ast.walk(tree):
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
                self._uses[_name(node)].append(node)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assignments[_name(target)].append(node.value)

    def nearest(self, line: int) -> str:
        """The innermost `if` around the line, in words. Empty if its function has none."""
        for node, parent in self._outwards(self._statement(line)):
            if isinstance(parent, ast.If):
                return f"{quoted(parent.test)} is {'true' if node in parent.body else 'false'}"
        return ""

    def words(self, line: int) -> list[str]:
        """The names and strings that decide which way a run goes to the line and through it, the nearest first."""
        statement, found = self._statement(line), dict[str, None]()
        parts = (each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.expr))
        deciding: list[ast.AST] = [each for part in parts for each in ast.walk(part) if isinstance(each, ast.IfExp)]
        if isinstance(statement, ast.If | ast.While):
            deciding.append(statement.test)
        places = {statement: None}
        for _ in range(MAX_HOPS):
            deciding += [test for place in places for test in self._conditions(place)]
            new = [word for part in deciding for word in map(_name, ast.walk(part)) if word and word not in found]
            found |= dict.fromkeys(new)
            deciding = [value for word in dict.fromkeys(new) for value in self._assignments[word]]
            users = (use for place in places for owner in self._owners(place) for use in self._uses[owner])
            places = dict.fromkeys([*deciding, *users])
        return [*found]

    def _statement(self, line: int) -> ast.AST:
        starts = (node for node in ast.walk(self._tree) if isinstance(node, ast.stmt) and node.lineno == line)
        return next(starts, self._tree)

    def _outwards(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Each node with its parent, to the top of its function."""
        while (parent := self._parents.get(node)) and not isinstance(node, Function):
            yield node, parent
            node = parent

    def _conditions(self, place: ast.AST) -> Iterator[ast.expr]:
        """Those around it, and those of the exits before it."""
        for node, parent in self._outwards(place):
            if isinstance(parent, ast.If | ast.IfExp | ast.While) and node is not parent.test:
                yield parent.test
            for sibling in ast.iter_child_nodes(parent):
                if sibling is node:
                    break
                if isinstance(sibling, ast.If) and isinstance(sibling.body[-1], EXITS):
                    yield sibling.test

    def _owners(self, node: ast.AST | None) -> Iterator[str]:
        """The function and the class that it is in."""
        while node:
            if isinstance(node, Function | ast.ClassDef) and not node.name.startswith("__"):
                yield node.name
            node = self._parents.get(node)


@lru_cache(32)
def guards_of(text: str) -> Guards:
    """For Python that parses."""
    return Guards(text)


def _name(node: ast.AST) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.Constant(str(name)):
            return name
    return ""
