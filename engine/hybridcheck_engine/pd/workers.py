"""The two ends of a handoff. They share no memory, and all that passes between them is plain data and page bytes."""

from dataclasses import dataclass, replace

from msgspec import structs
from torch import Tensor

from hybridcheck_engine.coordinator import fits
from hybridcheck_engine.kinds.base import StateKind
from hybridcheck_engine.sequence import Sequence, Stage
from hybridcheck_engine.stack import Options
from hybridcheck_engine.worker import Worker
from hybridcheck_reference import events
from hybridcheck_reference.config import LightLLMConfig
from hybridcheck_reference.events import Hits, Request


@dataclass(frozen=True)
class Page:
    request: str
    kind: str
    start: int
    end: int
    first_token: int | None = None  # rides on the last page


class PairedWorker(Worker):
    def empty_page(self, page: Page) -> Tensor:
        return self.stack.hardware.device_words(self._kind(page).page_words(page.end - page.start))

    def _kind(self, page: Page) -> StateKind:
        return next(kind for kind in self.cache.kinds if kind.page_kind == page.kind)


class PrefillWorker(PairedWorker):
    role = "prefill"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._sent_until: dict[str, int] = {}
        self._outbox: list[Page] = []

    def submit_for(self, request: Request, decode_position: int) -> None:
        """The decode worker already has the tokens before `decode_position`."""
        self._sent_until[request.id] = decode_position
        self.submit(structs.replace(request, max_new_tokens=1))

    def will_send(self, request_id: str) -> bool:
        return request_id in self.sequences and not self.sequences[request_id].reason

    def take_pages(self) -> list[Page]:
        pages, self._outbox = self._outbox, []
        return pages

    def read_page(self, page: Page) -> Tensor:
        words = self.empty_page(page)
        self._kind(page).pack(self.sequences[page.request], page.start, page.end, words)
        return words

    def settle(self, page: Page) -> None:
        self.sequences[page.request].num_in_flight -= 1

    def _deliver(self, sequence: Sequence, tokens: list[int]) -> None:
        """Queues every complete page, cached ones too, and after the last chunk all that is left."""
        if sequence.reason:  # aborted with this step in flight, and the decode worker may have been told
            return
        size, start, end = self.config.pd_page_tokens, self._sent_until[sequence.id], sequence.position
        if not tokens:
            end = start + max(0, end - start) // size * size
        pages = [
            Page(sequence.id, kind.page_kind, page_start, min(end, page_start + size))
            for page_start in range(start, end, size)
            for kind in self.cache.kinds
            if kind.per_token
        ]
        self._sent_until[sequence.id] = end
        if tokens:
            pages += [Page(sequence.id, k.page_kind, *span) for k in self.cache.kinds for span in k.last_pages(end)]
            pages[-1] = replace(pages[-1], first_token=tokens[0])
            sequence.append(tokens)
        sequence.num_in_flight += len(pages)
        self._outbox += pages

    def _is_decoding(self, sequence: Sequence) -> bool:
        return False


class DecodeWorker(PairedWorker):
    role = "decode"

    def __init__(self, options: Options) -> None:
        if isinstance(options.config, LightLLMConfig):  # whose host tier is on the prefill worker only
            options = replace(options, config=structs.replace(options.config, host_pages=0, enable_disk_cache=False))
        super().__init__(options)
        self._first_tokens: dict[Sequence, int] = {}  # from the last page's landing until the request starts
        self._reserved: list[tuple[Request, int]] = []

    def take_reserved(self) -> list[tuple[Request, int]]:
        """The requests that now wait for pages, each with its `decode_prefix_len`."""
        reserved, self._reserved = self._reserved, []
        return reserved

    def write_page(self, page: Page, words: Tensor) -> None:
        self._kind(page).unpack(self.sequences[page.request], page.start, page.end, words)

    def settle(self, page: Page, ok: bool) -> None:
        self._events.append(events.Moved(self.role, page.request, "pd", ok, page.kind, page.start, page.end))

    def conclude(self, request_id: str, first_token: int | None) -> None:
        """No more pages will come. Without a first token, some never did."""
        sequence = self.sequences[request_id]
        sequence.num_in_flight -= 1
        if first_token is None:
            sequence.reason = sequence.reason or "error"
        else:
            self._first_tokens[sequence] = first_token
            self._begin(sequence)

    def _resume(self) -> None:
        for sequence in list(self._first_tokens):
            self._begin(sequence)
        super()._resume()

    def _begin(self, sequence: Sequence) -> None:
        """Starts to decode once the promised prefix is there too. If some has vanished, the prompt is computed here."""
        if self.tiers.is_waiting(sequence) and not sequence.reason:
            return
        first_token = self._first_tokens.pop(sequence)
        if sequence.reason:
            return
        if not self.tiers.redeem(sequence):
            sequence.stage = Stage.PAUSING
            return
        sequence.position = sequence.num_prompt_tokens
        self.cache.after_handoff(sequence)
        self._events.append(events.Received(self.role, sequence.id))
        self._start(sequence)
        self._deliver(sequence, [first_token])

    def _admit_one(self, sequence: Sequence) -> None:
        if not fits(self.cache.peak_demand(sequence), self.cache.room()):
            self.sessions.give_way()
            return
        self.cache.match_for_handoff(sequence)
        sequence.hits = Hits(device=sequence.position)
        self._events.append(events.Matched(self.role, sequence.id, sequence.position))
        if self._is_decoding(sequence):  # the prefill worker would have nothing to add
            self._start(sequence)
            return
        self.cache.reserve(sequence)
        promised = self.tiers.promise(sequence)
        sequence.stage = Stage.RECEIVING
        sequence.num_in_flight += 1
        self._events.append(events.Reserved(self.role, sequence.id, promised))
        self._reserved.append((sequence.request, promised))
