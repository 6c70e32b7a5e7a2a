"""The result of one run, and the report that results add up to."""

import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal

from hybridcheck.checks.checked import EXAMINED, Checked
from hybridcheck.checks.run import Run
from hybridcheck.core.errors import AdapterFault, TargetGone, UsageError
from hybridcheck.core.findings import Finding
from hybridcheck.core.merging import add_fields
from hybridcheck.execution.target import Capabilities
from hybridcheck.execution.trace import Reached
from hybridcheck.schedule.case import Case, Mode
from hybridcheck.schedule.generate.recipe import Recipe
from hybridcheck.schedule.paths import PATHS
from hybridcheck.stores.case import StoreCase
from hybridcheck.subjects.diagnosis import Experiment, History, Origin
from hybridcheck.subjects.known import Included, Known
from hybridcheck.subjects.reach import Reach
from hybridcheck_reference.config import ModelName
from hybridcheck_reference.events import Hits, InUse

LABELS = {"pd": "PD mode", "mtp": "MTP", "tp": "TP", "dp": "DP", "host": "the host tier", "storage": "the storage tier"}
LABELS |= {"hits_owed": "lost hits", "pd_pages": "PD pages", "expect": "`expect`", "policy": "the policy"}
LABELS |= {"real_model": "the real model", "real_model_in_pd": "the real model in PD mode"}
LABELS |= {"evidence": "what can be checked in the base", "spoiled_requests": "requests tainted by a wrong cell"}
LABELS |= {
    "age_of_defects": "whether the known defects are older than the change",
    "known_defects": "whether a failure is a known defect",
}
PROBE_GAP = "what the probe"
Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Answer:
    id: str
    tokens: list[int]
    hits: Hits
    prompt_tokens: int = 0
    knows_tiers: bool = True  # if not, `hits.device` is the total


@dataclass(kw_only=True)
class Result(Checked):
    """One case with one model in one mode."""

    case: Case
    model: ModelName
    mode: Mode
    answers: list[Answer]
    name: str = ""
    file: Path | None = None
    seconds: float | None = None
    is_from_search: bool = False  # then the file is the whole case, with no `--set` on top
    recipe: Recipe | None = None  # that a search made it from
    shrunk_from_steps: int | None = None
    replays: tuple[int, int] | None = None  # of a failure that comes and goes: in how many it showed, of how many
    excused: list[tuple[Finding, str]] = field(default_factory=list)
    refuted: set[tuple[Known, int]] = field(default_factory=set)  # entries that do not excuse their finding at a step
    run: Run | None = None  # kept if it failed, for the reports that draw it
    # From a server: what became of its requests, and how many of them and of their tokens equal the other side's.
    outcomes: Counter[str] = field(default_factory=Counter)
    matches: Counter[str] = field(default_factory=Counter)
    met_old_prompts: bool = False
    is_refused: bool = False  # by the engine, which has no such combination of options. Of two sides, by both
    uses: list[InUse] = field(default_factory=list)
    reached: Reached | None = None
    base_reached: Reached | None = None  # of two sides, the first's
    # Against a base: its findings that are gone, allowed differences by aspect, and the tokens of hits won and lost.
    mended: dict[str, str] = field(default_factory=dict)
    differences: dict[str, list[str]] = field(default_factory=dict)
    hit_changes: Counter[str] = field(default_factory=Counter)
    cost_changes: dict[str, Counter[str]] = field(default_factory=dict)  # by cost, its `rise` and its `fall`
    # What `bisect` adds: as data, and in words.
    origin: Origin | None = None
    experiments: list[Experiment] = field(default_factory=list)
    diagnosis: list[str] = field(default_factory=list)

    @property
    def is_cut_short(self) -> bool:
        return "rest_of_run" in self.not_checked

    @property
    def ending(self) -> str:
        """What cut it short."""
        return next((each.signature for each in self.shown if each.kind in ("crash", "hang")), "a crash or a hang")

    @property
    def shown(self) -> list[Finding]:
        """Its findings, with the excused ones, such as those that both of two compared targets have."""
        return [*self.findings, *(finding for finding, _ in self.excused)]

    def meets(self, entry: Known, finding: Finding) -> bool:
        return entry.covers(finding, self.name, self.file)

    def excuse_refusal(self) -> None:
        """If the engine has no such set-up, the case does not apply."""
        if self.is_refused:
            self.missing_evidence.discard("options")


@dataclass(frozen=True)
class LooseFinding:
    """One that is about a file, and not about a run of a case."""

    group: Literal["golden", "trace", "store", "start"]
    path: Path | None
    finding: Finding
    mode: Mode | None = None
    case: StoreCase | None = None


@dataclass(frozen=True)
class Mutant:
    path: str
    line: int
    change: str
    noticed: bool
    by: str  # the signature of what noticed it
    inconclusive: str = ""  # why it can be called neither noticed nor unnoticed


@dataclass
class Report:
    target: Capabilities
    known: list[Known] = field(default_factory=list)
    seed: int | None = None
    required_paths: Sequence[str] = ()  # by a search
    needs_tokens: bool = True  # not as one test among many, which may well be one whose requests are all aborted
    first_finding: tuple[int, float] | None = None  # after how many schedules and seconds a search made it
    started: float = field(default_factory=time.monotonic)
    reach: Reach | None = None
    mutants: list[Mutant] | None = None
    # All that follows adds up across jobs.
    results: list[Result] = field(default_factory=list)  # a search keeps only those with findings
    loose_findings: list[LooseFinding] = field(default_factory=list)
    excused: dict[str, tuple[Finding, str]] = field(default_factory=dict)  # the first of each signature, and why
    num_excused: Counter[str] = field(default_factory=Counter)
    fired: dict[Known, set[Path | None]] = field(default_factory=dict)  # in which files
    skipped: list[tuple[str, str]] = field(default_factory=list)  # cases, and why
    doubts: list[str] = field(default_factory=list)
    examined: Counter[str] = field(default_factory=Counter)
    gaps: dict[str, str] = field(default_factory=dict)  # what the checks say that they left out
    missing_evidence: set[str] = field(default_factory=set)
    tokens_by_mode: Counter[Mode] = field(default_factory=Counter)
    endings: set[tuple[Mode, str]] = field(default_factory=set)  # the signature of what cut each run short
    paths: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)
    matches: Counter[str] = field(default_factory=Counter)
    hit_tokens: dict[Mode, dict[str, int]] = field(default_factory=dict)  # of a trace's prompts, by their source
    handled: dict[str, str] = field(default_factory=dict)
    mended: dict[str, str] = field(default_factory=dict)
    differences: dict[str, list[str]] = field(default_factory=dict)
    hit_changes: Counter[str] = field(default_factory=Counter)
    cost_changes: dict[str, Counter[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    possible_paths: set[str] = field(default_factory=set)
    history: History | None = None
    is_interrupted: bool = False
    error: UsageError | AdapterFault | None = None  # what ended the work early
    num_schedules: int = 0
    num_cases: int = 0  # the written ones among those
    num_with_connector: Counter[str] = field(default_factory=Counter)  # the generated ones, by family
    num_restoring: Counter[str] = field(default_factory=Counter)  # those in which it restored a request
    num_passed: int = 0
    num_failed: int = 0
    num_cut_short: int = 0  # by a crash or a hang that was excused
    num_requests: int = 0
    num_tokens: int = 0
    num_prompt_tokens: int = 0

    def fresh(self) -> "Report":
        """An empty one for the same target, to be absorbed."""
        return Report(self.target, self.known, reach=self.reach and self.reach.fresh())

    def count(self, result: Result) -> None:
        """Adds it to the totals, once `excuse_known` has taken the known findings out."""
        for finding, reason in result.excused:
            self.excused.setdefault(finding.signature, (finding, reason))
            self.num_excused[finding.signature] += 1
            for entry in (entry for entry in self.known if result.meets(entry, finding)):
                self.fired.setdefault(entry, set()).add(result.file)
        add_fields(self, result, ("paths", "outcomes", "matches", "examined", "missing_evidence"))
        seldom = ("handled", "mended", "differences", "hit_changes", "cost_changes")
        add_fields(self, result, (name for name in seldom if getattr(result, name)))
        if self.reach:
            reached = result.reached, result.base_reached
            self.reach.count(result.case, result.model, result.mode, result.recipe, *reached, not result.findings)
        # What a failure kept from being checked goes without saying.
        self.gaps = (result.not_checked if not result.findings or result.missing_evidence else {}) | self.gaps
        self.tokens_by_mode[result.mode] += result.examined["tokens"]
        if result.is_cut_short:
            self.endings.add((result.mode, result.ending))
        self.num_failed += bool(result.findings)
        self.num_cut_short += result.is_cut_short and not result.findings
        self.num_passed += not (result.findings or result.doubts or result.missing_evidence or result.is_cut_short)
        self.num_requests += len(result.answers)
        self.num_prompt_tokens += sum(answer.prompt_tokens for answer in result.answers)
        self.num_tokens += sum(len(answer.tokens) for answer in result.answers)

    def absorb(self, other: "Report") -> None:
        """Adds another job's share. What its search found is left out if this one's found it too."""
        seen, results = self.signatures, self.results
        names = [each.name for each in fields(self)]
        add_fields(self, other, names[names.index("results") :])
        if self.reach and other.reach:
            self.reach.absorb(other.reach)
        for result in other.results:
            result.findings = [
                each for each in result.findings if not (result.is_from_search and each.signature in seen)
            ]
        self.results = results + [result for result in other.results if result.findings or not result.is_from_search]
        self.loose_findings = [*dict.fromkeys(self.loose_findings)]
        self.doubts, self.notes = [*dict.fromkeys(self.doubts)], [*dict.fromkeys(self.notes)]

    @contextmanager
    def until_stopped(self) -> Iterator[None]:
        """Ctrl-C, a target that is gone for good, or an error ends the work and keeps the report."""
        try:
            yield
            return
        except KeyboardInterrupt:
            self.doubts.append("the run was interrupted")
        except TargetGone as gone:
            self.doubts.append(f"the rest did not run: {gone}")
        except Exception as error:
            self.error = error if isinstance(error, UsageError) else AdapterFault(traceback.format_exc())
            self.doubts.append("the rest did not run, because of an error")
        self.is_interrupted = True

    def raise_unless_failed(self) -> None:
        """An error with no finding before it leaves nothing to report."""
        if self.error and not self.has_findings:
            raise self.error

    @property
    def signatures(self) -> set[str]:
        findings = [finding for result in self.results for finding in result.findings]
        return {finding.signature for finding in (*findings, *(loose.finding for loose in self.loose_findings))}

    @property
    def fixed(self) -> dict[str, str]:
        """The base's defects that no run of the tree has. A change that breaks something may only have hidden them."""
        if self.has_findings:
            return {}
        return {signature: message for signature, message in self.mended.items() if signature not in self.excused}

    @property
    def has_findings(self) -> bool:
        return bool(self.history or self.signatures)

    @property
    def not_checked(self) -> dict[str, str]:
        zeros = {what: reason for what, reason in EXAMINED.items() if not self.examined[what]}
        if "pd_pages" in zeros and "pd" not in self.tokens_by_mode:
            zeros["pd_pages"] = "no run in PD mode" if "pd" in self.target.modes else "the target has no PD mode"
        return zeros | self.target.not_shown | self.gaps

    @property
    def all_doubts(self) -> list[str]:
        """With those that can be told only when all jobs have ended."""
        doubts = [*dict.fromkeys(self.doubts)]
        missed = [path for path in self.required_paths if self.path_counts.get(path) == 0]
        if missed and not self.has_findings:
            doubts.append(f"the search never reached {', '.join(missed)}; try more schedules")
        unrestored = sorted(family for family in self.num_with_connector if not self.num_restoring[family])
        if unrestored and not self.has_findings:
            doubts.append(
                f"no request was restored through the connector in {', '.join(unrestored)}; "
                "try more schedules, or check its options"
            )
        # A probe that does not fit comes first, since the other gaps follow from it.
        misfits = {what for what in self.missing_evidence if what.startswith(PROBE_GAP)}
        doubts[:0] = [self.gaps[what] for what in sorted(misfits)]
        doubts += self.reach.doubts() if self.reach and not self.has_findings else []
        doubts += [self.unchecked(what) for what in sorted(self.missing_evidence - misfits)]
        for entry, files in self.fired.items():
            if entry.case and len(names := sorted(map(str, files))) > 1:
                fix = f"add a folder, as in `case: {Path(names[0]).absolute().parent.name}/{entry.case}`"
                doubts.append(f"the known finding for `{entry.case}` excuses {' and '.join(names)}; {fix}")
        if self.skipped and not self.num_schedules:
            return doubts or ["none of the cases can run on this target"]
        return doubts + ([] if self.has_findings or self.is_interrupted else [*self._nothing_examined()])

    def unchecked(self, what: str) -> str:
        return f"{label(what)} went unchecked: {self.gaps[what]}"

    @property
    def barren_modes(self) -> list[Mode]:
        return sorted({mode for mode, _ in self.endings if not self.tokens_by_mode[mode]})

    def _nothing_examined(self) -> Iterator[str]:
        if barren := self.barren_modes:
            endings = " or ".join(sorted({ending for mode, ending in self.endings if mode in barren}))
            yield f"no token was examined in {' or '.join(barren)} mode: {endings} always came first"
        elif self.needs_tokens and not self.examined["tokens"]:
            yield f"no token was examined: {self.not_checked['tokens']}"
        elif self.required_paths and not self.examined["hits_owed"] and "hits_owed" not in self.gaps:
            yield "no request had a required hit, so none could be missed; try more schedules, or widen `Retains`"

    @property
    def renames(self) -> dict[str, str]:
        return dict(sorted(self.reach.renames.items())) if self.reach else {}

    @property
    def path_counts(self) -> dict[str, int]:
        return {path: self.paths[path] for path in PATHS if path in self.possible_paths}

    @property
    def silent_entries(self) -> list[Known]:
        own = (
            entry for entry in self.known if entry.applies_to(self.target.release) and not isinstance(entry, Included)
        )
        return [entry for entry in own if entry not in self.fired]

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.has_findings else "inconclusive" if self.all_doubts else "pass"


def label(what: str) -> str:
    """A key of `not_checked`, in words."""
    return LABELS.get(what, what.replace("_", " "))
