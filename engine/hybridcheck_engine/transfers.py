"""Copies on logical time: each ends, or fails, when its request's schedule says so."""

from collections.abc import Callable
from dataclasses import dataclass

from hybridcheck_reference.events import Link, Request


@dataclass
class Transfer:
    steps_left: int
    ok: bool
    # The bytes move only now, so memory that was freed too early is read as poison.
    finish: Callable[[bool], None]


class Transfers:
    def __init__(self) -> None:
        self.in_flight: list[Transfer] = []
        self.num_steps = 0

    def start(self, request: Request, link: Link, finish: Callable[[bool], None], ordinal: int = 0) -> None:
        """`ordinal` counts the request's transfers on that link."""
        delays = request.delay.get(link) or (0,)
        self.in_flight.append(Transfer(delays[ordinal % len(delays)], request.fail.get(link) != ordinal, finish))

    def step(self) -> None:
        self.num_steps += 1
        if not self.in_flight:
            return
        due = [transfer for transfer in self.in_flight if not transfer.steps_left]
        self.in_flight = [transfer for transfer in self.in_flight if transfer.steps_left]
        for transfer in self.in_flight:
            transfer.steps_left -= 1
        for transfer in due:
            transfer.finish(transfer.ok)
