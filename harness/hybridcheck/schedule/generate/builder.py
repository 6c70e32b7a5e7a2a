"""Turns request templates into steps."""

from collections.abc import Sequence
from typing import Any, get_args

from hybridcheck.schedule.case import Action, Span, Step, Submit, Verbatim, prompt_length
from hybridcheck.schedule.generate import prompts
from hybridcheck.schedule.generate.choices import Choices
from hybridcheck.schedule.generate.configs import output_boundary, own_boundaries
from hybridcheck.schedule.generate.lookalikes import lookalikes
from hybridcheck.schedule.generate.prompts import Prompt
from hybridcheck.schedule.generate.templates import FOLLOW_UPS, REACHES, Disruption, Length, RequestTemplate, Wait
from hybridcheck.schedule.validation import stored_components
from hybridcheck_reference.config import MAX_TOKENS, Config
from hybridcheck_reference.events import Tier

MAX_OUTPUT_TOKENS = 24  # each costs a scheduler step
BACK = (0, 0, 0, 0, 0, 0, 0, 1)  # which request a disruption hits
AT_REQUESTS = ("abort", "pause", "rewind", "flush", "close", *FOLLOW_UPS)


class Builder:
    def __init__(self, config: Config, longest_prompt: int) -> None:
        self.config = config
        self.steps: list[Step] = []
        self.submits: dict[str, Submit] = {}
        self.longest_prompt = longest_prompt
        self._saved: list[Submit] = []  # the last request before each save of a slot
        self._restored: Submit | None = None  # which is then the newest in the cache

    def add(self, template: RequestTemplate) -> None:
        prompt, keys = self._prompt(template)
        if template.media:
            start = self._tokens(template.media.start, prompts.length_of(prompt, self.submits))
            prompt = prompts.with_media(
                prompt, template.media, start if template.media.start.reach else 0, self.submits
            )
        count = self._output(template.output, prompts.length_of(prompt, self.submits))
        stop_at = None if template.beyond_stop is None else count
        if template.num_emptied and self.config.host_pages and self.submits and template.relation != "new":
            self.ask_again([], self.config.tiers[:-1][: template.num_emptied])
            if template.is_split:
                shared = 1 + self._tokens(template.fork, prompts.length_of(prompt, self.submits)) // 2
                self.submit(prompts.head(prompt, shared, self.submits), 1, **keys | template.keys | {"session": ""})
                self._wait(None)
        self.submit(
            prompt, count + (template.beyond_stop or 0), stop_at=stop_at, **keys | template.keys | template.extras
        )

        first, submit = next((each.what for each in template.disruptions), None), self.recent(0)
        if template.aim:
            self._aim(submit, *template.aim)
        elif first not in ("save", "restore"):
            self._wait(1 if template.wait is None and first in AT_REQUESTS else template.wait)  # or none would be left
        victims = [*self.submits.values()]
        for disruption in template.disruptions:
            self._disrupt(disruption, victims[-1 - BACK[disruption.number >> 13] % len(victims)])
            self._wait(disruption.wait)

    def submit(self, prompt: Prompt, max_new_tokens: int, **extras: Any) -> None:
        submit = Submit(id=f"r{len(self.submits)}", prompt=prompt, max_new_tokens=max_new_tokens, **extras)
        self.submits[submit.id] = submit
        self.steps.append(Action(submit=submit))

    def ask_again(self, earlier: list[Submit], flushed: Sequence[Tier]) -> None:
        self._wait(None)
        self.steps += [Action(evict=tier) for tier in flushed]
        for submit in earlier:
            self.submit(submit.prompt, 2, **_keys(submit))

    def send_lookalikes(self, choices: Choices, flushed: Sequence[Tier], has_large_ids: bool) -> None:
        """Of the last request. Each tier has keys of its own, so the nearer ones are emptied first."""
        original = self.recent(0)
        if alike := [*lookalikes(original.prompt, self.submits, self.config.page_tokens, choices, has_large_ids)]:
            self.ask_again([], flushed)
            for prompt in alike:
                self.submit(prompt, 1, **_keys(original))

    def resume_from_all(self, earlier: list[Submit], capacity_tokens: int) -> None:
        """From the newest back, until the cache could hold no more. They come at once, so that none evicts another."""
        self._wait(None)
        counted: set[object] = set()  # a segment that several prompts share takes room once
        for submit in {(each.prompt, each.namespace, each.lora): each for each in reversed(earlier)}.values():
            if capacity_tokens > 0:
                self.submit((*submit.prompt, Verbatim(output=submit.id)), 1, **_keys(submit))
            new = tuple(segment for segment in submit.prompt if segment not in counted)
            capacity_tokens -= prompts.length_of(new, self.submits) + submit.num_output_tokens
            counted.update(new)

    def not_flushed(self) -> list[Submit]:
        """All but those that had ended when the only tier was emptied."""
        submits, num_ended = list[Submit](), 0
        for step in self.steps:
            if step == "drain":
                num_ended = len(submits)
            elif step.submit:
                submits.append(step.submit)
            elif (step.evict or step.flush) and not self.config.host_pages:
                submits, num_ended = submits[num_ended:], 0
        return submits

    def continue_sessions(self) -> None:
        """Once nothing else keeps their state."""
        if turns := self._last_turns():
            self.ask_again([], ("device",))
            self.resume_from_all(turns, MAX_TOKENS)

    def lengths(self) -> list[int]:
        return [prompt_length(submit, self.submits) + submit.max_new_tokens for submit in self.submits.values()]

    def recent(self, back: int) -> Submit:
        return list(self.submits.values())[-1 - back % len(self.submits)]

    def _last_turns(self) -> list[Submit]:
        """Of each session, but for those that a client leaves."""
        aborted = {step.abort for step in self.steps if step != "drain"}
        turns = {each.session: each for each in self.submits.values() if each.session and each.id not in aborted}
        return [*turns.values()]

    def _wait(self, num_steps: Wait) -> None:
        if num_steps:
            self.steps.append(Action(step=num_steps))
        elif num_steps is None and self.steps[-1] != "drain":
            self.steps.append("drain")

    def _aim(self, submit: Submit, moment: str, late: int) -> None:
        length = prompt_length(submit, self.submits)
        positions = {"first chunk": 1, "prefill end": length, "last step": length + submit.num_output_tokens - 2}
        self.steps.append(Action(until=Span(id=submit.id, tokens=max(1, positions[moment]))))
        self._wait(late)

    def _disrupt(self, disruption: Disruption, victim: Submit) -> None:
        what, number, page = disruption.what, disruption.number, self.config.page_tokens
        stream, length = f"s{len(self.submits)}", prompt_length(victim, self.submits)
        match what:
            case "abort":
                self.steps.append(Action(abort=victim.id))
            case "pause":
                self.steps.append(Action(pause=victim.id))
            case "rewind":
                decoded = max(1, victim.num_output_tokens - 2)
                in_page = (length + decoded) % page or page
                sizes = (1, 2, in_page, in_page + 1, in_page + page, decoded, decoded + 1, length)
                self.steps.append(Action(rewind=Span(id=victim.id, tokens=sizes[number % len(sizes)])))
            case "flush":
                self.steps.append(Action(flush="device"))
            case "close":
                self.steps += [Action(close_session=victim.session or turn.session) for turn in self._last_turns()[-1:]]
            case "resend":
                self.submit(victim.prompt, 2, **_keys(victim))
            case "fork":
                shared = prompts.head(victim.prompt, 1 + number % length, self.submits)
                self.submit((*shared, (stream, 1 + number % 3 * page)), 2, **_keys(victim))
            case "crowd":
                self.submit(((stream, self.longest_prompt),), 1)
            case "restore" if self._saved:
                index = (-1 - BACK[number >> 13]) % len(self._saved)
                self.steps.append(Action(restore_slot=f"slot {index}"))
                self._restored = self._saved[index]
            case "save" | "restore":
                self.steps.append(Action(save_slot=f"slot {len(self._saved)}"))
                self._saved.append(self.recent(0))
            case "damage":
                self.steps += [Action(damage_storage=number), Action(evict="device"), Action(evict="host")]
            case "lose":
                components = stored_components(self.config)
                lose = Action(lose_storage=components[number % len(components)])
                self.steps += [lose, Action(evict="device"), Action(evict="host")]
            case _:
                self.steps += [Action(evict=tier) for tier in get_args(Tier) if tier in what]

    def _prompt(self, template: RequestTemplate) -> tuple[Prompt, dict[str, str]]:
        """With the keys that it has from its parent."""
        stream, total = f"s{len(self.submits)}", self._tokens(template.total, self.longest_prompt)
        relation, keys = template.relation, {"session": f"chat {len(self.submits)}"} if template.is_turn else {}
        parent, self._restored = self._restored or (self.recent(template.parent) if self.submits else None), None
        if template.is_turn and template.parent < 2 and (turns := self._last_turns()):
            parent = turns[-1 - template.parent % len(turns)]
            if template.fork.offset >= 0:  # as most clients do, it waits for the answer
                self.steps.append(Action(until=Span(id=parent.id, tokens=max(self.lengths()))))
        if parent and parent.session and (template.is_turn or relation in ("next turn", "extend", "repeat")):
            relation, keys = relation if relation == "repeat" else "next turn", {"session": parent.session}
        if relation == "new" or not parent:
            return ((stream, total),), keys
        keys |= _keys(parent)
        fork = self._tokens(template.fork, prompt_length(parent, self.submits))
        if relation == "repeat":
            return parent.prompt, keys
        if relation == "graft":  # the same tokens in the same places, after another beginning
            root = prompts.first_stream(self.recent(template.parent + 1).prompt)
            root = stream if root == prompts.first_stream(parent.prompt) else root
            return ((root, fork), *prompts.rest(parent.prompt, fork, stream, self.submits)), keys
        if relation in ("prefix", "fork"):
            head = prompts.head(parent.prompt, fork, self.submits)
        else:
            head = parent.prompt
            if relation == "next turn":
                head += (Verbatim(output=parent.id),)
        more = (stream, max(1, total - prompts.length_of(head, self.submits)))
        return head if relation == "prefix" else (*head, more), keys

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

    def _output(self, length: int | Length, start: int) -> int:
        if isinstance(length, int):
            return length
        grid = self.config.page_tokens if length.grid == "page" else output_boundary(self.config)
        first = grid - start % grid + length.offset
        return next(
            count for count in (first + length.reach * self.config.page_tokens, first, 6) if count <= MAX_OUTPUT_TOKENS
        )


def _keys(submit: Submit) -> dict[str, Any]:
    return {"namespace": submit.namespace, "lora": submit.lora}
