"""`trace`: replays a production trace in Mooncake's format with the witness.

A trace is far too large to keep, so each request is checked as it ends and then forgotten.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from hybridcheck.case import FORMAT, Action, Case, Mode, Submit
from hybridcheck.checks.accounting import audit_findings
from hybridcheck.checks.hits import check_reported_hits
from hybridcheck.checks.policy import Departure, Lockstep
from hybridcheck.checks.progress import check_endings
from hybridcheck.checks.state import check_state
from hybridcheck.checks.tokens import check_tokens
from hybridcheck.documents import Invalid, convert
from hybridcheck.errors import UsageError, suggest
from hybridcheck.findings import Finding
from hybridcheck.oracle import Oracle
from hybridcheck.paths import count_paths
from hybridcheck.results import Answer, Report, Result
from hybridcheck.run import Run
from hybridcheck.runner import IDLE_STEPS, BlamingTarget, Session, Stopped
from hybridcheck.target import Target
from hybridcheck.trace import Frame, Plan, Trace
from hybridcheck_reference.config import FAMILIES, MAX_TOKENS, Config, LightLLMConfig
from hybridcheck_reference.events import Audit, Cells, Event, Finished, Ran, Request
from hybridcheck_reference.rules.base import Impossible
from hybridcheck_reference.rules.prompts import Prompt, Prompts

BLOCK_TOKENS = 512
MAX_LINE_BYTES = 1 << 20
CONCURRENCY = 4
REQUESTS_PER_AUDIT = 100  # an audit sorts every slot
SIZES = {"chunked_prefill_size": 8192, "device_tokens": 1 << 20}
DEFAULTS: dict[str, dict[str, Any]] = {
    "linear_full": SIZES | {"linear_att_hash_page_size": 512, "linear_att_page_block_num": 16, "host_pages": 1024},
    "full": SIZES | {"page_size": 512, "host_pages": 8192},
    "mla": SIZES | {"page_size": 512, "host_pages": 8192},
    "deepseek_v4": SIZES | {"window_tokens": 1 << 17, "host_pages": 8192},
}


class Line(Struct):
    """Timestamps are not used: requests arrive in order, as fast as earlier ones end."""

    input_length: Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
    output_length: Annotated[int, Meta(ge=0)]
    hash_ids: list[int]

    def __post_init__(self) -> None:
        if len(self.hash_ids) != -(-self.input_length // BLOCK_TOKENS):
            raise ValueError(f"{self.input_length} tokens are not {len(self.hash_ids)} blocks of {BLOCK_TOKENS}")


def read_trace(path: Path, limit: int | None) -> list[Line]:
    def lines() -> Iterator[Line]:
        with path.open(encoding="utf-8-sig") as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), ""), 1):
                try:
                    yield from [msgspec.json.decode(text, type=Line)] if text.strip() else ()
                except msgspec.DecodeError as error:
                    raise UsageError(f"{path}:{number}: this is not a request of a Mooncake trace ({error})") from None

    try:
        found = list(islice(lines(), limit))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: this is not UTF-8; save it as UTF-8, and unpack it if it is compressed") from None
    if not found:
        raise UsageError(f"{path}: there is no request here; give a file with one JSON object on each line")
    return found


@dataclass
class Flight:
    case: Case
    oracle: Oracle
    events: list[Event] = field(default_factory=list)


class Replay:
    def __init__(
        self, lines: list[Line], family: str, overrides: Mapping[str, Any], max_new_tokens: int, mode: Mode
    ) -> None:
        if family not in DEFAULTS:
            raise UsageError(f"a trace cannot be replayed as --family {family}; {suggest(family, DEFAULTS)}")
        self.lines, self.family, self.max_new_tokens, self.mode = lines, family, max_new_tokens, mode
        self.values = DEFAULTS[family] | dict(overrides)
        try:
            self.config: Config = convert(self.values, FAMILIES[family])
        except Invalid as invalid:
            raise UsageError(f"--set does not suit {family}: {invalid}") from None
        if (longest := max(line.input_length for line in lines) + max_new_tokens) > min(
            self.config.device_tokens, self.config.max_request_tokens
        ):
            raise UsageError(f"the longest request has {longest} tokens; raise device_tokens to that or more")
        self.tokens: Counter[str] = Counter()  # of the prompts so far, by where they came from
        self._flights: dict[str, Flight] = {}

    def run(self, target: Target, report: Report, on_request: Callable[[int], None]) -> None:
        """Stops at the first finding, since a cache that has gone wrong stays wrong."""
        stub = Request("", np.empty(0, np.int64), 1)
        plan = Plan(self.config, "witness", self.mode, (), {f"line {n}": stub for n in range(1, len(self.lines) + 1)})
        prompts = self._prompts()
        # The rules know a prefix by its block's id. SGLang's policy caches output too, which a trace does not name.
        roles = {plan.prefill_role, plan.decode_role} if isinstance(self.config, LightLLMConfig) else set()
        self._rules = {role: Lockstep(plan, role, prompts, report.paths) for role in roles}
        self._report, self._on_request = report, on_request
        with report.until_stopped(), target.open(plan) as session:
            try:
                self._play(session)
            except Stopped as stopped:
                report.loose_findings.append((Path(), stopped.finding))
        if not self._rules:
            report.notes.append(
                "Tokens, state and slots were checked. Hit lengths are not predicted for this family in a trace."
            )
        total = self.tokens.total() or 1
        shares = ", ".join(
            f"{tier} {self.tokens[tier] / total:.1%}" for tier in ("device", "host", "storage", "computed")
        )
        report.notes.append(f"Of {self.tokens.total():,} prompt tokens: {shares}.")
        report.hit_tokens = self.tokens

    def _play(self, session: Session) -> None:
        waiting, num_audits, quiet_steps = iter(enumerate(self.lines, 1)), 0, 0
        while True:
            arrivals = [self._board(number, line) for number, line in islice(waiting, CONCURRENCY - len(self._flights))]
            is_audited = not self._flights or self._report.num_requests // REQUESTS_PER_AUDIT > num_audits
            num_audits += is_audited
            with BlamingTarget(0):
                for request in arrivals:
                    session.submit(request)
                is_over = not self._flights and session.is_idle()
                session.step()
                events = session.take_events()
                if is_audited:
                    session.audit()
                    events += session.take_events()
            for event in events:
                self._see(event)
            quiet_steps = 0 if any(isinstance(event, Ran | Finished) for event in events) else quiet_steps + 1
            if quiet_steps > IDLE_STEPS:
                raise Stopped(Finding("hang", "hang.no-progress", f"{', '.join(self._flights)} never ended"))
            if is_over:
                return

    def _board(self, number: int, line: Line) -> Request:
        lengths = [BLOCK_TOKENS] * (len(line.hash_ids) - 1) + [(line.input_length - 1) % BLOCK_TOKENS + 1]
        prompt = tuple((f"block {block}", length) for block, length in zip(line.hash_ids, lengths, strict=True))
        submit = Submit(id=f"line {number}", prompt=prompt, max_new_tokens=self._output_tokens(line))
        case = Case(format=FORMAT, family=self.family, config=self.values, steps=(Action(submit=submit),))
        flight = self._flights[submit.id] = Flight(case, Oracle(case, "witness"))
        return flight.oracle.requests[submit.id]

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
        elif flight := self._flights.get(name := getattr(event, "request", "")):
            flight.events.append(event)
            if isinstance(event, Finished) and event.worker != "prefill":
                self._judge(name, self._flights.pop(name))

    def _judge(self, name: str, flight: Flight) -> None:
        plan = Plan(self.config, "witness", self.mode, flight.case.steps, flight.oracle.requests)
        run = Run(flight.case, plan, flight.oracle, Trace([Frame(0, flight.events)]))
        hits, length = run.reused(name, plan.prefill_role), len(plan.requests[name].prompt)
        self.tokens.update(msgspec.structs.asdict(hits), computed=length - hits.device - hits.host - hits.storage)
        findings = [*check_state(run), *check_tokens(run), *check_reported_hits(run), *check_endings(run)]
        answer = Answer(name, run.outcomes[name].tokens, hits, length)
        self._report.count(
            result := Result(flight.case, "witness", self.mode, [answer], findings, [], count_paths(run))
        )
        self._on_request(self._report.num_requests)
        for finding in result.findings:
            raise Stopped(finding)

    def _prompts(self) -> Prompts:
        prompts, page = Prompts(self.config), self.config.page_tokens
        names: dict[tuple[int, ...], int] = {}
        for number, line in enumerate(self.lines, 1):
            cacheable = min((line.input_length - 1) // page, getattr(self.config, "token_hash_list_size", 0)) * page
            prefixes: dict[int, int] = {}
            for end in range(page, cacheable + 1, page):
                blocks = line.hash_ids[(end - page) // BLOCK_TOKENS : (end - 1) // BLOCK_TOKENS + 1]
                prefixes[end] = names.setdefault((prefixes.get(end - page, -1), *blocks), len(names))
            final_length = line.input_length + self._output_tokens(line)
            prompts[f"line {number}"] = Prompt(line.input_length, final_length, cacheable, prefixes)
        return prompts

    def _output_tokens(self, line: Line) -> int:
        return max(1, min(line.output_length, self.max_new_tokens))
