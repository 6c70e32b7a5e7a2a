"""How many blocks are in use, in all and by each running request, beside the most that vLLM sizes its pool for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

from hybridcheck.session import Probe, after, events

from ..memory import BatchRow
from ..node import Engine
from .steps import Steps


class Limits(Probe[Engine]):
    needs = ("steps",)

    def attach(self) -> None:
        scheduler, groups = self.node.core.scheduler, self.node.needed(Steps).groups
        self._pool = scheduler.kv_cache_manager.block_pool
        one_block = replace(scheduler.kv_cache_config, num_blocks=1)
        self._least = 1 + round(1 / get_max_concurrency_for_kv_cache_config(scheduler.vllm_config, one_block))
        after(scheduler, "schedule", self._note_use)
        self._limits: list[tuple[int, str, int]] = []
        self._peaks = Counter[tuple[str, int]]()
        for layer in (each for each in self.node.layout.layers if each.is_recurrent or each.window):
            group = scheduler.kv_cache_config.kv_cache_groups[groups[layer.name]]
            alone = replace(one_block, kv_cache_groups=[group])
            limit = round(1 / get_max_concurrency_for_kv_cache_config(scheduler.vllm_config, alone))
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

    def _note_use(self) -> None:
        """The null block counts, as it does in that key."""
        amount = len(self._pool.blocks) - self._pool.get_num_free_blocks()
        self.node.note_use("num_gpu_blocks_override", amount, least=self._least)


PROBE = Limits
