"""The report for programs. Every command writes this one document, and some add a section."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, replace

from hybridcheck.changes.tally import ChangedLines
from hybridcheck.checks.checked import EXAMINED
from hybridcheck.core.documents import MAX_RECORDED_BYTES, load_file
from hybridcheck.core.findings import Finding
from hybridcheck.core.merging import add_fields
from hybridcheck.reports.causes import suspects_of
from hybridcheck.schedule.case import Mode
from hybridcheck.subjects.reach import Suspect, UncheckedFunction
from hybridcheck.subjects.results import Answer, Mutant, Report, Result, Verdict

FORMAT = 1
Rows = list[dict[str, Any]]


class Essentials(Struct):
    """What the reports of every version have."""

    format: int
    verdict: Verdict
    runs: Rows
    findings: Rows
    stats: dict[str, int | float]


class Document(Essentials):
    target: str
    untested: str
    seed: int | None
    examined: dict[str, int]
    not_checked: dict[str, str]
    inconclusive: list[str]
    error: str | None
    skipped: list[str]
    excused: Rows
    known_but_not_seen: list[Any]
    paths: dict[str, int]
    notes: list[str]
    bisections: Rows
    history: Any
    hit_tokens: dict[Mode, dict[str, int]]
    outcomes: dict[str, int]
    matches: dict[str, int]
    handled: dict[str, str] = {}
    faults: Rows | UnsetType = UNSET
    changed_lines: ChangedLines | UnsetType = UNSET
    suspects: list[Suspect] | UnsetType = UNSET
    unchecked_functions: list[UncheckedFunction] | UnsetType = UNSET
    base: str | UnsetType = UNSET
    renames: dict[str, str] | UnsetType = UNSET
    fixed: dict[str, str] | UnsetType = UNSET
    differences: Rows | UnsetType = UNSET
    hit_changes: dict[str, int] | UnsetType = UNSET
    cost_changes: dict[str, dict[str, int]] | UnsetType = UNSET
    mutants: list[Mutant] | UnsetType = UNSET
    invariants: Rows | UnsetType = UNSET
    refused: dict[str, int] | UnsetType = UNSET
    targets: list[str] | UnsetType = UNSET  # with `seeds`, of merged searches
    seeds: list[int] | UnsetType = UNSET

    def encode(self) -> str:
        """msgspec's own encoder refuses a file's name that is not UTF-8."""
        text = json.dumps(msgspec.to_builtins(self, str_keys=True), indent=2, ensure_ascii=False)
        return text.encode(errors="replace").decode() + "\n"


def load_report(path: str | Path) -> dict[str, Any]:
    """A report of this or any earlier version, whole."""
    load_file(Path(path), Essentials, FORMAT, MAX_RECORDED_BYTES)
    return load_file(Path(path), dict[str, Any], FORMAT, MAX_RECORDED_BYTES)


def document_of(report: Report) -> Document:
    findings = [
        _finding(finding, result.file) | _run_key(result) | _replays(result)
        for result in report.results
        for finding in result.findings
    ]
    return Document(
        **_change(report),
        mutants=UNSET if report.mutants is None else report.mutants,
        format=FORMAT,
        verdict=report.verdict,
        target=report.target.description,
        untested=report.target.untested,
        seed=report.seed,
        examined={what: report.examined[what] for what in EXAMINED},
        not_checked=report.not_checked,
        runs=[_run_key(result) | {"requests": [*map(_request, result.answers)]} for result in report.results],
        findings=findings + [_finding(loose.finding, loose.path) for loose in report.loose_findings],
        bisections=[
            _run_key(result)
            | {"steps": len(result.case.steps), "origin": result.origin, "experiments": result.experiments}
            for result in report.results
            if result.diagnosis
        ],
        history=report.history,
        excused=[
            asdict(finding) | {"reason": reason, "count": report.num_excused[signature]}
            for signature, (finding, reason) in report.excused.items()
        ],
        known_but_not_seen=report.silent_entries,
        inconclusive=report.all_doubts,
        error=str(report.error) if report.error else None,
        skipped=[f"{name} ({reason})" for name, reason in report.skipped],
        hit_tokens=report.hit_tokens,
        notes=report.notes,
        handled=report.handled,
        outcomes=report.outcomes,
        matches=report.matches,
        paths=report.path_counts,
        stats={
            "schedules": report.num_schedules,
            "cases": report.num_cases,
            "requests": report.num_requests,
            "prompt_tokens": report.num_prompt_tokens,
            "output_tokens": report.num_tokens,
            "seconds": round(report.seconds, 3),
        },
    )


def merge(documents: Sequence[Document]) -> Document:
    """Of several seeds, with each distinct finding once. `seconds` is the time that one worker would have taken."""
    total = replace(documents[0])
    for document in documents[1:]:
        add_fields(total, document, Document.__struct_fields__)
    excused: dict[str, dict[str, Any]] = {}
    for row in total.excused:
        excused.setdefault(row["signature"], row | {"count": 0})["count"] += row["count"]
    verdicts = {document.verdict for document in documents}
    return replace(
        total,
        format=FORMAT,
        verdict="fail" if "fail" in verdicts else "inconclusive" if "inconclusive" in verdicts else "pass",
        seed=None,
        seeds=sorted(document.seed for document in documents if document.seed is not None),
        targets=sorted({document.target for document in documents}),
        findings=[*{finding["signature"]: finding for finding in reversed(total.findings)}.values()],
        excused=[*excused.values()],
        known_but_not_seen=[
            entry for entry in documents[0].known_but_not_seen if all(entry in d.known_but_not_seen for d in documents)
        ],
        not_checked={
            what: reason
            for what, reason in total.not_checked.items()
            if not (total.examined.get(what) and reason == EXAMINED[what])
        },
    )


def _change(report: Report) -> dict[str, Any]:
    if not (report.reach and report.reach.change):
        return {}
    differences = [
        {"aspect": aspect, "runs": len(all_), "first": all_[0]} for aspect, all_ in report.differences.items()
    ]
    return {
        "changed_lines": report.reach.tally(),
        "unchecked_functions": report.reach.unchecked,
        "base": report.reach.change.base,
        "renames": report.renames,
        "suspects": suspects_of(report),
        "fixed": report.fixed,
        "differences": differences,
        "hit_changes": {way: report.hit_changes[way] for way in ("won", "lost")},
        "cost_changes": {
            cost: {way: ways[way] for way in ("rise", "fall")} for cost, ways in sorted(report.cost_changes.items())
        },
    }


def _replays(result: Result) -> dict[str, Any]:
    return {"replays": dict(zip(("showed", "tried"), result.replays, strict=True))} if result.replays else {}


def _request(answer: Answer) -> dict[str, Any]:
    total_only = {} if answer.knows_tiers else {"hits_are_a_total": True}
    return {"id": answer.id, "tokens": answer.tokens, "hits": answer.hits} | total_only


def _run_key(result: Result) -> dict[str, Any]:
    return {"case": result.name, "mode": result.mode, "model": result.model}


def _finding(finding: Finding, file: Path | None) -> dict[str, Any]:
    return asdict(finding) | {"case_file": str(file or "")}
