"""How many blocks of each group a running request holds, beside the most that vLLM sizes its pool for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

from hybridcheck.session import Probe, events

from ..memory import BatchRow
from ..node import Engine
from .steps import Steps


class Limits(Probe[Engine]):
    needs = ("steps",)

    def attach(self) -> None:
        scheduler, groups = self.node.core.scheduler, self.node.needed(Steps).groups
        self._limits: list[tuple[int, str, int]] = []
        self._peaks = Counter[tuple[str, int]]()
        for layer in (each for each in self.node.layout.layers if each.is_recurrent or each.window):
            group = scheduler.kv_cache_config.kv_cache_groups[groups[layer.name]]
            one_block = replace(scheduler.kv_cache_config, kv_cache_groups=[group], num_blocks=1)
            limit = round(1 / get_max_concurrency_for_kv_cache_config(scheduler.vllm_config, one_block))
            # Its figure leaves out the state of a step in flight, and the blocks that drafts reach into.
            if layer.is_recurrent:
                what, more = "states", self.config.overlap_schedule + bool(self.config.mtp_step)
            else:
                what, more = "window blocks", ceil(self.config.mtp_step / layer.block_tokens)
            self._limits.append((groups[layer.name], what, limit + more))

    def after_forward(self, rows: Sequence[BatchRow]) -> None:
        for tracked in (row.tracked for row in rows):
            for group, what, limit in self._limits:
                count = len({*tracked.blocks[group]} - {0})  # which is the null block
                if count > self._peaks[tracked.name, group]:
                    self._peaks[tracked.name, group] = count
                    self.emit(events.Peak(self.role, tracked.name, what, count, limit))


PROBE = Limits
