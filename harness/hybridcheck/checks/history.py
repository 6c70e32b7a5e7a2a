"""What a run's requests share, and what its schedule says of each moment."""

import numpy as np

from hybridcheck.checks.run import Run
from hybridcheck_reference.weights.witness import model_inputs

TOKEN_BYTES = 8


class History:
    def __init__(self, run: Run) -> None:
        self.config, self.requests = run.plan.config, run.plan.requests
        self._tokens = {
            name: np.append(model_inputs(self.requests[name]), np.array(outcome.tokens, np.int64)).tobytes()
            for name, outcome in run.outcomes.items()
        }
        self.tiers, self._steps = self.config.tiers, run.plan.steps
        self.idle_steps: set[int] = set()  # no request has come since the last drain
        self.arrivals: dict[str, tuple[int, int]] = {}  # a request's step, and that of the last drain before it
        is_idle, drained = True, 0
        for number, step in enumerate(run.plan.steps, 1):
            if step == "drain":
                is_idle, drained = True, number
            elif step.submit:
                is_idle, self.arrivals[step.submit.id] = False, (number, drained)
            if is_idle:
                self.idle_steps.add(number)

    def is_done_in(self, step: int, verb: str) -> bool:
        """Whether that step of the schedule is one of this kind."""
        return any(getattr(each, verb, None) for each in self._steps[step - 1 : step])

    def length(self, name: str) -> int:
        return len(self.requests[name].prompt)

    def num_computed(self, name: str) -> int:
        """All but the last of its tokens. What a step computed beyond them need not be kept."""
        return len(self._tokens[name]) // TOKEN_BYTES - 1

    def shares(self, a: str, b: str, num_tokens: int) -> bool:
        head = memoryview(self._tokens[a])[: num_tokens * TOKEN_BYTES]
        is_kin = self.requests[a].namespace == self.requests[b].namespace
        return is_kin and len(head) == num_tokens * TOKEN_BYTES and self._tokens[b].startswith(head)

    def shared(self, a: str, b: str) -> int:
        if not self.shares(a, b, 1):
            return 0
        count = min(len(self._tokens[a]), len(self._tokens[b])) // TOKEN_BYTES
        first, second = (np.frombuffer(self._tokens[name], np.int64, count) for name in (a, b))
        return int(np.append(first != second, True).argmax())
