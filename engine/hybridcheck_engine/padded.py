"""Runs the witness as a runner with graphs does: in padded batches, through buffers that outlive the step."""

from collections.abc import Collection

import numpy as np

from hybridcheck_engine.kinds.full_kv import FullKV
from hybridcheck_engine.kinds.linear_state import LinearState, Place
from hybridcheck_engine.kinds.rows import RowKind, SequenceRows
from hybridcheck_engine.memory import Slots
from hybridcheck_engine.models import Output, Step
from hybridcheck_engine.models.witness import PagedWitness
from hybridcheck_engine.ragged import Work
from hybridcheck_engine.sequence import Sequence

MAX_PADDING_TOKENS = 64  # more would show nothing new, and slow a trace's long chunks


def graph_size(num_requests: int, sizes: Collection[int] | None) -> int | None:
    """The smallest batch that has a graph and holds them. Without `sizes`, each power of two has one."""
    if sizes is None:
        return 1 << (num_requests - 1).bit_length()
    return min((size for size in sizes if size >= num_requests), default=None)


class PaddedBatches:
    """A step has a row for each request, decodes first. The rows beyond those are as an earlier step left them."""

    def __init__(
        self,
        model: PagedWitness,
        kv: FullKV,
        window: RowKind | None,
        live: LinearState | None,
        sizes: Collection[int] | None,
    ) -> None:
        """With no size that has a graph, nothing is padded."""
        self.model, self.kv, self.window, self.live, self._sizes = model, kv, window, live, sizes
        self.is_prefill: list[bool] = []
        self.places: list[Place | None] = []  # of each row's state. All that a graph knows of it
        self.num_graph_rows: int | None = None  # if this step replays one, as only a step of decodes can
        self._tokens = np.zeros(MAX_PADDING_TOKENS, np.int64)  # a prefill is padded with those of earlier ones

    def begin(self, decodes: Collection[Sequence], prefills: Collection[Sequence]) -> None:
        flags = [False] * len(decodes) + [True] * len(prefills)
        self.is_prefill[: len(flags)] = flags
        self.num_graph_rows = None if prefills else graph_size(len(decodes), self._sizes)
        if size := self.num_graph_rows:
            self._clear_padding(len(decodes), size)
            if not any(self.is_prefill[:size]):
                self.places[:size] = map(self._place, [*decodes, *[None] * (size - len(decodes))])

    def decode(self, works: list[Work]) -> list[Output]:
        if not self.num_graph_rows:
            return [self._run(work, self._place(work.sequence)) for work in works]
        outputs = [*map(self._run, works, self.places)]
        for place in self.places[len(works) : self.num_graph_rows]:
            self._forward(Step(self._tokens[:1], np.array([self.kv.spare_slot]), self.kv.words, None, 1), place)
        return outputs

    def prefill(self, works: list[Work]) -> list[Output]:
        """Each is padded on the right, towards the longest."""
        longest = max(len(work.tokens) for work in works) if self._sizes != () else 0
        paddings = (self._tokens[: max(0, longest - len(work.tokens))] for work in works)
        outputs = [*map(self._run, works, [self._place(work.sequence) for work in works], paddings)]
        self._tokens[: len(works[-1].tokens)] = works[-1].tokens[:MAX_PADDING_TOKENS]
        return outputs

    def _clear_padding(self, num_requests: int, size: int) -> None:
        self.is_prefill[num_requests:size] = [False] * (size - num_requests)

    def _place(self, sequence: Sequence | None) -> Place | None:
        return self.live.place(sequence) if self.live else None

    def _run(self, work: Work, place: Place | None, padding: Slots | tuple[()] = ()) -> Output:
        sequence, tokens, num_candidates = work
        slots, window = sequence.slots, SequenceRows({"window": self.window}, sequence) if self.window else None
        if len(padding):
            tokens, slots = np.append(tokens, padding), np.append(slots, [self.kv.spare_slot] * len(padding))
        return self._forward(Step(tokens, slots, self.kv.words, None, num_candidates, window, len(padding)), place)

    def _forward(self, step: Step, place: Place | None) -> Output:
        if not (self.live and place):
            return self.model.forward(step)
        output = self.model.forward(step._replace(recurrent=self.live.read_words(place)))
        assert output.recurrent
        self.live.write(place, *output.recurrent)
        return output
