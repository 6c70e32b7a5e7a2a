"""The report for programs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from hybridcheck.core.documents import MAX_RECORDED_BYTES, load_file
from hybridcheck.core.findings import Finding
from hybridcheck.subjects.results import Answer, Report, Result, Verdict

FORMAT = 1


class Essentials(msgspec.Struct):
    """What every command's report has."""

    format: int
    verdict: Verdict
    runs: list[dict[str, Any]]
    findings: list[dict[str, Any]]
    stats: dict[str, float]


def load_report(path: str | Path) -> dict[str, Any]:
    """A report of this or any earlier version, whole, and with the keys that this version writes."""
    load_file(Path(path), Essentials, FORMAT, MAX_RECORDED_BYTES)
    return load_file(Path(path), dict[str, Any], FORMAT, MAX_RECORDED_BYTES)


def render_json(report: Report) -> str:
    findings = [
        _finding(finding, result.file) | _run_key(result) for result in report.results for finding in result.findings
    ]
    document = {
        "format": FORMAT,
        "verdict": report.verdict,
        "target": report.target.description,
        "untested": report.target.untested,
        "seed": report.seed,
        "runs": [_run_key(result) | {"requests": [*map(_request, result.answers)]} for result in report.results],
        "findings": findings + [_finding(finding, path) for path, finding in report.loose_findings],
        "bisections": [
            _run_key(result)
            | {"steps": len(result.case.steps), "origin": result.origin, "experiments": result.experiments}
            for result in report.results
            if result.diagnosis
        ],
        "history": report.history,
        "excused": [
            msgspec.structs.asdict(item.finding) | {"reason": item.reason, "count": item.count}
            for item in report.excused.values()
        ],
        "known_but_not_seen": report.silent_entries,
        "inconclusive": report.all_doubts,
        "skipped": report.skipped,
        "hit_tokens": report.hit_tokens,
        "notes": report.notes,
        "outcomes": report.outcomes,
        "matches": report.matches,
        "paths": report.path_counts,
        "stats": {
            "schedules": report.num_schedules,
            "requests": report.num_requests,
            "prompt_tokens": report.num_prompt_tokens,
            "output_tokens": report.num_tokens,
            "seconds": round(report.seconds, 3),
        },
    }
    return encode(document)


def encode(document: Mapping[str, Any]) -> str:
    return msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"


def _request(answer: Answer) -> dict[str, Any]:
    total_only = {} if answer.knows_tiers else {"hits_are_a_total": True}
    return {"id": answer.id, "tokens": answer.tokens, "hits": answer.hits} | total_only


def _run_key(result: Result) -> dict[str, Any]:
    return {"case": result.name, "mode": result.mode, "model": result.model}


def _finding(finding: Finding, file: Path | None) -> dict[str, Any]:
    return msgspec.structs.asdict(finding) | {"case_file": str(file or "")}
