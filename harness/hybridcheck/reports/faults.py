"""The reports of `faults`."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec.structs import replace

from hybridcheck.commands.baselines import KL_GATE
from hybridcheck.commands.scorecard import Hunt, Score, Scorecard
from hybridcheck.reports.document import document_of
from hybridcheck.reports.output import Check, Output, printable
from hybridcheck.reports.terminal import examined_lines

MARKS = {True: "yes", False: "no", None: "-"}
ROW = "{:<38}{:<32}{:>8}{:>11}{:>7}{:>9}{:>8}{:>5}"


def faults_output(card: Scorecard) -> Output:
    total, scores = card.total, card.scores
    lines = [
        ROW.format("fault", "kind", "found", "no policy", "steps", "located", "tokens", "KL"),
        *map(_row, scores),
        "",
    ]
    lines += [f"FALSE ALARM with no fault: {result.findings[0].message} ({result.file})" for result in total.results]
    lines += [f"MISSED {s.fault.name}: {s.fault.summary} {s.fault.url}" for s in scores if not s.exact.failure]
    headline = (
        f"{card.verdict.upper()}: {len(card.failures)} of {len(scores)} planted faults found, "
        f"in a median of {card.median_seconds:.1f} s; "
        f"{len(total.results)} false alarms in {card.num_clean_schedules} schedules with no fault; "
        f"seed {card.seed}; {total.target.description}; {total.seconds:.0f} s"
    )
    document = replace(document_of(total), verdict=card.verdict, seed=card.seed, runs=[], faults=[*map(_entry, scores)])
    missed: Literal["failed", "skipped"] = "failed" if card.verdict == "fail" else "skipped"
    checks = [
        Check(s.fault.kind, s.fault.name, "passed" if s.exact.failure else missed, "not found", seconds=s.exact.seconds)
        for s in scores
    ]
    checks.append(Check("control", "no fault", "failed" if total.results else "passed", "a false alarm"))
    return Output(headline, printable([*lines, *_figures(card), *examined_lines(total), headline]), document, checks)


def _figures(card: Scorecard) -> Iterator[str]:
    scores = card.scores
    losers = [score for score in scores if score.fault.only_loses_hits]
    found, found_losers = (sum(bool(score.bounded.failure) for score in some) for some in (scores, losers))
    yield (
        f"With --no-policy, as for an outside cache: {found} of {len(scores)}, "
        f"and {found_losers} of the {len(losers)} that only lose hits."
    )
    judged = [score.is_located for score in scores if score.is_located is not None]
    yield (
        f"Shrunk cases have a median of {card.median_steps:g} steps. "
        f"Bisect located {sum(judged)} of the {len(judged)} faults that corrupt state."
    )
    if any(score.by_tokens is not None for score in scores):
        by_tokens, by_kl = (sum(bool(getattr(score, name)) for score in scores) for name in ("by_tokens", "by_kl"))
        with_gate = f"{by_kl} with a KL gate of {KL_GATE} too"
        yield f"Fixed cases with the real model find {by_tokens} by token IDs, and {with_gate}."
    yield "The search was tuned on these faults. Plant one in any command with --target fault:NAME."


def _row(score: Score) -> str:
    times = (f"{hunt.seconds:.1f} s" if hunt.failure else "MISSED" for hunt in (score.exact, score.bounded))
    steps = len(score.exact.failure.case.steps) if score.exact.failure else "-"
    marks = (MARKS[mark] for mark in (score.is_located, score.by_tokens, score.by_kl))
    return ROW.format(score.fault.name, score.fault.kind, *times, steps, *marks)


def _entry(score: Score) -> dict[str, Any]:
    fault = score.fault
    return {
        "name": fault.name,
        "kind": fault.kind,
        **_hunt(score.exact),
        "family": fault.family,
        "summary": fault.summary,
        "source": fault.url,
        "only_loses_hits": fault.only_loses_hits,
        "without_policy": _hunt(score.bounded),
        "origin": score.origin,
        "located": score.is_located,
        "found_by_tokens": score.by_tokens,
        "found_by_kl": score.by_kl,
    }


def _hunt(hunt: Hunt) -> dict[str, Any]:
    failure = hunt.failure
    return {
        "found": failure is not None,
        "seconds": round(hunt.seconds, 3),
        "schedules": hunt.num_schedules,
        "signatures": [finding.signature for finding in failure.findings] if failure else [],
        "case_file": str(failure.file) if failure else "",
        "steps": len(failure.case.steps) if failure else None,
    }
