"""Where the witness's words lie in vLLM's blocks."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybridcheck.drivers.vllm.layout import Layer, Layout
from hybridcheck.session.witness import Components

Words = NDArray[np.int32]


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
        self.components: dict[str, tuple[Layer, Words, int]] = {}  # each with the tokens that one row stands for
        strides = {each.name: self._stride(each) for each in layout.config.family.components}
        for layer in layout.attending:
            offset = 0
            for name in layer.components:
                depth, width = layout.shapes[name]
                self.components[name] = (
                    layer,
                    arrays[layer.name][0][..., offset : offset + depth * width],
                    strides[name],
                )
                offset += depth * width

    def fill(self, blocks: Any, filler: int) -> None:
        for array in (array for arrays in self.arrays.values() for array in arrays):
            array[blocks] = filler

    def page(self, layer: Layer, block: int) -> Words:
        arrays = self.arrays[layer.name]
        if not layer.is_recurrent:
            return arrays[0][block, :, : self.layout.row_words(layer)].flatten()
        return np.concatenate([arrays[0][block, : self.layout.witness.conv_columns].ravel(), arrays[1][block].ravel()])

    def written(self, layer: Layer, block: int) -> list[Words]:
        """Views of the words that a whole block is sure to have. Only some rows of a compressor's ring are written."""
        arrays = self.arrays[layer.name]
        if layer.is_recurrent:
            return [arrays[0][block, : self.layout.witness.conv_columns], arrays[1][block]]
        parts = (self.components[name] for name in layer.components if not name.endswith("_ring"))
        return [array[block, stride - 1 :: stride] for _, array, stride in parts]

    def read_state(self, places: list[Place | None]) -> tuple[Words, Words]:
        """From each recurrent layer in turn, as [layer, column, word] and [layer, word] of the witness."""
        witness, convs, ssms = self.layout.witness, [], []
        for layer, place in zip(self.layout.recurrent, places, strict=True):
            (conv, ssm), (block, column, ssm_block) = self.arrays[layer.name], place or (0, 0, 0)
            convs.append(conv[block, column : column + witness.conv_columns] * bool(place))
            ssms.append(ssm[ssm_block, 0] * bool(place))
        conv = np.concatenate(convs, 1).reshape(witness.conv_columns, -1, witness.conv_words).swapaxes(0, 1)
        return conv, np.concatenate(ssms).reshape(-1, witness.ssm_words)

    def write_state(self, index: int, place: Place, conv: Words, ssm: Words) -> None:
        """That recurrent layer's share of the witness's."""
        convs, ssms = self.arrays[self.layout.recurrent[index].name]
        count, columns = len(conv) // len(self.layout.recurrent), conv.shape[1]
        share = slice(index * count, (index + 1) * count)
        rows = conv[share].swapaxes(0, 1).reshape(columns, -1)
        convs[place.conv_block, place.conv_column : place.conv_column + columns] = rows
        ssms[place.ssm_block, 0] = ssm[share].ravel()

    def _stride(self, component: Any) -> int:
        return int(self.layout.config.compress_ratios[component.level]) if component.kind == "compressed" else 1


@dataclass
class Row:
    """One request's part of a step. As the kernels do, it reads through its tables and writes where the batch says."""

    memory: Memory
    rid: str
    start: int
    inputs: Any
    num_candidates: int
    tables: dict[str, Any]  # by layer, as are the slots
    slots: dict[str, Any]
    states: list[StatePlan]
    # What the witness made of it: a token and a word for each candidate, and how many of those are not rejected drafts.
    tokens: list[int] = field(default_factory=list)
    logits: Any = None
    num_kept: int = 1

    @property
    def end(self) -> int:
        return self.start + len(self.inputs) - self.num_candidates + self.num_kept

    def read_words(self, name: str, start: int, end: int) -> Words:
        layer, array, stride = self.memory.components[name]
        columns, offsets = np.divmod(np.arange((start + 1) * stride - 1, end * stride, stride), layer.block_tokens)
        rows: Words = array[self.tables[layer.name][columns], offsets]
        return rows.reshape(-1, *self.memory.layout.shapes[name]).swapaxes(0, 1)

    def write_words(self, name: str, start: int, rows: Any) -> None:
        layer, array, stride = self.memory.components[name]
        slots = self.slots[layer.name][(start + 1) * stride - 1 - self.start :: stride][: rows.shape[1]]
        rows = rows.swapaxes(0, 1).reshape(len(slots), -1)
        if slots.min() < 0:  # padding
            slots, rows = slots[slots >= 0], rows[slots >= 0]
        array[np.divmod(slots, layer.block_tokens)] = rows

    def cells(self, start: int, end: int) -> Components:
        """With the state that it begins from, if `end` is its start."""
        config, cells = self.memory.layout.config, {}
        for each in config.family.components:
            if each.kind != "recurrent" and (span := config.live_rows(each, start, end)):
                cells[each.name] = self.read_words(each.name, span.start, span.stop).swapaxes(0, 1)
        if self.states:
            places = [plan.keeps[end - self.start] if end > self.start else plan.source for plan in self.states]
            conv, ssm = self.memory.read_state(places)
            cells |= {"conv": conv.swapaxes(0, 1), "ssm": ssm[None]}
        return cells
