"""SGLang's use of the device tier: whole pages, inserted after every prefill chunk rather than on release."""

from collections.abc import Callable

from hybridcheck_engine.coordinator import Coordinator, slots_of
from hybridcheck_engine.kinds.base import StateKind
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import PageNode
from hybridcheck_reference.config import SGLangConfig
from hybridcheck_reference.events import COMPLETE, Role


class EagerCoordinator(Coordinator):
    def __init__(self, config: SGLangConfig, kinds: list[StateKind], role: Role) -> None:
        super().__init__(config, config.page_tokens, kinds, unit_tokens=config.page_tokens)
        self.is_anchored = config.anchored_walk in ("always", role)
        self.after_insert: Callable[[Sequence, list[PageNode]], None] = lambda sequence, walked: None

    def match(self, sequence: Sequence) -> None:
        path = self.tree.walk(sequence, sequence.num_tokens - 1)
        sequence.branch_point = path[-1].end if path else 0
        while path and not self.can_resume(path[-1]):
            path.pop()
        self._admit(sequence, path)

    def match_for_handoff(self, sequence: Sequence) -> None:
        """Tombstones do not matter, because the window comes from the prefill worker."""
        self._admit(sequence, self.tree.walk(sequence, self.tail_start(sequence)))

    def tail_start(self, sequence: Sequence) -> int:
        """Where the first page begins that a handoff must bring in any case."""
        length = sequence.num_prompt_tokens
        last_page = (length - 1) // self.unit_tokens * self.unit_tokens
        return min([last_page, *(start for kind in self.kinds for start, _ in kind.last_pages(length))])

    def skip_to(self, sequence: Sequence, end: int) -> None:
        """Shares all that the tree has of the first `end` tokens and allocates the rest, for the caller to fill."""
        self._rematch(sequence, self._anchor(sequence), end)
        sequence.slots = slots_of(sequence.path)
        for kind in self.kinds:
            kind.skip_to(sequence, end)
        self.extend(sequence, end - len(sequence.slots))

    def has_room_to_skip(self, sequence: Sequence, end: int) -> bool:
        """Counts pages that it could share as new ones, since holding them takes them out of the room too."""
        pages = [(end - kind.first_needed(end)) // self.unit_tokens if kind.has_own_pool else 0 for kind in self.kinds]
        return bool((self.room() >= [end - sequence.position, *pages]).all())

    def reserve(self, sequence: Sequence) -> None:
        for kind in self.kinds:
            kind.skip_to(sequence, sequence.num_prompt_tokens - 1)
        super().reserve(sequence)

    def after_prefill(self, sequence: Sequence) -> None:
        """A request that missed for want of a window leaves one at the branch point, so that the next does not."""
        super().after_prefill(sequence)
        is_branching = sequence.num_shared_tokens < sequence.branch_point <= sequence.position
        if is_branching:
            self._slide(sequence, sequence.branch_point)
            self.insert(sequence, sequence.branch_point)
        self._slide(sequence, sequence.position)
        if not is_branching or sequence.position >= sequence.num_prompt_tokens:
            self.insert(sequence, sequence.position)

    def after_decode(self, sequence: Sequence, start: int) -> None:
        for kind in self.kinds:
            kind.after_decode(sequence, start)
        if not sequence.has_all_output:  # the next turn needs the window that goes with the last checkpoint
            self._slide(sequence, min(kind.resume_point(sequence) for kind in self.kinds))

    def after_handoff(self, sequence: Sequence) -> None:
        self.insert(sequence, sequence.position)

    def insert(self, sequence: Sequence, end: int) -> None:
        """Gives the tree the whole pages before `end`, and points the sequence at the tree's."""
        end -= end % self.unit_tokens
        anchor = self._anchor(sequence)
        self._insert(sequence, end, anchor)
        walked = self._rematch(sequence, anchor, end)
        sequence.slots[anchor.end if anchor else 0 : end] = slots_of(walked)
        self.after_insert(sequence, walked)

    def _publish(self, sequence: Sequence) -> None:
        if sequence.reason in COMPLETE:
            self.insert(sequence, sequence.position)
        self._free(sequence.slots[sequence.num_shared_tokens :])

    def _is_useful(self, node: PageNode) -> bool:
        return True  # a tombstone still serves a decode worker, and a branch point revives it

    def _admit(self, sequence: Sequence, path: list[PageNode]) -> None:
        self.tree.hold(path)
        sequence.path, sequence.slots, sequence.anchor = path, slots_of(path), path[-1] if path else None
        sequence.position, sequence.num_counted_tokens = len(sequence.slots), 0
        for kind in self.kinds:
            kind.resume(sequence, sequence.anchor)

    def _anchor(self, sequence: Sequence) -> PageNode | None:
        """The node matched at admission, if a walk may still start there. None is the root."""
        node = sequence.anchor
        if not (self.is_anchored and node):
            return None
        spells_the_tokens = self.tree.nodes.get(sequence.keys.get(node.end, b"")) is node  # a key has the namespace
        is_held = node.end <= sequence.num_shared_tokens and sequence.path[node.start // self.unit_tokens] is node
        return node if spells_the_tokens and is_held else None

    def _rematch(self, sequence: Sequence, anchor: PageNode | None, end: int) -> list[PageNode]:
        """Holds the new path before it lets go of the old, so that no node of both is ever evictable."""
        depth = anchor.end // self.unit_tokens if anchor else 0
        walked = self.tree.walk(sequence, end, anchor)
        self.tree.hold(walked)
        self.tree.let_go(sequence.path[depth:])
        sequence.path[depth:] = walked
        return walked

    def _slide(self, sequence: Sequence, end: int) -> None:
        for kind in self.kinds:
            kind.slide(sequence, end - 1)
