"""Every token must be the one that the reference picks after the same prefix."""

from collections.abc import Collection, Sequence

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.run import Run
from hybridcheck.core.findings import Finding, harm_to
from hybridcheck_reference.events import Cells

CONTEXT_TOKENS = 6


def check_tokens(run: Run, tainted: Collection[str] = ()) -> Checked:
    model, checked = run.oracle.model, Checked()
    for request, outcome in run.outcomes.items():
        if request in tainted:
            continue
        first = len(run.plan.requests[request].prompt)
        logits = model.logits(run.reference(request).final[first - 1 : -1])
        expected = model.pick(logits)
        for index, token in enumerate(outcome.tokens):
            checked.examined["tokens"] += 1
            if token == expected[index]:
                continue
            message = f"request {request} diverges at output token {index} (position {first + index})"
            details = side_by_side("reference", expected[: index + 1], outcome.tokens, index)
            if bound := model.bounds.get("logits"):
                lead = logits[index, 0, expected[index]] - logits[index, 0, token]
                if lead <= 2 * bound:
                    tie = f"but at a near-tie: the reference's token leads by only {lead:.1e}"
                    checked.doubts.append(f"{message}, {tie}")
                    continue
                details += (f"The reference's token leads by {lead:.2g}, so this is not a near-tie.",)
            signature = "token.reference"
            if index == 0 and _prefill_token(run, request) == expected[0]:
                signature = "token.first-token-handoff"
                details += ("The prefill worker computed the right token, so it changed on its way to decode.",)
            step = outcome.token_steps[index]
            checked.findings.append(Finding("token", signature, message, step, details, harm_to(request)))
    return checked


def _prefill_token(run: Run, request: str) -> int | None:
    model, length = run.oracle.model, len(run.plan.requests[request].prompt)
    for _, event in run.events:
        if isinstance(event, Cells) and (event.worker, event.request, event.end) == ("prefill", request, length):
            logits = event.components.get("logits")
            return None if logits is None else model.pick(model.decode("logits", logits))[-1]
    return None


def side_by_side(source: str, expected: Sequence[int], tokens: Sequence[int], index: int) -> tuple[str, ...]:
    def row(label: str, values: Sequence[int]) -> str:
        shown = range(max(0, index - CONTEXT_TOKENS), min(len(values), index + 3))
        return (
            f"{label:<10}" + "".join(f"[{values[i]:4}]" if i == index else f" {values[i]:4} " for i in shown).rstrip()
        )

    return row(source, expected), row("target", tokens)
