"""Comparing release numbers."""

import re


def precedes(version: str, release: str) -> bool:
    """A checkout has no number. A development build's does not count, since without tags it is 0.0 or 0.1."""
    if not (numbers := re.match(r"\d+(\.\d+)*", version)) or "dev" in version:
        return False
    return [*map(int, numbers[0].split("."))] < [*map(int, release.split("."))]
