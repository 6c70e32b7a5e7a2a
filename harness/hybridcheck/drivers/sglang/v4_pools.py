"""Where each DeepSeek-V4 component's rows lie in SGLang's buffers."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hybridcheck_reference.config import FREED, TORN, DeepseekV4Config

LAYER_RATIOS = [0, 4, 128, 4]  # the witness's layers
IN_WINDOW_PAGES = ("window", "c4_ring", "key_ring")
Bytes = NDArray[np.uint8]
Shapes = dict[str, tuple[int, int]]
Slots = NDArray[np.int64]


def as_bytes(tensor: torch.Tensor) -> Bytes:
    """A view, [first dimension, byte]."""
    return np.asarray(tensor.view(torch.uint8).view(len(tensor), -1).numpy())


class V4Pool(ABC):
    pool: Any
    # For each layer of each component: the parts of a row, each as a view [page, row, byte] of SGLang's buffer.
    views: dict[str, list[list[Bytes]]]

    def __init__(self, config: DeepseekV4Config, shapes: Shapes) -> None:
        self.config, self.shapes = config, shapes

    @abstractmethod
    def locate(self, component: str, slots: Slots, positions: Slots, request_row: int) -> Slots:
        """The row numbers for the tokens at `positions`, whose Full slots are `slots`."""

    def window_slots(self, slots: Slots) -> Slots:
        return np.asarray(self.pool.translate_loc_from_full_to_swa(torch.from_numpy(slots)).numpy(), np.int64)

    def write(self, component: str, places: Slots, rows: Bytes) -> None:
        """A row is repeated to the buffer's width, so that each of the buffer's bytes matters."""
        places, back = np.unique(places[::-1], return_index=True)  # in a ring, the last row for each place
        for layer, parts in enumerate(self.views[component]):
            width = sum(part.shape[2] for part in parts)
            wide = np.tile(rows[-1 - back, layer], -(-width // rows.shape[2]))[:, :width]
            for part, content in zip(parts, np.split(wide, [parts[0].shape[2]], axis=1), strict=False):
                part[divmod(places, part.shape[1])] = content

    def read(self, component: str, places: Slots) -> Bytes:
        width = self.shapes[component][1]
        layers = [np.hstack([part[divmod(places, part.shape[1])] for part in parts]) for parts in self.views[component]]
        wide = np.stack(layers, axis=1)
        rows = wide[:, :, :width].copy()
        rows.view(np.int32)[(wide[:, :, width:] != wide[:, :, :-width]).any(2)] = TORN
        return rows

    def poison(self, full_pages: Slots, window_pages: Slots) -> None:
        for component, layers in self.views.items():
            for part in (part for parts in layers for part in parts if component != "c128_ring"):
                part.view(np.int32)[window_pages if component in IN_WINDOW_PAGES else full_pages] = FREED


class RealPool(V4Pool):
    """`DeepSeekV4TokenToKVPool`, which exists only at the real geometry and row widths."""

    def __init__(self, config: DeepseekV4Config, shapes: Shapes, pool: Any) -> None:
        super().__init__(config, shapes)
        self.pool = pool
        c4, c128 = ([i for i, ratio in enumerate(LAYER_RATIOS) if ratio == wanted] for wanted in (4, 128))
        self._rings = {
            "c4_ring": [pool.get_attention_compress_states(layer) for layer in c4],
            "key_ring": [pool.get_indexer_compress_states(layer) for layer in c4],
            "c128_ring": [pool.get_attention_compress_states(layer) for layer in c128],
        }
        self.views = {
            "window": [_split(pool.get_swa_raw_buffer(layer), 256, 576, 8) for layer in range(len(LAYER_RATIOS))],
            "c4": [_split(pool.get_extra_key_buffer(layer), 64, 576, 8) for layer in c4],
            "key": [_split(pool.get_index_k_with_scale_buffer(layer), 64, 128, 4) for layer in c4],
            "c128": [_split(pool.get_extra_key_buffer(layer), 2, 576, 8) for layer in c128],
        }
        for name, rings in self._rings.items():
            self.views[name] = [[paged(as_bytes(ring.kv_score_buffer.kv_score), ring.ring_size)] for ring in rings]

    def locate(self, component: str, slots: Slots, positions: Slots, request_row: int) -> Slots:
        if component in ("c4", "key", "c128"):
            return slots // (128 if component == "c128" else 4)
        if component == "window":
            return self.window_slots(slots)
        ring = self._rings[component][0]
        if component == "c128_ring":
            rows = ring.translate_from_req_position_to_state_loc(torch.tensor(request_row), torch.from_numpy(positions))
        else:
            rows = ring.translate_from_swa_loc_to_state_loc(torch.from_numpy(self.window_slots(slots)))
        return np.asarray(rows.numpy())


def _split(buffer: torch.Tensor, num_rows: int, data_bytes: int, scale_bytes: int) -> list[Bytes]:
    """A page has all of its rows' data, and then all of their scales."""
    data, scales, _ = np.split(as_bytes(buffer), [num_rows * data_bytes, num_rows * (data_bytes + scale_bytes)], axis=1)
    return [part.reshape(len(part), num_rows, -1) for part in (data, scales)]


def paged(rows: Bytes, rows_per_page: int) -> Bytes:
    return rows[: len(rows) - len(rows) % rows_per_page].reshape(-1, rows_per_page, rows.shape[1])
