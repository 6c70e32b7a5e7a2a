"""The witness as vLLM's cache layers, and how many blocks they need."""

from dataclasses import dataclass
from math import gcd, lcm
from typing import Any

from hybridcheck_reference.weights.witness import V4_WITNESS_LAYOUT, witness_layout

WORD_BYTES = 4
RING_BLOCK_TOKENS = 8  # of the C128 compressor's state


@dataclass(frozen=True)
class Layer:
    """Each has a row of words for each token, unless it is recurrent. A compressed entry is in its last token's."""

    name: str
    block_tokens: int
    window: int = 0
    components: tuple[str, ...] = ()

    @property
    def is_recurrent(self) -> bool:
        return not self.components

    @property
    def page_kind(self) -> str:
        if self.is_recurrent:
            return "linear_att_state"
        if not self.window:
            return "kv"
        return "swa" if self.components == ("window",) else self.components[0]


class Layout:
    def __init__(self, config: Any) -> None:
        self.config, self.witness, block = config, witness_layout(config), config.block_size
        kinds: list[tuple[int, int, tuple[str, ...]]] = [(block, 0, ("kv",))]
        self.shapes = dict.fromkeys(("kv", "window"), (self.witness.kv_layers, self.witness.kv_words))
        if config.family.is_compressed:
            fine, coarse = config.compress_ratios
            kinds = [
                (block, 0, ("c4", "key", "c128")),
                (fine, 2 * fine, ("c4_ring", "key_ring")),
                (gcd(coarse, RING_BLOCK_TOKENS) if coarse > RING_BLOCK_TOKENS else coarse, coarse, ("c128_ring",)),
            ]
            self.shapes = {name: (rows.layers, rows.words) for name, rows in V4_WITNESS_LAYOUT.items()}
        if config.windowed:
            kinds.append((config.window_block_size or block, config.sliding_window, ("window",)))
        kinds += [(block, 0, ())] * (config.num_mamba_groups if config.recurrent else 0)
        self.layers = [Layer(f"layers.{index}.mixer", *kind) for index, kind in enumerate(kinds)]
        self.attending = [layer for layer in self.layers if not layer.is_recurrent]
        self.recurrent = [layer for layer in self.layers if layer.is_recurrent]
        self.shortest_block_tokens = min(layer.block_tokens for layer in self.layers)

        # vLLM's groups share one pool, so all pages have one size. A row's halves, K and V, each have an even width.
        share = self.witness.linear_layers // max(1, len(self.recurrent))
        self.conv_words, self.ssm_words = share * self.witness.conv_words, share * self.witness.ssm_words
        self.conv_columns = self.witness.conv_columns + config.mtp_step
        self.conv_width = max(3, self.conv_words | 1)  # NIXL splits it into two keys, and a value of one word
        needs = [layer.block_tokens * self.row_words(layer) for layer in self.attending]
        if config.recurrent:
            needs.append(self.conv_columns * self.conv_width + self.ssm_words)
        unit = 4 * lcm(*(layer.block_tokens for layer in self.layers))
        self.page_words = _up(max(needs), unit) * unit

    def head_size(self, layer: Layer) -> int:
        return self.page_words // layer.block_tokens // 2

    def row_words(self, layer: Layer) -> int:
        return sum(self.shapes[name][0] * self.shapes[name][1] for name in layer.components)

    def num_blocks(self, longest: int) -> int:
        """The null block, what the longest request needs at once, and what the rest of `device_tokens` can leave."""
        config = self.config
        if config.num_gpu_blocks_override:
            return int(config.num_gpu_blocks_override)
        spare, total = self.spare_tokens(longest), 1
        for layer in self.layers:
            if layer.is_recurrent:  # two live states, the drafts', a checkpoint and a copy
                total += 4 + config.mtp_step + _up(spare, layer.block_tokens) * _up(4 + config.mtp_step, 2)
            else:
                in_flight = config.chunked_prefill_size * (1 + config.overlap_schedule)
                span = min(longest, layer.window + in_flight) if layer.window else longest
                total += 1 + _up(span + 2 * config.mtp_step, layer.block_tokens) + _up(spare, layer.block_tokens)
        return total

    def spare_tokens(self, longest: int) -> int:
        return 0 if self.config.num_gpu_blocks_override else max(0, int(self.config.device_tokens) - longest)

    @property
    def host_chunks(self) -> int:
        """A host page is a chunk of the full group, with what the other groups have for the same tokens."""
        return int(self.config.host_pages * sum(self.config.block_size // each.block_tokens for each in self.layers))


def _up(amount: int, unit: int) -> int:
    return -(-amount // unit)
