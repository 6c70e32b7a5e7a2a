"""A draft model's KV is cached beside the target's. If it is wrong the tokens stay right, and drafts are rejected."""

from collections.abc import Collection

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.run import Run, who
from hybridcheck.checks.state import DAMAGE_SERVED
from hybridcheck.checks.taints import Taints, more_of
from hybridcheck.core.findings import Finding, harm_to
from hybridcheck_reference.config import TORN
from hybridcheck_reference.events import Damaged, DraftKV


def check_draft_kv(run: Run, tainted: Collection[str] = ()) -> Checked:
    checked, taints = Checked(), Taints(run)
    for step, event in run.decisions:
        if not isinstance(event, DraftKV):
            continue
        # Wrong state may have changed the output, of which a prefill node that computes it again samples the right one.
        output = () if event.request in tainted else run.outcomes[event.request].tokens
        expected = [*run.plan.requests[event.request].prompt, *output][event.lookahead_tokens :]
        # The client may not have been sent the last.
        shown = [position for position, token in enumerate(event.tokens[: len(expected)]) if token is not None]
        checked.examined["cells"] += len(shown)
        if wrong := [position for position in shown if event.tokens[position] != expected[position]]:
            resumed = f"{who(event.request, event.worker)} resumed at {len(event.tokens)}"
            message = f"{resumed} from wrong KV of the draft model for position {wrong[0]}"
            details = (f"Wrong in {len(wrong)} of {len(shown)} positions.", f"It came by this route: {event.route}.")
            signature = f"state.draft-kv.{event.route}"
            is_damaged = any(isinstance(earlier, Damaged) and when <= step for when, earlier in run.decisions)
            if is_damaged and all(event.tokens[position] == TORN for position in wrong):
                signature = DAMAGE_SERVED
            elif all(event.tokens[position] == ~expected[position] for position in wrong):
                signature = "state.draft-kv.other-rank"  # since a later rank inverts its words
            finding = taints.cause(event.request, wrong[0] + 1) or Finding("state", signature, message, step, details)
            taints.add(event.request, wrong[0], finding)
            checked.findings.append(more_of(finding, harm_to(event.request)))
    return checked
