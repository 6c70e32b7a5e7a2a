"""`compare`: two targets on the same plan. Any difference is a finding, and what both get wrong is not."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import astuple

from deepdiff import DeepDiff
from msgspec.structs import replace

from hybridcheck.checks.run import Run
from hybridcheck.core.errors import UsageError
from hybridcheck.core.findings import Finding
from hybridcheck.execution.target import Capabilities
from hybridcheck.execution.trace import Plan, Trace
from hybridcheck.schedule.case import Case, Mode
from hybridcheck.schedule.files import CaseFile
from hybridcheck.subjects.base import attribute
from hybridcheck.subjects.behaviour import ASPECTS, Behaviour
from hybridcheck.subjects.costs import PEAK_MEMORY
from hybridcheck.subjects.results import Result
from hybridcheck.subjects.single import SingleTarget, TracedSubject
from hybridcheck.targets.child import Child
from hybridcheck_reference.config import ModelName

ITEMS_SHOWN = 3  # on each side of the first that differs
Names = tuple[str, str]  # of the two sides


class Comparison(TracedSubject):
    """It has no use for goldens, and each side is still held to the reference."""

    def __init__(self, a: SingleTarget, b: SingleTarget) -> None:
        self.a, self.b, self.targets = a, b, (a.target, b.target)
        self.capabilities = _in_common(a.capabilities, b.capabilities)

    def is_held_to(self, case: Case) -> bool:
        return self.b.is_held_to(case)

    def check(
        self, case: Case, model: ModelName, modes: tuple[Mode, ...], file: CaseFile | None = None
    ) -> Iterator[Result]:
        first, second = (side.oracle(case, model) for side in (self.a, self.b))
        oracles = (first, first if first.case == second.case else second)
        has_one_layout = self.a.capabilities.page_layout == self.b.capabilities.page_layout
        for mode in modes:
            plans = [replace(oracle.plan(mode), with_pages=has_one_layout, with_entries=True) for oracle in oracles]
            traces = self._traces(*plans)
            if self._must_match(*traces):
                plans = [replace(plan, without_probes=traces[0].misfits | traces[1].misfits) for plan in plans]
                traces = self._traces(*plans)
            result = self.weigh(case, *(Run(oracles[at].case, plans[at], oracles[at], traces[at]) for at in (0, 1)))
            result.base_reached = traces[0].reached
            result.not_checked |= self._unrecorded(plans[1])
            if not has_one_layout:
                result.not_checked["page_bytes"] = "the two targets lay their pages out differently"
            yield result

    def weigh(self, case: Case, old: Run, new: Run) -> Result:
        if undriven := next((run for run in (old, new) if run.trace.undriven), None):
            result = self.b.judge(case, undriven)
            result.is_refused &= bool(old.trace.undriven and new.trace.undriven)
            return result
        attribute(self.a.judge(case, old), result := self.b.judge(case, new))
        result.findings[:0] = differences(Behaviour(old), Behaviour(new))[:1]
        result.run = new if result.findings else None
        return result

    def _must_match(self, old: Trace, new: Trace) -> bool:
        """Whether both must run again without the probes that fit only one, which would show as differences."""
        return old.misfits.keys() != new.misfits.keys()

    def _unrecorded(self, plan: Plan) -> dict[str, str]:
        """Two empty lists are not equal if neither target would have filled its own."""
        if self.a.capabilities.lists_cache or self.b.capabilities.lists_cache:
            if plan.config.connector:
                return {"page_bytes": "a connector does not show what it stores or evicts"}
            return {}
        aspects = ["insertions", "evictions"]
        if not plan.config.family.resumes_anywhere:
            aspects.append("checkpoints")
        if plan.config.host_pages:
            aspects.append("page_bytes")
        return dict.fromkeys(aspects, "neither target records them")

    def _traces(self, plan_a: Plan, plan_b: Plan) -> tuple[Trace, Trace]:
        """Two engines in this process would share each other's patches and CUDA state, so they take turns."""
        a, b = self.a.target, self.b.target
        if not isinstance(a, Child):
            return a.run(plan_a), b.run(plan_b)
        with ThreadPoolExecutor(1) as pool:
            pending = pool.submit(a.run, plan_a)
            try:
                trace_b = b.run(plan_b)
                return pending.result(), trace_b
            except BaseException:
                while not pending.done():  # A may still be starting its process
                    a.interrupt()
                    wait([pending], 0.1)
                raise


def differences(a: Behaviour, b: Behaviour, names: Names = ("A", "B")) -> list[Finding]:
    """The first in each aspect. The earliest leads, since the others may follow from it."""
    found = []
    for aspect in ASPECTS:
        for subject in sorted({*a.values[aspect], *b.values[aspect]}):
            sides = a.values[aspect][subject], b.values[aspect][subject]
            if aspect == PEAK_MEMORY and not all(sides):  # not every target tells
                continue
            if sides[0] != sides[1]:
                tree = DeepDiff(*sides, view="tree", zip_ordered_iterables=True)
                index = min(level.path(output_format="list")[0] for levels in tree.values() for level in levels)
                moments = (moment for side in (a, b) for moment in side.moments[aspect, subject][index : index + 1])
                found.append((min(map(astuple, moments)), aspect, subject, index))
    firsts = {aspect: (step, aspect, subject, index) for (step, _), aspect, subject, index in sorted(found)[::-1]}
    order = dict.fromkeys(aspect for _, aspect, *_ in sorted(found))
    return [_difference(a, b, names, *firsts[aspect]) for aspect in order]


def _difference(a: Behaviour, b: Behaviour, names: Names, step: int, aspect: str, subject: str, index: int) -> Finding:
    sides = a.values[aspect][subject], b.values[aspect][subject]
    shown = [side[index] if index < len(side) else "nothing" for side in sides]
    labels = [name.ljust(max(map(len, names))) for name in names]
    if aspect == "page bytes" and index:  # one side wrote the page again, with other bytes
        shown = [side[: index + 1][-1] for side in sides]
    if isinstance(shown[0], bytes) and isinstance(shown[1], bytes):
        message, details = _bytes_differ(subject, shown[0], shown[1], labels)
    else:
        verb = "differs" if aspect == PEAK_MEMORY else "differ"
        message = f"{aspect} {verb} for {subject}: {names[0]} has {_brief(shown[0])}"
        message += f" where {names[1]} has {_brief(shown[1])}"
        window = slice(max(0, index - ITEMS_SHOWN), index + ITEMS_SHOWN + 1)
        rows = [", ".join(map(_brief, side[window])) or "nothing" for side in sides]
        details = [f"{name}  {row}" for name, row in zip(labels, rows, strict=True)]
    return Finding(ASPECTS[aspect], f"differs.{aspect}".replace(" ", "-"), message, step, tuple(details))


def _brief(value: object) -> str:
    return f"{len(value)} bytes" if isinstance(value, bytes) else str(value)


def _bytes_differ(subject: str, a: bytes, b: bytes, labels: list[str]) -> tuple[str, list[str]]:
    offset = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    start = offset // 16 * 16
    details = [
        f"{name}  {len(page)} bytes; from {start}: {page[start : start + 16].hex(' ', 4)}"
        for name, page in zip(labels, (a, b), strict=True)
    ]
    if sorted(a) == sorted(b):
        details.append("They are the same bytes in another order, so the layout has changed.")
    return f"page bytes differ for {subject}, from byte {offset}", details


def _in_common(a: Capabilities, b: Capabilities) -> Capabilities:
    both = Capabilities(
        f"A is {a.description}; B is {b.description}",
        tuple(family for family in a.families if family in b.families),
        tuple(model for model in a.models if model in b.models),
        tuple(mode for mode in a.modes if mode in b.modes),
        a.features & b.features,
        a.follows_policy and b.follows_policy,
        "; ".join(dict.fromkeys(filter(None, (a.untested, b.untested)))),
        family_features={family: a.features_in(family) & b.features_in(family) for family in a.families},
        policies=b.policies,
        needs_draft_room=a.needs_draft_room or b.needs_draft_room,
        replaced=b.replaced,
    )
    if not (both.families and both.models and both.modes):
        raise UsageError("these two targets have no family, model and mode in common; compare like with like")
    return both
