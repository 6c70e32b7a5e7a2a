"""Turns request drafts into steps."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args

from hybridcheck.schedule.case import Action, Segment, Step, Submit, Verbatim, prompt_length, segment_length
from hybridcheck.schedule.generate.configs import own_boundaries
from hybridcheck.schedule.generate.drafts import REACHES, Length, RequestDraft
from hybridcheck_reference.config import Config
from hybridcheck_reference.events import StoredComponent, Tier

COMPONENTS: tuple[StoredComponent, ...] = get_args(StoredComponent)


class Builder:
    def __init__(self, config: Config, longest_prompt: int) -> None:
        self.config = config
        self.steps: list[Step] = []
        self.submits: dict[str, Submit] = {}
        self.longest_prompt = longest_prompt
        self._saved: list[Submit] = []  # the last request before each save of a slot
        self._restored: Submit | None = None  # which is then the newest in the cache

    def add(self, draft: RequestDraft) -> None:
        self.submit(self._prompt(draft), draft.max_new_tokens, **draft.extras)
        if draft.disruption is None:
            self._wait(draft.wait)
            return
        what, number, wait = draft.disruption
        if what in ("abort", "pause"):
            self._wait(1 if draft.wait is None else draft.wait)  # a drain would leave nothing to disrupt
            victim = self.recent(number).id
            self.steps.append(Action(abort=victim) if what == "abort" else Action(pause=victim))
        elif what == "restore" and self._saved:
            index = (-1 - number) % len(self._saved)
            self.steps.append(Action(restore_slot=f"slot {index}"))
            self._restored = self._saved[index]
        elif what in ("save", "restore"):
            self.steps.append(Action(save_slot=f"slot {len(self._saved)}"))
            self._saved.append(self.recent(0))
        else:
            self._wait(draft.wait)
            tiers: list[Tier] = [tier for tier in get_args(Tier) if tier in what]
            if what in ("damage", "lose"):
                component = COMPONENTS[number % len(COMPONENTS)]
                self.steps.append(Action(damage_storage=number) if what == "damage" else Action(lose_storage=component))
                tiers = ["device", "host"]
            self.steps += [Action(evict=tier) for tier in tiers]
        self._wait(wait)

    def submit(self, prompt: tuple[Segment, ...], max_new_tokens: int, **extras: Any) -> None:
        submit = Submit(id=f"r{len(self.submits)}", prompt=prompt, max_new_tokens=max_new_tokens, **extras)
        self.submits[submit.id] = submit
        self.steps.append(Action(submit=submit))

    def ask_again(self, earlier: list[Submit], flushed: Sequence[Tier]) -> None:
        self._wait(None)
        self.steps += [Action(evict=tier) for tier in flushed]
        for submit in earlier:
            self.submit(submit.prompt, 4, namespace=submit.namespace)

    def recent(self, back: int) -> Submit:
        return list(self.submits.values())[-1 - back % len(self.submits)]

    def _wait(self, num_steps: int | None) -> None:
        if num_steps:
            self.steps.append(Action(step=num_steps))
        elif num_steps is None and self.steps[-1] != "drain":
            self.steps.append("drain")

    def _prompt(self, draft: RequestDraft) -> tuple[Segment, ...]:
        stream, total = f"s{len(self.submits)}", self._tokens(draft.total, self.longest_prompt)
        if draft.relation == "new" or not self.submits:
            return ((stream, total),)
        parent, self._restored = self._restored or self.recent(draft.parent), None
        length = prompt_length(parent, self.submits)
        if draft.relation == "repeat":
            return parent.prompt
        if draft.relation == "graft":  # the same tokens in the same places, after another beginning
            fork, root = self._tokens(draft.fork, length), _first_stream(self.recent(draft.parent + 1))
            return ((stream if root == _first_stream(parent) else root, fork), *self._rest(parent.prompt, fork, stream))
        if draft.relation in ("prefix", "fork"):
            head = self._cut(parent.prompt, self._tokens(draft.fork, length))
        else:
            head = parent.prompt + (Verbatim(output=parent.id),) * (draft.relation == "next turn")
        if draft.relation == "prefix":
            return head
        return (*head, (stream, max(1, total - sum(segment_length(segment, self.submits) for segment in head))))

    def _tokens(self, length: Length, limit: int) -> int:
        config, own = self.config, own_boundaries(self.config)
        grids = {
            "page": config.page_tokens,
            "big page": own[length.reach % len(own)],
            "chunk": config.chunked_prefill_size,
        }
        grid = (grids | {"pd page": config.pd_page_tokens, "none": 1})[length.grid]
        grid = grid if grid <= limit else config.page_tokens
        count = round(limit * length.reach / REACHES / grid)
        # The first few boundaries are where special cases live, and even steps would pass over them.
        return max(1, (min(count, length.reach) if length.reach < 4 else count) * grid + length.offset)

    def _cut(self, prompt: tuple[Segment, ...], num_tokens: int) -> tuple[Segment, ...]:
        head: list[Segment] = []
        for segment in prompt:
            if num_tokens > 0:
                head.append((segment[0], min(segment[1], num_tokens)) if isinstance(segment, tuple) else segment)
            num_tokens -= segment_length(segment, self.submits)
        return tuple(head)

    def _rest(self, prompt: tuple[Segment, ...], start: int, filler: str) -> Iterator[Segment]:
        """An output cannot be cut, so `filler` takes the place of one that `start` falls in."""
        for segment in prompt:
            length = segment_length(segment, self.submits)
            if start <= 0:
                yield segment
            elif start < length:
                yield (segment[0] if isinstance(segment, tuple) else filler, length - start)
            start -= length


def _first_stream(submit: Submit) -> str:
    first = submit.prompt[0]
    assert isinstance(first, tuple)
    return first[0]
