"""A session keeps what its last turn can be resumed from, until it is closed."""

from collections.abc import Callable, Iterator

from hybridcheck_engine.coordinator import Coordinator
from hybridcheck_engine.kinds.base import StateKind
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import PageNode
from hybridcheck_reference.events import COMPLETE


class Sessions:
    def __init__(self, cache: Coordinator, on_close: Callable[[str], None]) -> None:
        self.cache, self._on_close = cache, on_close
        self.paths: dict[str, list[PageNode]] = {}  # the one whose turn was longest ago first
        self._closed = {""}

    def keep(self, sequence: Sequence, position: int) -> None:
        """Follows the release of a sequence that had got that far."""
        if (name := sequence.request.session) in self._closed or sequence.reason not in COMPLETE:
            return
        path = [self.cache.tree.nodes[key] for end, key in sequence.keys.items() if end <= position]
        while path and not self.cache.can_resume(path[-1]):
            path.pop()
        self._let_go(name)
        self._hold(name, path)

    def close(self, name: str) -> None:
        self._closed.add(name)
        self._let_go(name)
        self._on_close(name)

    def give_way(self) -> bool:
        """Closes a session that keeps something, if there is one, since a request needs room."""
        if name := next((name for name, path in self.paths.items() if path), None):
            self.close(name)
        return bool(name)

    def _hold(self, name: str, path: list[PageNode]) -> None:
        self.paths[name] = path
        self.cache.tree.hold(path)
        for kind, node in self._pages(path):
            kind.pin(node)

    def _let_go(self, name: str) -> None:
        self.cache.tree.let_go(path := self.paths.pop(name, []))
        for kind, node in self._pages(path):
            kind.unpin(node)

    def _pages(self, path: list[PageNode]) -> Iterator[tuple[StateKind, PageNode]]:
        if not path:
            return
        for kind in self.cache.kinds:
            yield from ((kind, node) for node in path if node.start >= kind.first_needed(path[-1].end))
