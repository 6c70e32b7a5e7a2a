"""`enable_unified_memory`: all pools share one buffer, in which pages move. A table names a page, and not its place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .memory import FREE, Memory, Paged
from .v4_pools import Slots

SPACES = {"kv": "full", "window": "swa"}


class UnifiedMemory(Memory):
    def __init__(self, runner: Any, config: Any) -> None:
        self._runner, self._ids = runner, runner.runner_ids
        super().__init__(runner, config)
        self.num_slots = self._allocator.full_attn_allocator.num_pages * config.page_size

    def places(self, component: str, slots: Slots) -> Slots:
        return np.asarray(self._ids.ids_in(SPACES[component], torch.from_numpy(slots)).numpy(), np.int64)

    def new_places(self, component: str, batch: Any) -> Slots:
        return np.array(self._ids.write_ids(batch, SPACES[component]).numpy(), np.int64)

    def state_place(self, slot: int) -> int:
        return int(self._ids.state_ids(self.rows.state_sub_pool).ids(torch.tensor([slot])))

    def pages_at(self, address: int, size: int) -> Sequence[int]:
        """The other pools' bytes lie between them."""
        bound = self._allocator.full_attn_allocator.ids.virtual_to_physical.numpy()
        return [page for page in super().pages_at(address, size) if page in bound]

    def pool_of(self, kind: str) -> tuple[int, dict[str, Slots]]:
        """A window page has no number of its own, so its pool is audited by their places."""
        band = self.allocator_of(kind)
        if kind == "window":
            bound = band.ids.virtual_to_physical.numpy()
            return band.num_pages - 1, {FREE: np.setdiff1d(np.arange(1, band.num_pages), bound) - 1}
        reserved = np.arange(1, band.min_page_index) - 1
        return band.num_pages - 1, {FREE: band.free_virtual_ids.numpy() - 1, "padding": reserved}

    def allocator_of(self, kind: str) -> Any:
        return self._allocator.mamba_allocator if kind == "state" else super().allocator_of(kind)

    def num_taken(self, kind: str) -> int:
        return int(self.allocator_of(kind).allocated_count())

    def poison(self, kind: str, pages: Slots) -> None:
        """A free page has no place, and its bytes may be another pool's by now."""

    def _paged(self, component: str) -> Paged:
        info, hybrid = self._runner.layer_info, self._runner.model_config.hf_config
        if component == "window":
            layers = info.swa_attention_layer_ids
        else:
            layers = info.full_attention_layer_ids or hybrid.full_attention_layer_ids
        buffers = [*map(self.pool.get_key_buffer, layers), *map(self.pool.get_value_buffer, layers)]
        return Paged(buffers, self._shape)

    def _state_cache(self) -> Any:
        backend = self._runner.attn_backend.linear_attn_backend
        return backend.state_layer(min(backend.state_layer_indices)).view.mamba_cache
