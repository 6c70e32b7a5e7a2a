"""Where the witness's words lie in vLLM's blocks.

Where a row is wider than the witness needs, its words are repeated to its end, so that a copy which loses any byte of a
page is seen. A row whose repeats disagree reads as torn.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hybridcheck.session import Row, State, Words, current_rank, stride_of
from hybridcheck_reference.config import TORN

from .layout import Layer, Layout


class Place(NamedTuple):
    """Of a recurrent state. After drafts its two parts lie in different blocks."""

    conv_block: int
    conv_column: int
    ssm_block: int


class StatePlan(NamedTuple):
    """What one recurrent layer is told to do for a request."""

    source: Place | None  # or it starts from zeros
    keeps: dict[int, Place]  # by the number of the step's tokens that each has taken in


class Memory:
    def __init__(self, layout: Layout, arrays: dict[str, tuple[Words, ...]]) -> None:
        """By layer: [block, token, word], or the conv state and the SSM's, each [block, row, word]."""
        self.layout, self.arrays = layout, arrays
        self.sign = -1 if current_rank() else 1  # each rank has all the words, and no copy may take another's for them
        self.components: dict[str, tuple[Layer, Words]] = {}
        for layer in layout.attending:
            offset = 0
            for name in layer.components:
                end = None if name == layer.components[-1] else offset + int(np.prod(layout.shapes[name]))
                self.components[name], offset = (layer, arrays[layer.name][0][..., offset:end]), end or 0

    def fill(self, blocks: Any, filler: int) -> None:
        for array in (array for arrays in self.arrays.values() for array in arrays):
            array[blocks] = filler * self.sign

    def blocks_at(self, address: int, size: int) -> set[int]:
        """Those that the bytes lie in."""
        blocks = set[int]()
        for array, *_ in self.arrays.values():
            offset, stride = address - array.ctypes.data, array.strides[0]
            if 0 <= offset < len(array) * stride:
                blocks.update(range(offset // stride, (offset + size - 1) // stride + 1))
        return blocks

    def page(self, layer: Layer, block: int) -> Words:
        layout, arrays = self.layout, self.arrays[layer.name]
        if not layer.is_recurrent:
            return arrays[0][block, :, : layout.row_words(layer)].flatten()
        conv = arrays[0][block, : layout.witness.conv_columns, : layout.conv_words]
        return np.concatenate([conv.ravel(), arrays[1][block].ravel()])

    def written(self, layer: Layer, block: int) -> list[Words]:
        """Views of the words that a whole block is sure to have. Only some rows of a compressor's ring are written."""
        arrays = self.arrays[layer.name]
        if layer.is_recurrent:
            return [arrays[0][block, : self.layout.witness.conv_columns], arrays[1][block]]
        strides = {name: stride_of(self.layout.config, name) for name in layer.components if not name.endswith("_ring")}
        return [self.components[name][1][block, stride - 1 :: stride] for name, stride in strides.items()]

    def read_state(self, places: list[Place | None]) -> State:
        """From each recurrent layer in turn."""
        witness, convs, ssms = self.layout.witness, [], []
        for layer, place in zip(self.layout.recurrent, places, strict=True):
            (conv, ssm), (block, column, ssm_block) = self.arrays[layer.name], place or (0, 0, 0)
            columns, state = conv[block, column : column + witness.conv_columns], ssm[ssm_block, 0]
            if not place:
                columns, state = np.zeros_like(columns), np.zeros_like(state)
            convs.append(_narrowed(columns * self.sign, self.layout.conv_words))
            ssms.append(state * self.sign)
        conv = np.concatenate(convs, 1).reshape(witness.conv_columns, -1, witness.conv_words).swapaxes(0, 1)
        return conv, np.concatenate(ssms).reshape(-1, witness.ssm_words)

    def write_state(self, index: int, place: Place, conv: Words, ssm: Words) -> None:
        """That recurrent layer's share of the witness's."""
        convs, ssms = self.arrays[self.layout.recurrent[index].name]
        count, columns = len(conv) // len(self.layout.recurrent), conv.shape[1]
        share = slice(index * count, (index + 1) * count)
        rows = _widened(conv[share].swapaxes(0, 1).reshape(columns, -1), convs.shape[2])
        convs[place.conv_block, place.conv_column : place.conv_column + columns] = rows * self.sign
        ssms[place.ssm_block, 0] = ssm[share].ravel() * self.sign


class BatchRow(Row):
    def __init__(self, memory: Memory, index: int, start: int, inputs: Any, by_layer: dict[str, Any]) -> None:
        """`by_layer` has an attending layer's table and new slots, and a recurrent layer's `StatePlan`."""
        layout = memory.layout
        # Only a probe can tell drafts from the end of a prompt.
        super().__init__(layout.config, start, inputs, min(len(inputs), 1 + layout.config.mtp_step))
        self.memory, self.index = memory, index  # in the batch
        self.tables = {layer.name: by_layer[layer.name][0] for layer in layout.attending}
        self.slots = {layer.name: by_layer[layer.name][1] for layer in layout.attending}
        self.states: list[StatePlan] = [by_layer[layer.name] for layer in layout.recurrent]
        self.tracked: Any = None
        self.is_resumed = False

    def read(self, component: str, positions: Any) -> Words:
        (layer, array), (depth, width) = self.memory.components[component], self.memory.layout.shapes[component]
        columns, offsets = np.divmod(positions, layer.block_tokens)
        rows = _narrowed(array[self.tables[layer.name][columns], offsets] * self.memory.sign, depth * width)
        return rows.reshape(-1, depth, width).swapaxes(0, 1)

    def write(self, component: str, positions: Any, rows: Words) -> None:
        layer, array = self.memory.components[component]
        slots = self.slots[layer.name][positions - self.start]
        rows = _widened(rows.swapaxes(0, 1).reshape(len(slots), -1), array.shape[2])
        if slots.min() < 0:  # padding
            slots, rows = slots[slots >= 0], rows[slots >= 0]
        array[np.divmod(slots, layer.block_tokens)] = rows * self.memory.sign

    def state_at(self, end: int) -> State | None:
        """The one that it begins from, or one that it has kept."""
        taken, places = end - self.start, [plan.source for plan in self.states]
        if taken:  # a layer that was not told of the drafts has only the state after them all
            places = [plan.keeps.get(taken, plan.keeps[len(self.inputs)]) for plan in self.states]
        return self.memory.read_state(places) if places else None

    def written_blocks(self) -> set[int]:
        layers = self.memory.layout.attending
        blocks = {slot // each.block_tokens for each in layers for slot in self.slots[each.name].tolist()}
        return blocks | {place.ssm_block for plan in self.states for place in plan.keeps.values()}

    def spans(self) -> Iterator[tuple[int, int]]:
        """The address and the size of what it writes."""
        layout, arrays = self.memory.layout, self.memory.arrays
        for layer in layout.attending:
            [array], slots = arrays[layer.name], self.slots[layer.name]
            for slot in slots[slots >= 0].tolist():
                yield (row := array[divmod(slot, layer.block_tokens)]).ctypes.data, row.nbytes
        for layer, plan in zip(layout.recurrent, self.states, strict=True):
            for place in plan.keeps.values():
                yield (ssm := arrays[layer.name][1][place.ssm_block]).ctypes.data, ssm.nbytes


def _widened(rows: Words, width: int) -> Words:
    return rows if rows.shape[1] == width else rows.take(_repeats(rows.shape[1], width), 1)


def _narrowed(rows: Words, width: int) -> Words:
    own = rows[:, :width]
    if rows.shape[1] > width and (is_torn := rows[:, width:] != rows[:, :-width]).any():
        own[is_torn.any(1)] = TORN
    return own


@cache
def _repeats(period: int, width: int) -> Any:
    return np.arange(width) % period
