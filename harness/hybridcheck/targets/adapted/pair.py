"""PD around two adapters. The decode worker sets the prompt's slots aside, and the prefill worker then fills them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from hybridcheck.execution.adapter import Adapter
from hybridcheck.execution.trace import Plan
from hybridcheck.targets.adapted.scheduler import Scheduler, TrackedRequest
from hybridcheck.targets.adapted.values import as_declarations
from hybridcheck_engine.transfers import Transfers
from hybridcheck_reference import events
from hybridcheck_reference.events import Event, Request


class Sender(Scheduler):
    role = "prefill"
    on_prompt_end: Callable[[TrackedRequest], None]

    def _deliver(self, tracked: TrackedRequest, tokens: list[int]) -> None:
        if not tracked.reason:
            tracked.tokens += tokens
            tracked.reason, tracked.is_busy = "length", True
            self.on_prompt_end(tracked)


class Receiver(Scheduler):
    """After a pause it computes a prompt itself."""

    role = "decode"
    on_reserved: Callable[[Request], None]

    def conclude(self, tracked: TrackedRequest, first_token: int | None) -> None:
        """No more pages will come. Without a first token, some never did."""
        tracked.is_busy = False
        if first_token is None or tracked.reason:
            tracked.reason = tracked.reason or "error"
            return
        self.cache.commit(tracked.request.id, list(tracked.tokens))
        tracked.position = len(tracked.tokens)
        self._emit(events.Received(self.role, tracked.request.id))
        self._show_resumed(tracked)
        self._deliver(tracked, [first_token])

    def _admit(self, tracked: TrackedRequest) -> None:
        if tracked.hits:
            return super()._admit(tracked)
        reuse = self._look_up(tracked, "reserve_prompt")
        while not self.cache.allocate(tracked.request.id, len(tracked.tokens)):
            if not self._pinned:
                tracked.is_held_back = True
                return self.cache.release(tracked.request.id)
            self.close_session(self._pinned[0])
        self._arrive(tracked, reuse)
        tracked.is_busy = True
        self._emit(events.Reserved(self.role, tracked.request.id))
        return self.on_reserved(tracked.request)


class Pair:
    def __init__(self, cache: Adapter, decode_cache: Adapter, plan: Plan, has_drafts: bool) -> None:
        self.prefill, self.decode = Sender(cache, plan, False), Receiver(decode_cache, plan, has_drafts)
        self.decode.events += as_declarations(cache.decode_retains(self.decode.cache_config), "decode")
        self.prefill.on_prompt_end, self.decode.on_reserved = self._send, self._start
        self._transfers = Transfers()
        self._unsent: set[str] = set()  # whose prompts are being computed
        self._num_pending: dict[str, int] = {}
        self._failed: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        """All other calls go to both workers."""
        first, second = (getattr(worker, name) for worker in (self.prefill, self.decode))
        return lambda *arguments: (first(*arguments), second(*arguments))

    def submit(self, request: Request) -> None:
        self.decode.submit(request)

    def step(self) -> None:
        self._transfers.step()
        for name in sorted(self._unsent - self.prefill.requests.keys()):  # which were aborted
            self._unsent.remove(name)
            self.decode.conclude(self.decode.requests[name], None)
        self.decode.step()
        self.prefill.step()

    def is_idle(self) -> bool:
        return self.prefill.is_idle() and self.decode.is_idle()

    def take_events(self) -> list[Event]:
        return self.prefill.take_events() + self.decode.take_events()

    def _start(self, request: Request) -> None:
        self._unsent.add(request.id)
        self.prefill.submit(replace(request, max_new_tokens=1))

    def _send(self, sender: TrackedRequest) -> None:
        request, size = sender.request, self.decode.config.pd_page_tokens
        starts = range(self.decode.requests[request.id].position or 0, len(request.prompt), size)
        self._unsent.remove(request.id)
        self._num_pending[request.id] = len(starts)
        for ordinal, start in enumerate(starts):
            land = partial(self._land, sender, start, min(start + size, len(request.prompt)))
            self._transfers.start(request, "pd", land, ordinal)

    def _land(self, sender: TrackedRequest, start: int, end: int, ok: bool) -> None:
        """The rows are read only now, so memory that was not held until now is seen."""
        name = sender.request.id
        if ok:
            self.decode.cache.receive_rows(name, start, end, self.prefill.cache.send_rows(name, start, end))
        else:
            self._failed.add(name)
        self.decode.events.append(events.Moved("decode", name, "pd", ok, "kv", start, end))
        self._num_pending[name] -= 1
        if not self._num_pending[name]:
            sender.is_busy = False
            self.decode.conclude(self.decode.requests[name], None if name in self._failed else sender.tokens[-1])
