"""Snapshots that SGLang was seen to put at risk.

A hazard is no finding. It names one, if the state at that position then is wrong, so that accepting it hides no other.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from hybridcheck_reference.events import Request

from .requests import Served

FIRST_BOUNDARY, TWO_BOUNDARIES = "first-boundary", "two-boundaries"


class Hazards:
    """Under overlap a step is launched before the last one's result switches the slot that snapshots go to."""

    def __init__(self) -> None:
        self._marks: dict[int, list[tuple[Request, str]]] = defaultdict(list)  # by position

    def follow(self, config: Any, tracked: Served, start: int, end: int, is_decode: bool) -> None:
        """A forward pass has taken the request from `start` to `end`."""
        earlier, tracked.last_decode = tracked.last_decode, range(start, end) if is_decode else None
        if not (config.recurrent and config.overlap_schedule and is_decode):
            return
        interval = config.snapshot_interval_tokens
        if (boundary := end - end % interval) <= start:
            return
        if not config.mtp_step and not earlier:
            self._marks[boundary].append((tracked.request, FIRST_BOUNDARY))
        elif config.mtp_step and earlier and earlier.start < boundary - interval:
            for position in (boundary - interval, boundary):
                self._marks[position].append((tracked.request, TWO_BOUNDARIES))

    def at(self, request: Request, position: int) -> str:
        for source, hazard in self._marks.get(position, ()):
            if np.array_equal(request.prompt[: len(source.prompt)], source.prompt):
                return hazard
        return ""
