"""The shapes of stored state, and the words that stand in memory which holds none."""

from dataclasses import dataclass

# Poison, as 32-bit words. Both are NaN in float32 and in bfloat16.
UNWRITTEN = 0x7FFF7FFF
FREED = 0x7FFE7FFE
TORN = 0x7FFD7FFD  # stands for a row of which only some bytes changed, where an adapter cannot return the bytes


@dataclass(frozen=True)
class Layout:
    """How much state a model keeps, per layer, in 32-bit words."""

    kv_layers: int
    kv_words: int
    linear_layers: int = 0
    conv_columns: int = 0
    conv_words: int = 0
    ssm_words: int = 0
    rotary_words: int = 0  # in MLA, the last of a row's words; the rest are the latent
    conv_arrays: tuple[int, ...] = ()  # how `conv_words` is shared out, where there is more than one array
    sliding_window: int = 0  # of as many layers again as have KV, with rows of the same size


@dataclass(frozen=True)
class RowShape:
    """One sort of row that DeepSeek-V4 stores. A row is its data and then its block scales, in 32-bit words."""

    layers: int
    data_words: int
    scale_words: int = 0

    @property
    def words(self) -> int:
        return self.data_words + self.scale_words
