"""Pairs a prefill worker with a decode worker, and behaves as one worker towards the client."""

from dataclasses import dataclass
from functools import partial

from hybridcheck_engine.pd.workers import DecodeWorker, Page, PrefillWorker
from hybridcheck_engine.transfers import Transfers
from hybridcheck_reference.events import Event, Request, Tier


@dataclass
class Handoff:
    request: Request
    num_pages: int = 0
    num_pending: int = 0
    failed: bool = False
    first_token: int | None = None


class Master:
    def __init__(self, prefill: PrefillWorker, decode: DecodeWorker) -> None:
        self.prefill, self.decode = prefill, decode
        self.transfers = Transfers()
        self._handoffs: dict[str, Handoff] = {}

    def submit(self, request: Request) -> None:
        self.decode.submit(request)

    def abort(self, request_id: str) -> None:
        self.prefill.abort(request_id)
        self.decode.abort(request_id)

    def pause(self, request_id: str) -> None:
        self.prefill.pause(request_id)
        self.decode.pause(request_id)

    def rewind(self, request_id: str, num_tokens: int) -> None:
        self.prefill.rewind(request_id, num_tokens)
        self.decode.rewind(request_id, num_tokens)

    def flush(self) -> None:
        self.prefill.flush()
        self._send_pages()  # of the step that was in flight
        self.decode.flush()

    def close_session(self, name: str) -> None:
        self.prefill.close_session(name)
        self.decode.close_session(name)

    def evict(self, tier: Tier) -> None:
        self.prefill.evict(tier)
        self.decode.evict(tier)

    def restart_storage(self) -> None:
        self.prefill.restart_storage()
        self.decode.restart_storage()

    def close(self) -> None:
        self.prefill.close()
        self.decode.close()

    def step(self) -> None:
        self.transfers.step()
        # The decode worker's slots stay reserved until no page can land in them, even after a failure or an abort.
        for request_id, handoff in list(self._handoffs.items()):
            if not handoff.num_pending and not self.prefill.will_send(request_id):
                del self._handoffs[request_id]
                self.decode.conclude(request_id, None if handoff.failed else handoff.first_token)

        self.decode.step()
        for request, position in self.decode.take_reserved():
            self._handoffs[request.id] = Handoff(request)
            self.prefill.submit_for(request, position)

        self.prefill.step()
        self._send_pages()

    def is_idle(self) -> bool:
        return self.prefill.is_idle() and self.decode.is_idle()

    def audit(self) -> None:
        self.prefill.audit()
        self.decode.audit()

    def show_cache(self) -> None:
        self.prefill.show_cache()
        self.decode.show_cache()

    def take_events(self) -> list[Event]:
        return self.prefill.take_events() + self.decode.take_events()

    def carry(self, page: Page) -> None:
        self.decode.write_page(page, self.prefill.read_page(page))

    def _send_pages(self) -> None:
        for page in self.prefill.take_pages():
            handoff = self._handoffs[page.request]
            self.transfers.start(handoff.request, "pd", partial(self._land, handoff, page), handoff.num_pages)
            handoff.num_pages += 1
            handoff.num_pending += 1
            if page.first_token is not None:
                handoff.first_token = page.first_token

    def _land(self, handoff: Handoff, page: Page, ok: bool) -> None:
        if ok:
            self.carry(page)
        else:
            handoff.failed = True
            self.prefill.abort(page.request)
        self.prefill.settle(page)
        self.decode.settle(page, ok)
        handoff.num_pending -= 1
