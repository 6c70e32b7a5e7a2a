"""`trace`: replays a production trace with the witness.

A trace is far too large to keep, so each request is checked as it ends and then forgotten.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace

from hybridcheck.checks.accounting import audit_findings
from hybridcheck.checks.hits import TIERS, check_reported_hits
from hybridcheck.checks.lockstep import Departure, Lockstep
from hybridcheck.checks.oracle import Oracle
from hybridcheck.checks.paths import count_paths
from hybridcheck.checks.progress import check_endings
from hybridcheck.checks.run import Run
from hybridcheck.checks.state import check_state
from hybridcheck.checks.tokens import check_tokens
from hybridcheck.commands.mooncake import BLOCK_TOKENS, Line
from hybridcheck.commands.verify import Selection
from hybridcheck.core.documents import Invalid, convert
from hybridcheck.core.errors import UsageError, suggest
from hybridcheck.core.findings import Finding
from hybridcheck.execution.runner import IDLE_STEPS, BlamingTarget, Session, Stopped
from hybridcheck.execution.target import Target
from hybridcheck.execution.trace import Frame, Plan, Trace
from hybridcheck.schedule.case import FORMAT, Action, Case, Mode, Submit
from hybridcheck.subjects.results import Answer, Report, Result
from hybridcheck.subjects.single import SingleTarget
from hybridcheck_reference.config import FAMILIES, LightLLMConfig
from hybridcheck_reference.events import Audit, Cells, Event, Finished, Ran, Request
from hybridcheck_reference.rules.base import Impossible
from hybridcheck_reference.rules.prompts import Prompt, Prompts

BAR_WIDTH = 30
CONCURRENCY = 4
REQUESTS_PER_AUDIT = 100  # an audit sorts every slot
SIZES = {"chunked_prefill_size": 8192, "device_tokens": 1 << 20}
DEFAULTS: dict[str, dict[str, Any]] = {
    "linear_full": SIZES | {"linear_att_hash_page_size": 512, "linear_att_page_block_num": 16, "host_pages": 1024},
    "full": SIZES | {"page_size": 512, "host_pages": 8192},
    "mla": SIZES | {"page_size": 512, "host_pages": 8192},
    "deepseek_v4": SIZES | {"window_tokens": 1 << 17, "host_pages": 8192},
}


def replay_trace(
    checker: SingleTarget, path: Path, lines: dict[str, Line], family: str, selection: Selection, report: Report
) -> None:
    """In each mode. Stops at the first finding, since a cache that has gone wrong stays wrong."""
    if family not in (families := DEFAULTS.keys() & checker.capabilities.families):
        raise UsageError(f"a trace cannot be replayed as --family {family}; {suggest(family, families)}")
    values = DEFAULTS[family] | dict(selection.overrides)
    try:
        config = convert(values, FAMILIES[family])
    except Invalid as invalid:
        raise UsageError(f"--set does not suit {family}: {invalid}") from None
    longest = max(line.input_length + line.output_length for line in lines.values())
    for key, limit in (("device_tokens", config.device_tokens), ("max_req_total_len", config.max_request_tokens)):
        if longest > limit:
            raise UsageError(f"{path}: the longest request has {longest} tokens; raise {key} to that or more")
    if not isinstance(config, LightLLMConfig):
        report.notes.append("Tokens, state and slots were checked. A trace's hits are not predicted for this family.")

    blank = Case(format=FORMAT, family=family, config=values, steps=())
    with report.until_stopped():
        for mode in selection.modes(checker)[selection.job :: selection.num_jobs]:
            replay = Replay(lines, blank, mode, report, selection.on_progress)
            try:
                replay.run(checker.targets[0])
            except Stopped as stopped:
                report.loose_findings.append((path, stopped.finding))
                return
            finally:
                replay.conclude()


@dataclass
class LiveRequest:
    case: Case
    oracle: Oracle
    events: list[Event] = field(default_factory=list)


class Replay:
    def __init__(
        self, lines: dict[str, Line], blank: Case, mode: Mode, report: Report, show: Callable[[str], None]
    ) -> None:
        """`blank` has the family and the config."""
        self.lines, self.blank, self.config, self._report, self._show = lines, blank, blank.settings(), report, show
        stub = Request("", np.empty(0, np.int64), 1)
        self.plan = plan = Plan(self.config, "witness", mode, (), dict.fromkeys(lines, stub))
        # The rules know a prefix by its block's id. SGLang's policy caches output too, which a trace does not name.
        roles = {plan.prefill_role, plan.decode_role} if isinstance(self.config, LightLLMConfig) else set()
        prompts = self._prompts()
        self._rules = {role: Lockstep(plan, role, prompts, report.paths) for role in roles}
        self._live: dict[str, LiveRequest] = {}
        self._tokens: Counter[str] = Counter()  # of the prompts so far, by where they came from
        self._num_ended = 0

    def run(self, target: Target) -> None:
        self._report.num_schedules += 1
        with target.open(self.plan) as session:
            self._play(session)

    def conclude(self) -> None:
        total, report = self._tokens.total(), self._report
        shares = ", ".join(f"{tier} {self._tokens[tier] / (total or 1):.1%}" for tier in (*TIERS, "computed"))
        report.notes.append(f"Of {total:,} prompt tokens in {self.plan.mode} mode: {shares}.")
        report.hit_tokens[self.plan.mode] = dict(self._tokens)
        report.possible_paths.update(+report.paths)  # a trace is not meant to take them all

    def _play(self, session: Session) -> None:
        waiting, num_audits, quiet_steps = iter(self.lines.items()), 0, 0
        while True:
            arrivals = [self._admit(name, line) for name, line in islice(waiting, CONCURRENCY - len(self._live))]
            is_audited = not self._live or self._num_ended // REQUESTS_PER_AUDIT > num_audits
            num_audits += is_audited
            with BlamingTarget(0):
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
                return

    def _admit(self, name: str, line: Line) -> Request:
        lengths = [BLOCK_TOKENS] * (len(line.hash_ids) - 1) + [(line.input_length - 1) % BLOCK_TOKENS + 1]
        prompt = tuple((f"block {block}", length) for block, length in zip(line.hash_ids, lengths, strict=True))
        submit = Submit(id=name, prompt=prompt, max_new_tokens=line.output_length)
        case = replace(self.blank, steps=(Action(submit=submit),))
        live = self._live[submit.id] = LiveRequest(case, Oracle(case, "witness"))
        return live.oracle.requests[submit.id]

    def _see(self, event: Event) -> None:
        try:
            if self._rules and not isinstance(event, Cells):
                self._rules[event.worker].follow(event)
        except Departure as departure:
            raise Stopped(Finding(departure.kind, f"{departure.kind}.{departure.name}", str(departure))) from None
        except Impossible as impossible:
            raise Stopped(Finding("accounting", "accounting.overcommitted", f"the scheduler {impossible}")) from None
        if isinstance(event, Audit):
            for finding in audit_findings(event, 0):
                raise Stopped(finding)
        elif live := self._live.get(name := getattr(event, "request", "")):
            live.events.append(event)
            if isinstance(event, Finished) and event.worker != "prefill":
                self._judge(name, self._live.pop(name))

    def _judge(self, name: str, live: LiveRequest) -> None:
        plan = replace(self.plan, steps=live.case.steps, requests=live.oracle.requests)
        run = Run(live.case, plan, live.oracle, Trace([Frame(0, live.events)]))
        hits, length = run.reused(name, plan.prefill_role), len(plan.requests[name].prompt)
        self._tokens.update(asdict(hits), computed=length - hits.device - hits.host - hits.storage)
        findings = [*check_state(run), *check_tokens(run), *check_reported_hits(run), *check_endings(run)]
        answer = Answer(name, run.outcomes[name].tokens, hits, length)
        result = Result(live.case, "witness", plan.mode, [answer], findings, [], count_paths(run))
        self._report.count(result)
        self._num_ended += 1
        bar = "#" * (BAR_WIDTH * self._num_ended // len(self.lines))
        self._show(f"{plan.mode} [{bar:.<{BAR_WIDTH}}] {self._num_ended} of {len(self.lines)} requests")
        for finding in result.findings:
            raise Stopped(finding)

    def _prompts(self) -> Prompts:
        prompts, page = Prompts(self.config), self.config.page_tokens
        names: dict[tuple[int, ...], int] = {}
        for name, line in self.lines.items():
            cacheable = min((line.input_length - 1) // page, getattr(self.config, "token_hash_list_size", 0)) * page
            prefixes: dict[int, int] = {}
            for end in range(page, cacheable + 1, page):
                blocks = line.hash_ids[(end - page) // BLOCK_TOKENS : (end - 1) // BLOCK_TOKENS + 1]
                prefixes[end] = names.setdefault((prefixes.get(end - page, -1), *blocks), len(names))
            prompts[name] = Prompt(line.input_length, line.input_length + line.output_length, cacheable, prefixes)
        return prompts
