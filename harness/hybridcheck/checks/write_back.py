"""Under a write-back policy nothing is copied until it is evicted, so what is not copied then is lost."""

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.history import History
from hybridcheck.checks.run import Run, who
from hybridcheck.core.findings import Finding, harm_to
from hybridcheck_reference.events import WroteBack

WHAT = {"kv": "the KV", "swa": "the window", "linear_att_state": "the state"}


def check_write_back(run: Run) -> Checked:
    checked = Checked()
    evictions = [(step, event) for step, event in run.decisions if isinstance(event, WroteBack)]
    if not evictions:
        return checked
    history = History(run)
    for step, event in evictions:
        for each in event.evicted:
            # By tokens, since the two tiers may name one page after different requests that share it.
            copied = {
                copy.page_kind
                for copy in event.on_host
                if copy.end == each.end and history.shares(copy.request, each.request, each.end)
            }
            if each.page_kind not in copied:
                what = f"{WHAT.get(each.page_kind, each.page_kind)} that {who(each.request, event.worker)} cached"
                message = f"{what} at {each.end} was evicted with no copy on the host, which had room"
                signature = f"hit.not-written-back.{each.page_kind}"
                if "kv" in copied:  # then its node may have passed for one that is backed up
                    signature += ".kv-on-host"
                checked.findings.append(Finding("hit", signature, message, step, harm=harm_to(each.request)))
    return checked
