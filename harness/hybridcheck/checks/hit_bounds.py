"""What holds for every prefix cache, whatever it evicts: hits are safe, and the longest while memory is ample."""

from collections.abc import Iterator

import numpy as np

from hybridcheck.checks.oracle import Tokens
from hybridcheck.checks.run import Run, who
from hybridcheck.core.findings import Finding
from hybridcheck_reference.events import Finished, Flushed, Loaded, Matched, Ran


def check_any_policy(run: Run) -> Iterator[Finding]:
    config, requests, page = run.plan.config, run.plan.requests, run.plan.config.page_tokens
    tokens = {name: np.append(requests[name].prompt, outcome.tokens) for name, outcome in run.outcomes.items()}
    computed: dict[str, int] = {}  # how far each request has ever got
    kept: dict[str, int] = {}  # the prompts of those that ran to their end since the last flush
    demand = page  # an upper bound on the slots ever taken, with one page for padding

    def longest(name: str, sources: dict[str, int]) -> int:
        kin = (other for other in sources if requests[other].namespace == requests[name].namespace)
        return max((_common_length(tokens[name], tokens[other][: sources[other]]) for other in kin), default=0)

    for step, event in run.events:
        if event.worker != run.plan.prefill_role:
            continue
        match event:
            case Ran(chunks=chunks):
                computed |= {chunk.request: max(chunk.end, computed.get(chunk.request, 0)) for chunk in chunks}
            case Finished(request=name, reason="length"):
                kept[name] = len(requests[name].prompt)
            case Flushed():
                kept.clear()
            case Loaded(request=name, position=position) if position > (limit := longest(name, computed)):
                message = f"{who(name, event.worker)} loads {position} tokens, but only {limit} were ever computed"
                yield Finding("hit", "hit.undue.host", message, step)
            case Matched(request=name, position=position):
                subject, length = who(name, event.worker), len(requests[name].prompt)
                if position > (limit := longest(name, computed)):
                    message = f"{subject} resumes at {position}, but only {limit} of its tokens were ever computed"
                    yield Finding("hit", "hit.undue.device", message, step)
                # Where a recurrent state or a window can be resumed is the cache's own choice.
                due = 0 if config.recurrent or config.windowed else min(longest(name, kept), length - 1) // page * page
                if demand <= config.device_tokens and position < due:
                    message = f"{subject} resumes at {position}, and {due} is due since nothing had to be evicted"
                    yield Finding("hit", "hit.lost.device", message, step)
                demand += length + requests[name].max_new_tokens + page


def _common_length(a: Tokens, b: Tokens) -> int:
    count = min(len(a), len(b))
    return int(np.append(a[:count] != b[:count], True).argmax())
