"""An engine sizes its pools by the most that a request can hold, so one that holds more may never be given room."""

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.run import Run, who
from hybridcheck.core.findings import Finding, harm_to
from hybridcheck_reference.events import Peak


def check_limits(run: Run) -> Checked:
    checked = Checked()
    for step, event in run.events:
        if isinstance(event, Peak) and event.count > event.limit:
            holder = who(event.request, event.worker)
            message = f"{holder} holds {event.count} {event.what}, and its engine allows for {event.limit}"
            signature = f"accounting.over-limit.{event.what}".replace(" ", "-")
            harm = harm_to(event.request, event.count - event.limit)
            checked.findings.append(Finding("accounting", signature, message, step, harm=harm))
    return checked
