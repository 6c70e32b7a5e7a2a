"""Refuses a request its next blocks, so that vLLM preempts as it would in a full pool, until it comes to that one."""

from typing import Any

from hybridcheck.session import Probe, Wrapper, before, wrap

from ..node import Engine
from ..requests import Served
from .steps import Steps


class Pauses(Probe[Engine]):
    needs = ("steps",)

    def attach(self) -> None:
        scheduler, self._victims = self.node.needed(Steps).scheduler, set[Any]()
        wrap(scheduler.kv_cache_manager, "allocate_slots", self._allocate)
        before(scheduler, "_preempt_request", lambda request: self._victims.discard(request))

    def pause(self, tracked: Served) -> None:
        if tracked.is_running:
            self._victims.add(tracked.upstream)

    def _allocate(self, request: Any) -> Wrapper:
        return None if request in self._victims else (yield)


PROBE = Pauses
