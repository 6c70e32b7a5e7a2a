"""Runs a real model on a batch: a prefill as it comes, and a decode in padded static buffers."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, int32

from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.models import Output
from hybridcheck_engine.models.decoder import Decoder
from hybridcheck_engine.ragged import Ragged, Sizes, StaticBatch, Work, lay_out

LEAST_POSITIONS = 256  # of a static table, so that short requests share one graph


class RaggedModel:
    def __init__(self, model: Decoder, spare_slot: int, live: LinearState | None, hardware: Hardware) -> None:
        self.model, self._hardware = model, hardware
        self._lay_out: Callable[[list[Work], Sizes], list[np.ndarray]] = lambda works, sizes: lay_out(
            works, sizes, spare_slot, live
        )
        self._static: dict[Sizes, StaticBatch] = {}

    @torch.inference_mode()
    def run(self, works: list[Work]) -> list[Output]:
        fields = self._lay_out(works, _sizes(works))
        x = self.model.forward(Ragged(*map(self._hardware.index, fields)))
        parts = x.split_with_sizes([len(work.tokens) for work in works])
        wanted = torch.cat([part[-work.num_candidates :] for part, work in zip(parts, works, strict=True)])
        return _outputs(self.model.logits(wanted), works)

    @torch.inference_mode()
    def decode(self, works: list[Work], num_requests: int, width: int) -> list[Output]:
        """Padded to `num_requests`. Every token is a candidate, and no request has more than `width`."""
        exact = _sizes(works)
        sizes = Sizes(num_requests, num_requests * width, max(LEAST_POSITIONS, _power_of_two(exact.positions)))
        if sizes not in self._static:
            forward = partial(_logits, self.model)  # not a method of ours: a cycle would keep the graphs alive
            self._static[sizes] = StaticBatch(self._lay_out([], sizes), forward, self._hardware)
        return _outputs(self._static[sizes].run(self._lay_out(works, sizes))[: exact.tokens], works)


def _logits(model: Decoder, batch: Ragged) -> Tensor:
    return model.logits(model.forward(batch))


def _sizes(works: list[Work]) -> Sizes:
    return Sizes(len(works), sum(len(work.tokens) for work in works), max(len(work.sequence.slots) for work in works))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _outputs(logits: Tensor, works: list[Work]) -> list[Output]:
    parts = logits.cpu().split_with_sizes([work.num_candidates for work in works])
    return [Output(part.view(int32), part.argmax(1).tolist()) for part in parts]
