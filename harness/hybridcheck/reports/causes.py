"""Sorting a report's failures by their causes."""

from hybridcheck.core.findings import Finding
from hybridcheck.subjects.reach import Suspect
from hybridcheck.subjects.results import Report, Result


class Group(list[Result]):
    """Runs that fail for one cause. The first is the one to show."""

    @property
    def lead(self) -> Finding:
        return lead_of(self[0])


def lead_of(result: Result) -> Finding:
    return min(result.findings, key=_rank)


def _rank(finding: Finding) -> int:
    """A crash causes what follows. A changed token is what users notice, even if the state went wrong earlier."""
    if finding.kind in ("crash", "hang"):
        return 0
    return 1 if finding.signature == "token.reference" else 2


def _gravity(group: Group) -> tuple[int, bool, int]:
    return _rank(group.lead), group.lead.signature.startswith("differs."), len(group[0].case.steps)


def groups_of(report: Report) -> list[Group]:
    """A crash has one cause wherever it shows. So, most likely, has all that one change brings about."""
    is_of_a_change = bool(report.reach and report.reach.change)
    alike: dict[object, Group] = {}
    for result in report.results:
        if result.findings:
            lead = lead_of(result)
            where = None if is_of_a_change or lead.kind == "crash" else (result.file, result.name)
            alike.setdefault((where, lead.signature), Group()).append(result)
    groups = [*alike.values()]
    if is_of_a_change:
        for group in groups:
            group.sort(key=lambda result: len(result.case.steps))
        groups.sort(key=_gravity)
    return groups


def suspects_of(report: Report) -> list[Suspect]:
    """The changed lines on the way to its first failure."""
    if not report.reach:
        return []
    if groups := groups_of(report):
        first = groups[0][0]
        return report.reach.suspects(first.findings, first.reached, first.base_reached)
    return report.reach.suspects([loose.finding for loose in report.loose_findings], None, None)
