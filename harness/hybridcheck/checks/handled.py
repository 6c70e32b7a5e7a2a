"""An exception that the target catches and logs is no finding. It is listed, and the outcome is judged."""

from msgspec.structs import replace

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.run import Run
from hybridcheck.core.findings import Finding
from hybridcheck_reference.events import Handled, Omitted


def list_handled(run: Run) -> Checked:
    checked = Checked()
    for _, event in run.decisions:
        if isinstance(event, Handled):
            checked.handled.setdefault(event.place, event.message)
        elif isinstance(event, Omitted):
            checked.not_checked[event.what] = event.reason
    return checked


def with_likely_cause(finding: Finding, run: Run) -> Finding:
    """Adds the first exception that was logged in the finding's step, or else the last one before it."""
    logged = [(step, event) for step, event in run.decisions if isinstance(event, Handled) and step <= finding.step]
    if not logged:
        return finding
    _, event = max(logged, key=lambda each: each[0])
    frames = (frame for frame in event.frames if frame not in finding.details)
    return replace(finding, details=(*finding.details, f"It had caught and logged {event.message}", *frames))
