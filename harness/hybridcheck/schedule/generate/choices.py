"""Choices made from bytes that Hypothesis draws."""

from typing import TypeVar

T = TypeVar("T")


class Choices:
    """Many choices from one draw of bytes, since a draw costs more than a forward pass. A smaller byte is plainer."""

    def __init__(self, values: bytes) -> None:
        self._values = iter(values)

    def pick(self, *options: T) -> T:
        return options[next(self._values) * len(options) >> 8]

    def steps(self) -> tuple[int, ...]:
        return tuple(self.pick(0, 1, 2, 5) for _ in range(self.pick(1, 2, 3)))
