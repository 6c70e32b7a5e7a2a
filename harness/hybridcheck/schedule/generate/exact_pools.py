"""A schedule again, with one pool exactly as large as it needed at some moment, or just too small for that."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import Any

from msgspec.structs import replace

from hybridcheck.schedule.case import Case
from hybridcheck.schedule.features import Feature
from hybridcheck.schedule.generate.configs import least_device_tokens
from hybridcheck.schedule.validation import is_valid
from hybridcheck_reference.events import InUse

MAX_TRIES = 30
UNITS_SHORT = (0, 1, 1, 1, 2)


def with_exact_pools(
    case: Case, uses: Sequence[InUse], features: frozenset[Feature], fixed: Mapping[str, Any], random: Random
) -> Iterator[Case]:
    """All are different, and in each the longest request still fits alone. The `fixed` keys are left as they are."""
    config = case.settings()
    least = {use.key: 0 for use in uses} | {
        "device_tokens": least_device_tokens(config, features, max(case.request_lengths()))
    }
    for use in uses:
        least[use.key] = max(least[use.key], use.least)
    peaks, seen = {key: own for key, own in _peaks(uses).items() if key not in fixed}, set[tuple[str, int]]()
    for _ in range(MAX_TRIES if peaks else 0):
        key = random.choice(sorted(peaks))
        # The higher of two, since most peaks are those of one request alone.
        peak = max(random.choices(peaks[key], k=2), key=lambda use: use.amount)
        size = max(least[key], peak.amount - peak.unit * random.choice(UNITS_SHORT))
        exact = replace(case, config=case.config | {key: size})
        if (key, size) not in seen and size != getattr(config, key) and is_valid(exact):
            seen.add((key, size))
            yield exact


def _peaks(uses: Sequence[InUse]) -> dict[str, list[InUse]]:
    """By key. Each rise is one, since a pool that is just too small for it stops that step."""
    peaks, last = defaultdict[str, list[InUse]](list), dict[tuple[str, str], int]()
    for use in uses:
        if use.amount > last.get((use.worker, use.key), 0):
            peaks[use.key].append(use)
        last[use.worker, use.key] = use.amount
    return peaks
