"""Retracts requests. SGLang retracts one of a batch, and a request that runs alone only when all are told to go."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput
from sglang.srt.managers.schedule_batch import ScheduleBatch

from hybridcheck.session import Probe, Wrapper, events, module_of, wrap

from ..node import Server
from ..requests import Served


class Pauses(Probe[Server]):
    needs = ("steps",)

    def attach(self) -> None:
        self._victims: set[Served] = set()
        wrap(module_of(ScheduleBatch), "beam_retraction_order", self._order)

    def pause(self, tracked: Served) -> None:
        if tracked.reached is None or tracked.ending or self.role == "prefill":
            return
        if sum(each.reached is not None for each in self.node.requests.values()) > 1:
            self._victims.add(tracked)
        else:
            with self._all_retracted():
                pass

    def flush(self) -> None:
        """SGLang refuses while a copy is under way, and then what can be evicted is."""
        with self._all_retracted():
            if not self.node.scheduler.flush_cache():
                self.node.evict("device")
                return
            for tier in self.config.tiers[:2]:
                self.emit(events.Flushed(self.role, tier))

    def before_step(self) -> None:
        self._victims = {each for each in self._victims if each.reached is not None and not each.ending}
        scheduler = module_of(self.node.scheduler)
        scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = bool(self._victims), 1

    @contextmanager
    def _all_retracted(self) -> Iterator[None]:
        self.node.scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))
        self.node.finish_ended()
        yield
        self.node.scheduler.continue_generation(ContinueGenerationReqInput(torch_empty_cache=False))

    def _order(self, reqs: list[Any]) -> Wrapper:
        """The last is retracted first. One that is still in prefill cannot be retracted alone, so another goes."""
        victims, self._victims = self._victims, set()
        order = yield
        is_victim = [any(each.req is req for each in victims) and not req.finished() for req in reqs]
        if any(is_victim):
            self._victims = victims
        return sorted(order, key=is_victim.__getitem__)


PROBE = Pauses
