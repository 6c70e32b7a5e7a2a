"""Makes a failing case smaller, and tells a failure that always shows from one that comes and goes."""

from itertools import chain, islice, takewhile
from typing import Generic

from hybridcheck.search.space import C, Failure, Replayer, T, Trial

MAX_HANGS = 6  # each try that hangs waits for a watchdog
# Of all the cases that are tried, which is what their time follows from. The smaller a case gets, the less a try costs.
MAX_STEPS_TRIED = 2000
FIRST_REPLAYS, ALL_REPLAYS = 3, 10


class Shrinker(Generic[C, T]):
    """Whatever stops it, `failure` has the best case so far."""

    def __init__(self, replayer: Replayer[C, T], trial: Trial[C, T], signature: str) -> None:
        self.failure = Failure(signature, trial, trial)
        self._replayer, self._num_hangs, self._num_steps_tried = replayer, 0, 0

    def fails(self, case: C, may_grow: bool = True) -> bool:
        if not (trial := self._replayer.again(case, self.failure.best)):
            return False
        self._num_hangs += trial.has_hung
        self._num_steps_tried += trial.num_steps
        is_same = self.failure.signature in trial.signatures
        if is_same and (may_grow or trial.num_steps <= self.failure.best.num_steps):
            self.failure.best = trial
        return is_same

    def repeats(self, count: int = 1) -> bool:
        """Whether it shows in each of that many replays. If not, there are more, to say how often it does."""
        if self.failure.best.has_hung:
            return True
        shown = [self.fails(self.failure.best.case) for _ in range(count)]
        if not all(shown):
            shown += [self.fails(self.failure.best.case) for _ in range(ALL_REPLAYS - count)]
            self.failure.replays = (sum(shown), len(shown))
        return all(shown)

    def shrink(self) -> None:
        """Until no simpler case fails, or the work that it may take is done."""
        start = 0  # where the last gain was made. The candidates before it have just passed, so they go last
        while self._num_hangs < MAX_HANGS:
            later, earlier = (enumerate(self._replayer.simpler(self.failure.best.case)) for _ in range(2))
            in_turn = chain(islice(later, start, None), islice(earlier, start))
            candidates = takewhile(lambda _: self._may_go_on(), in_turn)
            if (gain := next((index for index, case in candidates if self.fails(case)), None)) is None:
                break
            start = gain
        self.repeats(FIRST_REPLAYS)

    def _may_go_on(self) -> bool:
        return self._num_steps_tried < MAX_STEPS_TRIED and self._replayer.has_time_to_shrink()
