"""The witness's words in LightLLM's pools, which are reached through its own calls for each layer.

The witness has too few words for heads that ranks can share out, so each word is kept in several lanes of one half of
the heads. Lanes that disagree read as torn.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hybridcheck.session import TargetFault, Undrivable, Words
from hybridcheck_reference.config import FREED, TORN, UNWRITTEN, Layout
from hybridcheck_reference.weights import VOCAB_SIZE

from .storage import Checkpoints, Storage

NUM_LAYERS, INTERVAL = 6, 3
LINEAR_LAYERS = [layer for layer in range(NUM_LAYERS) if (layer + 1) % INTERVAL]
FULL_LAYERS = [*range(INTERVAL - 1, NUM_LAYERS, INTERVAL), NUM_LAYERS]  # the last is the draft model's
# No two sizes are equal, so that one cannot stand for another.
KEY_HEADS, KEY_SIZE, VALUE_HEADS, VALUE_SIZE = 2, 3, 4, 6
_TEXT_CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 4,
    "num_hidden_layers": NUM_LAYERS,
    "full_attention_interval": INTERVAL,
    "layer_types": ["linear_attention" if layer in LINEAR_LAYERS else "full_attention" for layer in range(NUM_LAYERS)],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 2,
    "linear_num_key_heads": KEY_HEADS,
    "linear_num_value_heads": VALUE_HEADS,
    "linear_key_head_dim": KEY_SIZE,
    "linear_value_head_dim": VALUE_SIZE,
    "linear_conv_kernel_dim": 4,
}
MODEL_CONFIG = {
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "text_config": _TEXT_CONFIG,
}


@dataclass(frozen=True)
class Lanes:
    by_rank: list[NDArray[np.intp]]  # the word in each lane
    words: NDArray[np.intp]  # those of all ranks, in a row
    firsts: NDArray[np.intp]  # the first lane of each word

    def read(self, lanes: Words) -> Words:
        words = lanes.take(self.firsts, -1)
        if (copies := words.take(self.words, -1)).tobytes() != lanes.tobytes():
            words[(copies != lanes).any(-1)] = TORN
        return words


@cache
def _lanes(segments: tuple[int, ...], num_words: int, num_ranks: int) -> Lanes:
    """Ranks share out each segment. The order of a half's words has no period, so a shifted copy does not fit."""
    order = np.array([lane.bit_count() % (num_words // 2) for lane in range(sum(segments) // 2)])
    halves = np.split(order, np.cumsum(segments[:-1], dtype=int) // 2)
    whole = [np.concatenate([half, half + num_words // 2]) for half in halves]
    by_rank = [np.concatenate([np.split(segment, num_ranks)[rank] for segment in whole]) for rank in range(num_ranks)]
    words = np.concatenate(by_rank)
    return Lanes(by_rank, words, np.unique(words, return_index=True)[1])


class Shard:
    """One rank's pools."""

    def __init__(self, storage: Storage, rows: Any, layout: Layout, num_drafts: int, num_ranks: int) -> None:
        """`rows` is its manager of requests."""
        self.storage = storage
        self.layers, self.ssm_rows = FULL_LAYERS[: layout.kv_layers], num_drafts + 1
        self.table = rows.req_to_token_indexs.numpy()
        self.next_tokens = rows.req_sampling_params_manager.req_to_next_token_ids.numpy()
        self.state_index = np.zeros(len(self.table), np.int32)
        if num_drafts:
            self.state_index = storage.state_index(LINEAR_LAYERS[0]).numpy()
        attention, states = [*map(storage.kv, self.layers)], [*map(storage.state, LINEAR_LAYERS)]
        channels = (2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE) // num_ranks
        width = layout.conv_columns + num_drafts
        self.conv = [_words(conv, "convolution state", len(self.table), channels, width) for conv, _ in states]
        ssm_shape = (len(self.table) * self.ssm_rows, VALUE_HEADS // num_ranks, KEY_SIZE, VALUE_SIZE)
        self.ssm = [_words(ssm, "SSM state", *ssm_shape, is_flat=True) for _, ssm in states]
        kv_shape = (storage.allocator.size + 1, 2 // num_ranks, 2)
        kv = [_words(part, "KV", *kv_shape, is_flat=True) for pair in attention for part in pair]
        self.num_slots, self._row_type = min(map(len, kv)), np.dtype((np.void, kv[0].shape[1] * 4))
        self.kv = [part.view(self._row_type)[:, 0] for part in kv]  # K and V by turns. Whole rows index fastest
        self.poison_slots(slice(None), UNWRITTEN)
        for pool in (*self.conv, *self.ssm):
            pool.fill(UNWRITTEN)

    @cached_property
    def checkpoints(self) -> tuple[Checkpoints, Checkpoints]:
        """Only probes need them, so a tree whose checkpoints have changed still runs."""
        return self.storage.checkpoints()

    def slots(self, row: int, start: int, end: int) -> NDArray[np.int32]:
        if not (0 <= row < len(self.table) and 0 <= start <= end <= self.table.shape[1]):
            raise TargetFault("row-out-of-range", f"the request table has no [{start}, {end}) in a row {row}")
        return self.checked(self.table[row, start:end], f"row {row} of the request table")

    def checked(self, slots: NDArray[Any], owner: str) -> NDArray[np.int32]:
        if len(slots) and not 0 <= slots[slots.argmin()] <= slots[slots.argmax()] < self.num_slots:
            raise TargetFault("slot-out-of-range", f"{owner} names a slot outside the KV pool")
        return slots

    def read_kv(self, slots: NDArray[np.int32]) -> Words:
        """[layer, token, word]. V is K inverted."""
        places = slots.astype(np.intp)
        both = np.concatenate([part[places] for part in self.kv]).view(np.int32)
        both = both.reshape(len(self.layers), 2, len(slots), self._row_type.itemsize // 4)
        keys, values = both[:, 0], both[:, 1]
        if np.count_nonzero(is_torn := keys != ~values):
            keys[is_torn & ~((keys == values) & np.isin(keys, (0, FREED, UNWRITTEN)))] = TORN
        return keys

    def write_kv(self, slots: torch.Tensor, keys: Words) -> None:
        both = np.concatenate([keys, ~keys], 2).view(np.float32).reshape(*keys.shape, 2)
        for layer, rows in zip(self.layers, both, strict=True):
            self.storage.write_kv(layer, slots, torch.from_numpy(rows))

    def poison_slots(self, slots: Any, filler: int = FREED) -> None:
        row = np.full(self._row_type.itemsize // 4, filler, np.int32).view(self._row_type)
        for part in self.kv:
            part[slots] = row

    def poison_state(self, row: int, filler: int = FREED) -> None:
        for conv, ssm in zip(self.conv, self.ssm, strict=True):
            conv[row] = ssm[row * self.ssm_rows : (row + 1) * self.ssm_rows] = filler


class Pools:
    """Those of all the ranks that serve one request, as one."""

    def __init__(self, shards: list[Shard], layout: Layout) -> None:
        self.shards, self._columns = shards, layout.conv_columns
        keys, values = KEY_HEADS * KEY_SIZE, VALUE_HEADS * VALUE_SIZE
        self._conv = _lanes((keys, keys, values), layout.conv_words, len(shards))
        self._ssm = _lanes((shards[0].ssm[0].shape[1] * len(shards),), layout.ssm_words, len(shards))

    def read_kv(self, row: int, start: int, end: int) -> Words:
        parts = [shard.read_kv(shard.slots(row, start, end)) for shard in self.shards]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 2)

    def read_state(self, row: int, is_decode: bool) -> tuple[Words, Words]:
        """[layer, column, word] and [layer, word]. A decode goes on from the last draft that was accepted."""
        windows, matrices = [], []
        for shard in self.shards:
            if not 0 <= (offset := int(shard.state_index[row]) if is_decode else 0) < shard.ssm_rows:
                raise TargetFault("state-index", f"row {row} has the MTP state index {offset}")
            windows.append(np.array([conv[row, :, offset : offset + self._columns].T for conv in shard.conv]))
            matrices.append(np.array([ssm[row * shard.ssm_rows + offset] for ssm in shard.ssm]))
        return self._conv.read(np.concatenate(windows, 2)), self._ssm.read(np.concatenate(matrices, 1))

    def write_state(self, row: int, columns: Words, matrices: Words) -> None:
        """As LightLLM's kernels do: a matrix for each candidate, and a column more for each but the first."""
        count = matrices.shape[1]
        columns = columns[:, 1 - count - self._columns :]
        for shard, conv_words, ssm_words in zip(self.shards, self._conv.by_rank, self._ssm.by_rank, strict=True):
            first = row * shard.ssm_rows
            for conv, window in zip(shard.conv, columns.take(conv_words, -1), strict=True):
                conv[row, :, : len(window)] = window.T
            for ssm, matrix in zip(shard.ssm, matrices.take(ssm_words, -1), strict=True):
                ssm[first : first + count] = matrix


def _words(tensor: torch.Tensor, what: str, *shape: int, is_flat: bool = False) -> Words:
    """A pool may have more rows than are needed."""
    if tensor.shape[1:] != shape[1:] or len(tensor) < shape[0] - 1:
        raise Undrivable(f"a layer's {what} has the shape {tuple(tensor.shape)}, and the witness needs {shape}")
    return (tensor.view(len(tensor), -1) if is_flat else tensor).view(torch.int32).numpy()
