"""Brings a failing case as near to a default server and a plain client as the failure allows."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from hybridcheck.checks.oracle import Oracle
from hybridcheck.export.engines import ExportedEngine
from hybridcheck.export.sizes import POOL_KEYS, TOKEN_KEYS, with_longer_prompts, with_pages_of
from hybridcheck.schedule.case import Action, Case, Step, Submit, prompt_length, with_submits
from hybridcheck.schedule.fixed import CONNECTOR_KEYS
from hybridcheck.subjects.base import Subject
from hybridcheck.subjects.experiments import CannotReplay, Experiments, Variant
from hybridcheck.subjects.results import Result

# The conditions that no script of plain requests can bring about.
UNFORCEABLE = {
    "slow-transfers": "a transfer that takes several scheduler steps",
    "failed-transfers": "a transfer that fails",
    "damage": "a damaged or missing file in storage",
    "rewinds": "a request that is rewound",
    "media": "an image or other media in a prompt",
    "lora": "a LoRA adapter",
    "sessions": "a session",
}
SEEN_BY_CLIENTS = ("token.", "crash.", "hang.", "hit.reported", "hit.lost", "hit.undue")
LATER_STEPS = (1, 3)
LEAST_OUTPUT_TOKENS = 256  # of requests that are to fill a pool as they decode


class Study:
    """`result` is the run that is exported. Each edit is kept only if it still fails with the same signature."""

    def __init__(self, subject: Subject, failure: Result, signature: str, engine: ExportedEngine) -> None:
        self.result, self.signature, self._subject, self._engine = failure, signature, subject, engine
        config = failure.case.settings()
        self.defaults = msgspec.to_builtins(type(config)()) | engine.defaults(config)
        self.unforceable: list[str] = []
        self.needs_exact_step = False

    @property
    def case(self) -> Case:
        return self.result.case

    def run(self, show: Callable[[str], None]) -> None:
        show("taking away what no client can force")
        self._drop_unforceable()
        show("growing it to the engine's default sizes")
        self._grow()
        for _ in range(2):  # one key may have held another in place
            for key in self.needed_options:
                show(f"trying the default of {key}")
                self._keep(self._with_default(key))
        if not self.is_visible:
            self._keep([_asked_again(self.case)], must_be_visible=True)
        later = (_later(self.case, count) for count in LATER_STEPS)
        self.needs_exact_step = any(case != self.case and not self._fails(case) for case in later)

    @property
    def needed_options(self) -> dict[str, Any]:
        """The config keys that could not be given the engine's default."""
        config = msgspec.to_builtins(self.case.settings())
        return {key: value for key, value in config.items() if value != self.defaults[key]}

    @property
    def is_visible(self) -> bool:
        return _is_visible(self.result)

    def _drop_unforceable(self) -> None:
        for name, label in UNFORCEABLE.items():
            plain = self._subject.conditions[name].remove(self.case)
            if plain != self.case and not self._keep([plain]):
                self.unforceable.append(label)
        self._keep([self._subject.conditions["priorities"].remove(self.case)])
        plain = self._subject.conditions["pauses"].remove(self.case)
        if plain != self.case and not (self._keep([plain]) or self._engine.pause or self._keep([_crowded(plain)])):
            self.unforceable.append("a pause of one request")
        if any(submit.accept for submit in self.case.submits().values()):
            submits = (replace(submit, accept=()) for submit in self.case.submits().values())
            if not self._keep([with_submits(self.case, submits)]):
                self.unforceable.append("a given number of accepted drafts")

    def _grow(self) -> None:
        key = self._engine.page_key
        if self.defaults[key] > self.case.settings().page_tokens:
            self._keep(with_pages_of(self.case, key, self.defaults[key]))

    def _with_default(self, key: str) -> Iterator[Case]:
        if key in CONNECTOR_KEYS or key not in (needed := self.needed_options):
            return
        old, new, page = needed[key], self.defaults[key], self.case.settings().page_tokens
        case = replace(self.case, config=self.case.config | {key: new})
        yield case
        # What lay just past the old size then lies just past the new one.
        if key in TOKEN_KEYS and key not in POOL_KEYS and old and new and new > old:
            yield with_longer_prompts(case, new - old)
            yield with_longer_prompts(case, -(-(new - old) // page) * page)

    def _keep(self, cases: Iterable[Case], must_be_visible: bool = False) -> bool:
        """The first that fails. An edit may not hide from a client what it could see before."""
        for case in cases:
            if (result := self._fails(case)) and (_is_visible(result) or not (must_be_visible or self.is_visible)):
                self.result = result
                return True
        return False

    def _fails(self, case: Case) -> Result | None:
        with suppress(CannotReplay):
            result = Experiments(self._subject, self.result, ()).run(Variant(case, self.result.mode))
            if any(finding.signature == self.signature for finding in result.findings):
                return result
        return None


def _is_visible(result: Result) -> bool:
    if any(finding.signature.startswith(SEEN_BY_CLIENTS) for finding in result.findings):
        return True
    oracle = Oracle(result.case, "witness")
    return any(each.tokens != oracle.output(each.id)[: len(each.tokens)] for each in result.answers)


def _asked_again(case: Case) -> Case:
    """What is wrong in the cache then reaches a token."""
    steps = [*case.steps]
    for submit in case.submits().values():
        again = Submit(id=f"{submit.id} again", prompt=submit.prompt, max_new_tokens=2, namespace=submit.namespace)
        steps += ["drain", Action(submit=again)]
    return replace(case, steps=tuple(steps))


def _crowded(case: Case) -> Case:
    """For an engine that pauses a request only when its pool is full: two that decode side by side then fill it."""
    submits = case.submits()
    longest = max(prompt_length(submit, submits) for submit in submits.values())
    num_new = max(longest, LEAST_OUTPUT_TOKENS)
    case = with_submits(case, (replace(submit, max_new_tokens=num_new) for submit in submits.values()))
    rival = Action(submit=Submit(id="rival", prompt=(("rival", longest),), max_new_tokens=num_new))
    return replace(case, config=case.config | {"device_tokens": 2 * longest + num_new + 64}, steps=(rival, *case.steps))


def _later(case: Case, count: int) -> Case:
    """With each wait that much longer."""
    steps = list[Step]()
    for step in case.steps:
        steps.append(step)
        if step != "drain" and (step.step or step.until):
            steps.append(Action(step=count))
    return replace(case, steps=tuple(steps))
