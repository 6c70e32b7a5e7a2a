"""The DeepSeek-V4 witness over paged memory."""

import numpy as np

from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.models import Output, Rows, RowStep
from hybridcheck_engine.models.witness import prefix_sums, sample
from hybridcheck_kernels.witness import Words, mix, namespace, ordinals
from hybridcheck_reference.config import Compressed
from hybridcheck_reference.weights.witness import v4_witness_weights


class PagedV4Witness:
    def __init__(self, config: Compressed, hardware: Hardware) -> None:
        fine, coarse = config.compress_ratios
        self._window, self._ratios = config.sliding_window, {"c4": fine, "key": fine, "c128": coarse}
        self._hardware = hardware
        self._weights = {  # [layer, 1, word]
            name: hardware.constant(words.view(np.int32))[..., None, :] for name, words in v4_witness_weights().items()
        }
        self._places: dict[str, Words] = {}  # what each row's place adds to a read, [layer, row, word]
        self._input_scales = self._weights["input_scale"][0]

    def forward(self, step: RowStep[Rows]) -> Output:
        rows, start, end = step.rows, step.start, step.start + len(step.tokens)
        prefix = prefix_sums(self._hardware.words(step.tokens), start, self._input_scales)
        if start:
            prefix += rows.read_words("window", start - 1, start)[0, :, :1]
        rows.write_words("window", start, self._project("window", prefix))
        for name in self._ratios:
            self._compress(name, step, self._project(f"{name}_ring", prefix))

        # Each candidate sums its own rows of every component. They are mixed all at once, as one flat array.
        stops = range(end - step.num_candidates + 1, end + 1)
        first = max(0, stops[0] - self._window)
        window = self._placed("window", first, rows.read_words("window", first, end))
        entries = [
            (self._placed(name, 0, rows.read_words(name, 0, end // ratio)), ratio)
            for name, ratio in self._ratios.items()
            if end >= ratio
        ]
        xp, outputs = namespace(prefix), []
        for stop in stops:
            visible = [
                window[:, : stop - first][:, -self._window :],
                *(part[:, : stop // ratio] for part, ratio in entries),
            ]
            outputs.append(mix(xp.concatenate([part.reshape(1, -1) for part in visible], 1)).sum(1, dtype=prefix.dtype))
        return sample(xp.concatenate(outputs))

    def _compress(self, name: str, step: RowStep[Rows], raw: Words) -> None:
        """Writes the entries that the new raw rows complete. The ring is read before they overwrite it."""
        ring, ratio, overlaps = f"{name}_ring", self._ratios[name], name != "c128"
        first, last = step.start // ratio, (step.start + len(step.tokens)) // ratio
        if last > first:
            start, pooled = max(0, first - overlaps) * ratio, raw
            if start < step.start:
                pooled = namespace(raw).concatenate([step.rows.read_words(ring, start, step.start), raw], 1)
            read = mix(self._placed(ring, start, pooled[:, : last * ratio - start]))
            groups = read.reshape(len(raw), -1, ratio, 1 + overlaps, raw.shape[2] >> overlaps).sum(
                (2, 4), dtype=raw.dtype
            )
            if overlaps:
                groups[:, 1:, 1] += groups[:, :-1, 0]
            step.rows.write_words(name, first, self._project(name, mix(groups[:, first - last :, -1:])))
        step.rows.write_words(ring, step.start, raw)

    def _project(self, name: str, x: Words) -> Words:
        return self._weights[f"{name}_bias"] + x * self._weights[f"{name}_scale"]

    def _placed(self, name: str, first: int, rows: Words) -> Words:
        """A read depends on where each row was found."""
        end = first + rows.shape[1]
        if name not in self._places or self._places[name].shape[1] < end:
            self._places[name] = ordinals(0, 2 * end + 256, rows) * self._weights[f"{name}_read"]
        return rows + self._places[name][:, first:end]
