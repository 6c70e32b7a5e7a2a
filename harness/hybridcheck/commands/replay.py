"""`trace`: replays a production trace with the witness.

A trace is far too large to keep, so each request is checked as it ends and then forgotten.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import islice
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace

from hybridcheck.checks.accounting import Auditor, left_with_requests
from hybridcheck.checks.checked import Checked, together
from hybridcheck.checks.hits import TIERS, check_reported_hits
from hybridcheck.checks.lockstep import Follower
from hybridcheck.checks.oracle import Oracle
from hybridcheck.checks.paths import count_paths
from hybridcheck.checks.policies import POLICIES
from hybridcheck.checks.progress import check_endings, check_handoffs
from hybridcheck.checks.run import Run
from hybridcheck.checks.state import check_coverage, check_state
from hybridcheck.checks.tokens import check_tokens
from hybridcheck.commands.mooncake import BLOCK_TOKENS, Line
from hybridcheck.core.documents import Invalid, convert
from hybridcheck.core.errors import UsageError, suggest
from hybridcheck.core.findings import Finding, first_of_each
from hybridcheck.execution.blame import Blame, Stopped
from hybridcheck.execution.runner import IDLE_STEPS, Session
from hybridcheck.execution.trace import Frame, Plan, Trace
from hybridcheck.schedule.case import FORMAT, Action, Case, Mode, Submit
from hybridcheck.schedule.generate.configs import production_sizes
from hybridcheck.subjects.base import Selection, Subject
from hybridcheck.subjects.excuses import excuse_known
from hybridcheck.subjects.results import Answer, LooseFinding, Report, Result
from hybridcheck_reference.config import config_class
from hybridcheck_reference.events import Audit, Cells, Event, Finished, Ran, Request
from hybridcheck_reference.rules.prompts import Prompt, Prompts

BAR_WIDTH = 30
CONCURRENCY = 4
REQUESTS_PER_AUDIT = 100  # an audit sorts every slot


def replay_trace(
    subject: Subject, path: Path, lines: dict[str, Line], family: str, selection: Selection, report: Report
) -> None:
    """In each mode. Stops at the first finding, since a cache that has gone wrong stays wrong."""
    capabilities = subject.capabilities
    if family not in capabilities.families:
        raise UsageError(f"a trace cannot be replayed as --family {family}; {suggest(family, capabilities.families)}")
    kind = config_class(family, policy := capabilities.policies.get(family))
    values = production_sizes(kind) | ({} if "host" in capabilities.features_in(family) else {"host_pages": 0})
    try:
        config = convert(values := values | dict(selection.overrides), kind)
    except Invalid as invalid:
        raise UsageError(f"--set does not suit {family}: {invalid}") from None
    blank = Case(format=FORMAT, family=family, config=values, steps=(), policy=policy)
    if lacking := subject.lacks(blank):
        raise UsageError(f"--set needs {', '.join(lacking)}, which this target lacks; drop that key")
    longest = max(line.input_length + line.output_length for line in lines.values())
    for key, limit in (("device_tokens", config.device_tokens), ("max_req_total_len", config.max_request_tokens)):
        if longest > limit:
            raise UsageError(f"{path}: the longest request has {longest} tokens; raise {key} to that or more")

    with report.until_stopped():
        for mode in selection.modes(subject)[selection.job :: selection.num_jobs]:
            replay = Replay(subject, lines, blank, mode, report, selection.on_progress)
            try:
                ending = replay.run()
            finally:
                replay.conclude()
            findings = [*_weigh_suspects(replay, subject, selection, report), *filter(None, [ending])]
            report.loose_findings += [LooseFinding("trace", path, finding, mode) for finding in findings]
            if findings:
                return


def _weigh_suspects(replay: "Replay", subject: Subject, selection: Selection, report: Report) -> list[Finding]:
    """Returns those that are new. A request's failure follows from all before it, so the whole trace is replayed."""
    if not replay.suspects:
        return []

    def play(case: Case, mode: Mode) -> Result:
        # It must go on past the known defects, to have a chance of showing each.
        scratch = Report(subject.capabilities, [replace(entry, when=()) for entry in report.known])
        ending = Replay(subject, replay.lines, case, mode, scratch, selection.on_progress).run()
        result = Result(case=case, model="witness", mode=mode, answers=[], excused=[*scratch.excused.values()])
        if ending:
            result.findings, result.not_checked = [ending], {"rest_of_run": "what would have followed a finding"}
        return result

    case = replace(replay.blank, steps=tuple(Action(submit=_submit(*each)) for each in replay.lines.items()))
    findings = first_of_each(finding for result in replay.suspects for finding in result.findings)
    whole = Result(case=case, model="witness", mode=replay.plan.mode, answers=[], findings=findings)
    excuse_known(subject, whole, report.known, selection.overrides, play)
    reasons = {finding.signature: reason for finding, reason in whole.excused}
    for result in replay.suspects:
        result.excused += [(each, reasons[each.signature]) for each in result.findings if each.signature in reasons]
        result.findings = [each for each in result.findings if each.signature not in reasons]
        for what in whole.missing_evidence:
            result.lack_evidence(what, whole.not_checked[what])
        report.count(result)
    return whole.findings


def _submit(name: str, line: Line) -> Submit:
    lengths = [BLOCK_TOKENS] * (len(line.hash_ids) - 1) + [(line.input_length - 1) % BLOCK_TOKENS + 1]
    prompt = tuple((f"block {block}", length) for block, length in zip(line.hash_ids, lengths, strict=True))
    return Submit(id=name, prompt=prompt, max_new_tokens=line.output_length)


@dataclass
class LiveRequest:
    case: Case
    oracle: Oracle
    events: list[Event] = field(default_factory=list)


class Replay:
    def __init__(
        self,
        subject: Subject,
        lines: dict[str, Line],
        blank: Case,
        mode: Mode,
        report: Report,
        show: Callable[[str], None],
    ) -> None:
        """`blank` has the family and the config. If it has requests, they take the places of the lines' own."""
        self._subject, self._edited = subject, blank.submits()
        self._concurrency = 1 if "drain" in blank.steps else CONCURRENCY
        self.suspects: list[Result] = []  # those with a finding that a known entry's `when` may excuse
        self.lines, self.blank, self.config, self._report, self._show = lines, blank, blank.settings(), report, show
        self._target, self._capabilities = subject.targets[0], subject.capabilities
        # The prompts are made as they are submitted. Until then the longest stands for all, as targets size by it.
        longest = max(lines.values(), key=lambda line: line.input_length + line.output_length)
        stub = Request("", np.zeros(longest.input_length, np.int64), longest.output_length)
        self.plan = Plan(self.config, "witness", mode, (), dict.fromkeys(lines, stub))
        # A request's pages are named as it arrives, so the rules cannot follow a policy that caches output too.
        self._prompts = Prompts(self.config, lambda page: blake2b(page, digest_size=16).digest())
        self._prompts.update({name: Prompt(line.input_length, 0, 0, {}) for name, line in lines.items()})
        self._checked, self._auditor, self._follower = Checked(), Auditor(), None
        if self._capabilities.follows_policy and not POLICIES[self.config.policy].caches_output:
            self._follower = Follower(self.plan, self._prompts, self._checked)
        else:
            report.gaps["hits_owed"] = "a trace's hits are predicted only for LightLLM's policy"
        self._live: dict[str, LiveRequest] = {}
        self._tokens: Counter[str] = Counter()  # of the prompts so far, by where they came from
        self._num_ended = 0

    def run(self) -> Finding | None:
        """Returns the finding that stopped it."""
        self._report.num_schedules += 1
        try:
            with self._target.open(self.plan) as session:
                self._play(session)
        except Stopped as stopped:
            return stopped.finding
        return None

    def conclude(self) -> None:
        total, report = self._tokens.total(), self._report
        shares = ", ".join(f"{tier} {self._tokens[tier] / (total or 1):.1%}" for tier in (*TIERS, "computed"))
        report.notes.append(f"Of {total:,} prompt tokens in {self.plan.mode} mode: {shares}.")
        report.hit_tokens[self.plan.mode] = dict(self._tokens)
        report.paths += self._checked.paths
        report.examined += self._checked.examined
        is_whole = self._num_ended == len(self.lines)
        if is_whole and not report.examined["slots"] and "slots" not in self._capabilities.not_shown:
            report.gaps["slots"] = "the target shows none"
            report.missing_evidence.add("slots")
        report.possible_paths.update(+report.paths)  # a trace is not meant to take them all

    def _play(self, session: Session) -> None:
        waiting, num_audits, quiet_steps = iter(self.lines.items()), 0, 0
        with Blame(0, self._capabilities.sources):
            session.audit()
            events = session.take_events()
        for event in events:
            if isinstance(event, Audit):
                self._auditor.reserve(event)
            self._see(event)
        while True:
            arrivals = [self._admit(name, line) for name, line in islice(waiting, self._concurrency - len(self._live))]
            is_audited = not self._live or self._num_ended // REQUESTS_PER_AUDIT > num_audits
            num_audits += is_audited
            with Blame(0, self._capabilities.sources):
                for request in arrivals:
                    session.submit(request)
                is_over = not self._live and session.is_idle()
                session.step()
                events = session.take_events()
                if is_audited:
                    session.audit()
                    events += session.take_events()
            for event in events:
                self._see(event)
            quiet_steps = 0 if any(isinstance(event, Ran | Finished) for event in events) else quiet_steps + 1
            if quiet_steps > IDLE_STEPS:
                raise Stopped(Finding("hang", "hang.no-progress", f"{', '.join(self._live)} never ended"))
            if is_over:
                for audit in (event for event in events if isinstance(event, Audit)):
                    for finding in left_with_requests(audit, self.lines, self.lines, 0):
                        raise Stopped(finding)
                return

    def _admit(self, name: str, line: Line) -> Request:
        submit = self._edited.get(name) or _submit(name, line)
        case = replace(self.blank, steps=(Action(submit=submit),))
        live = self._live[submit.id] = LiveRequest(case, Oracle(case, "witness"))
        if self._follower:
            self._prompts.add(live.oracle.requests[submit.id])
        return live.oracle.requests[submit.id]

    def _see(self, event: Event) -> None:
        if self._follower and not isinstance(event, Cells):
            self._follower.see(0, event)
        if isinstance(event, Audit):
            self._checked.examined["slots"] += sum(pool.capacity for pool in event.pools)
            self._auditor.see(event, 0)
            self._checked.findings += self._auditor.findings
        if self._checked.findings:
            raise Stopped(self._checked.findings[0])
        if isinstance(event, Ran):
            for chunk in event.chunks:
                if chunk.request in self._live:
                    self._live[chunk.request].events.append(replace(event, chunks=[chunk]))
        if live := self._live.get(name := getattr(event, "request", "")):
            live.events.append(event)
            if isinstance(event, Finished) and event.worker != "prefill":
                self._judge(name, self._live.pop(name))

    def _judge(self, name: str, live: LiveRequest) -> None:
        plan = replace(self.plan, steps=live.case.steps, requests=live.oracle.requests)
        run = Run(live.case, plan, live.oracle, Trace([Frame(0, live.events)]))
        hits, length = run.reused(name, plan.prefill_role), len(plan.requests[name].prompt)
        self._tokens.update(asdict(hits), computed=length - hits.device - hits.host - hits.storage)
        checked = together(
            [
                state := check_state(run),
                check_coverage(run),
                check_tokens(run, state.tainted),
                check_reported_hits(run),
                check_endings(run),
                check_handoffs(run, self._capabilities.follows_policy),
                Checked(paths=count_paths(run)),
            ]
        )
        checked.missing_evidence -= self._capabilities.not_shown.keys()
        answers = [Answer(name, run.outcomes[name].tokens, hits, length)]
        result = Result(case=live.case, model="witness", mode=plan.mode, answers=answers, **vars(checked))
        known = self._report.known
        excuse_known(self._subject, result, [entry for entry in known if not entry.when], ())
        unknown = [
            each for each in result.findings if not any(result.meets(entry, each) for entry in known if entry.when)
        ]
        if result.findings and not unknown:
            self.suspects.append(result)
        else:
            self._report.count(result)
        self._num_ended += 1
        bar = "#" * (BAR_WIDTH * self._num_ended // len(self.lines))
        self._show(f"{plan.mode} [{bar:.<{BAR_WIDTH}}] {self._num_ended} of {len(self.lines)} requests")
        if unknown:
            raise Stopped(unknown[0])
