"""The DeepSeek-V4 witness over paged memory."""

import numpy as np
import torch
from torch import Tensor, int32

from hybridcheck_engine.models import Output, Rows, RowStep
from hybridcheck_engine.models.witness import prefix_sums, sample
from hybridcheck_kernels.witness import mix
from hybridcheck_reference.config import DeepseekV4Config
from hybridcheck_reference.weights.witness import v4_witness_weights


class PagedV4Witness:
    def __init__(self, config: DeepseekV4Config, device: torch.device) -> None:
        fine, coarse = config.compress_ratios
        self._window, self._ratios = config.sliding_window, {"c4": fine, "key": fine, "c128": coarse}
        self._weights = {  # [layer, 1, word]
            name: torch.tensor(words.view(np.int32), device=device).unsqueeze(-2)
            for name, words in v4_witness_weights().items()
        }
        self._input_scales = tuple(self._weights["input_scale"][0])

    def forward(self, step: RowStep[Rows]) -> Output:
        rows, start, end = step.rows, step.start, step.start + len(step.tokens)
        prefix = prefix_sums(step.tokens, start, *self._input_scales)
        if start:
            prefix += rows.read("window", start - 1, start)[0, 0, 0]
        rows.write("window", start, self._project("window", prefix))
        for name in self._ratios:
            self._compress(name, step, self._project(f"{name}_ring", prefix))

        def terms(name: str, first: int, last: int) -> Tensor:
            return self._read(name, first, rows.read(name, first, last)).sum((0, 2), dtype=int32)

        first = max(0, end - step.num_candidates + 1 - self._window)
        window = terms("window", first, end)
        entries = [(terms(name, 0, end // ratio), ratio) for name, ratio in self._ratios.items() if end >= ratio]
        outputs = []
        for stop in range(end - step.num_candidates + 1, end + 1):
            visible = [window[: stop - first][-self._window :], *(part[: stop // ratio] for part, ratio in entries)]
            outputs.append(torch.cat(visible).sum(dtype=int32))
        return sample(torch.stack(outputs))

    def _compress(self, name: str, step: RowStep[Rows], raw: Tensor) -> None:
        """Writes the entries that the new raw rows complete. The ring is read before they overwrite it."""
        ring, ratio, overlaps = f"{name}_ring", self._ratios[name], name != "c128"
        first, last = step.start // ratio, (step.start + len(step.tokens)) // ratio
        if last > first:
            start = max(0, first - overlaps) * ratio
            pooled = torch.cat([step.rows.read(ring, start, step.start), raw], dim=1)[:, : last * ratio - start]
            halves = self._read(ring, start, pooled).view(len(raw), -1, ratio, 1 + overlaps, raw.shape[2] >> overlaps)
            groups = halves.sum((2, 4), dtype=int32)
            if overlaps:
                groups[:, 1:, 1] += groups[:, :-1, 0]
            step.rows.write(name, first, self._project(name, mix(groups[:, first - last :, -1:])))
        step.rows.write(ring, step.start, raw)

    def _project(self, name: str, x: Tensor) -> Tensor:
        return torch.addcmul(self._weights[f"{name}_bias"], x, self._weights[f"{name}_scale"])

    def _read(self, name: str, first: int, rows: Tensor) -> Tensor:
        ordinal = torch.arange(first + 1, first + 1 + rows.shape[1], dtype=int32, device=rows.device)
        return mix(torch.addcmul(rows, ordinal.unsqueeze(1), self._weights[f"{name}_read"]))
