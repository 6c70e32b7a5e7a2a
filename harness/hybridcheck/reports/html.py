"""The report as one page that needs nothing else: no script, no font and no image."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from hybridcheck.checks.run import Run, who
from hybridcheck.checks.state import first_wrong_cells
from hybridcheck.reports.causes import groups_of
from hybridcheck.reports.changes import marked_diffs
from hybridcheck.reports.failures import suspect_lines
from hybridcheck.reports.output import Output, printable
from hybridcheck.schedule.files import format_step
from hybridcheck.subjects.results import Answer, Result
from hybridcheck_reference import events

MAX_RUNS, MAX_REQUESTS, MAX_MOMENTS, MAP_COLUMNS, TOKENS_SHOWN = 40, 60, 160, 64, 24
# A later action in the same scheduler step hides an earlier one.
ACTIONS = {events.Arrived: "waiting", events.Reserved: "transfer", events.Moved: "transfer", events.Paused: "paused"}


@dataclass(frozen=True)
class CellMap:
    title: str
    first: str
    last: str
    layers: list[list[tuple[bool, str]]]  # for each column: whether any of its rows is wrong, and its first row's name


def render_html(output: Output) -> str:
    environment = Environment(
        loader=PackageLoader("hybridcheck.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value.split("\n")) if type(value) is str else value,
    )
    report = output.report
    results = sorted(output.results, key=lambda result: not result.findings)
    change = report.reach.change if report and report.reach else None
    if report and change:  # where many runs fail for one cause, and those that pass are of no interest
        results = [group[0] for group in groups_of(report)]
    tally = report.reach.tally() if report and report.reach else None
    sections = [*map(_section, results[:MAX_RUNS])]
    return environment.get_template("report.html.j2").render(
        history=report.history.describe() if report and report.history else [],
        suspects=[*suspect_lines(report)] if report else [],
        diffs=[*marked_diffs(change, tally)] if change and tally else [],
        gaps=tally.not_run if tally and output.verdict != "fail" else [],
        only_moved=[file.path for file in tally.files if not file.total] if tally else [],
        output=output,
        sections=sections,
        num_left_out=len(results) - len(sections),
    )


def _section(result: Result) -> dict[str, Any]:
    run = result.run if result.findings else None
    longest = max((answer.prompt_tokens for answer in result.answers), default=1)
    marked = {finding.step for finding in result.findings}
    steps = [*map(format_step, result.case.steps), "(the final drain)"]
    return {
        "result": result,
        "steps": [(text, number in marked) for number, text in enumerate(steps, 1)][: max(marked, default=0)],
        "prompts": [(answer, _spans(answer, longest)) for answer in result.answers[:MAX_REQUESTS]],
        "timeline": _timeline(run) if run else None,
        "tokens": [pair for answer in result.answers if run and (pair := _tokens(run, answer))][:MAX_REQUESTS],
        "map": _cell_map(run) if run else None,
    }


def _spans(answer: Answer, longest: int) -> list[tuple[str, int, float]]:
    """Where each part of the prompt came from, how many tokens it has, and its width in percent."""
    counts = {tier: getattr(answer.hits, tier) for tier in ("device", "host", "storage")}
    counts = counts if answer.knows_tiers else {"cached": answer.hits.device}
    counts["computed"] = answer.prompt_tokens - sum(counts.values())
    return [(source, count, round(100 * count / longest, 2)) for source, count in counts.items() if count > 0]


def _timeline(run: Run) -> dict[str, Any]:
    """A column for each call in which something happened, up to the last finding's neighbourhood."""
    columns: list[tuple[int, dict[str, str]]] = []
    lasting: dict[str, str] = {}
    for frame in run.trace.frames:
        actions: dict[str, str] = {}
        for event in frame.events:
            name = who(getattr(event, "request", ""), event.worker).removeprefix("request ")
            if isinstance(event, events.Ran):
                actions |= {
                    who(chunk.request, event.worker).removeprefix("request "): event.phase for chunk in event.chunks
                }
            elif isinstance(event, events.Finished):
                actions[name] = "ended" if event.reason in events.COMPLETE else "aborted"
            elif action := ACTIONS.get(type(event)):
                actions[name] = action
        if actions:
            columns.append((frame.step, lasting | actions))
            lasting = {
                name: "paused" if action == "paused" else "waiting"
                for name, action in columns[-1][1].items()
                if action not in ("ended", "aborted")
            }
            lasting = {name: action for name, action in lasting.items() if name not in _ended(columns)}
    columns = columns[-MAX_MOMENTS:]
    names = [*dict.fromkeys(name for _, actions in columns for name in actions)][:MAX_REQUESTS]
    steps = [step for step, _ in columns]
    return {
        "steps": [(step, steps.count(step)) for step in dict.fromkeys(steps)],
        "rows": [(name, [actions.get(name, "") for _, actions in columns]) for name in names],
    }


def _ended(columns: list[tuple[int, dict[str, str]]]) -> set[str]:
    """A copy to storage may outlast its request."""
    return {name for _, actions in columns for name, action in actions.items() if action in ("ended", "aborted")}


def _tokens(run: Run, answer: Answer) -> tuple[str, int, list[tuple[int, int]]] | None:
    """The first index shown, and the reference's tokens beside the target's, if they differ."""
    pairs = list(zip(run.oracle.output(answer.id, answer.tokens), answer.tokens, strict=False))
    first = next((index for index, (expected, token) in enumerate(pairs) if expected != token), None)
    if first is None:
        return None
    start = max(0, first - TOKENS_SHOWN // 2)
    return answer.id, start, pairs[start : start + TOKENS_SHOWN]


def _cell_map(run: Run) -> CellMap | None:
    if not (wrong := first_wrong_cells(run)):
        return None
    by_layer = np.asarray(wrong.is_wrong.any(2)).T
    groups = np.array_split(np.arange(by_layer.shape[1]), min(MAP_COLUMNS, by_layer.shape[1]))
    layers = [[(bool(rows[group].any()), wrong.name(int(group[0]))) for group in groups] for rows in by_layer]
    subject = who(wrong.event.request, wrong.event.worker)
    title = f"{wrong.component} of {subject}, as {wrong.event.origin} in step {wrong.step}"
    return CellMap(title, wrong.name(0), wrong.name(by_layer.shape[1] - 1), layers)
