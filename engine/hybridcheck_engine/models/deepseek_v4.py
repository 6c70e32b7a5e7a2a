"""DeepSeek-V4 over paged memory. It runs in float64, because in float32 FP8 rounding and top-k would flip."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, float64, int32
from torch.nn import functional

from hybridcheck_engine.kinds.rows import SequenceRows
from hybridcheck_engine.models import Output, RowStep
from hybridcheck_kernels.fp8 import Format
from hybridcheck_reference.config import DeepseekV4Config
from hybridcheck_reference.weights.deepseek_v4 import V4Shape, v4_shape, v4_weights


class Batch(NamedTuple):
    """One request, as the kernels take it."""

    starts: Tensor
    lengths: Tensor
    counting: Tensor  # 0, 1, 2, ... for every position

    def table(self, num_rows: int, first: int = 0) -> Tensor:
        """For rows that were read back in order, from position or entry `first` on."""
        return self.counting[None, :num_rows].roll(first, 1) if first else self.counting[None, :num_rows]


def frequencies(shape: V4Shape, is_compressed: bool) -> Tensor:
    """Layers with a compressor use YaRN, which slows the pairs that turn few times within the original length."""
    pairs = torch.arange(shape.rotary_dim // 2, dtype=float64)
    if not is_compressed:
        return torch.pow(shape.rope_theta, -pairs / len(pairs))
    fast, slow = (
        len(pairs) * math.log(shape.yarn_original_length / (math.tau * turns), shape.compress_rope_theta)
        for turns in (shape.yarn_beta_fast, shape.yarn_beta_slow)
    )
    slowed = ((pairs - math.floor(fast)) / (math.ceil(slow) - math.floor(fast))).clamp(0, 1)
    return torch.pow(shape.compress_rope_theta, -pairs / len(pairs)) * (1 - slowed + slowed / shape.yarn_factor)


class PagedDeepseekV4:
    def __init__(self, config: DeepseekV4Config, device: torch.device) -> None:
        self.shape = s = v4_shape(config)
        self.weights = {name: torch.tensor(w, dtype=float64, device=device) for name, w in v4_weights(s).items()}
        self._row_format, self._key_format = Format(s.fp8_dim, s.rotary_dim, s.fp8_block), Format(s.index_dim, 0, None)
        self._frequencies = {ratio: frequencies(s, ratio > 0).to(device) for ratio in s.ratios}
        signs = [[(-1) ** (i & j).bit_count() for j in range(s.index_dim)] for i in range(s.index_dim)]
        self._hadamard = torch.tensor(signs, dtype=float64, device=device) / math.sqrt(s.index_dim)

    @torch.inference_mode()
    def forward(self, step: RowStep[SequenceRows]) -> Output:
        step = step._replace(tokens=torch.as_tensor(step.tokens, device=self._hadamard.device))
        end, index_of = step.start + len(step.tokens), step.tokens.new_tensor
        batch = Batch(index_of([0, len(step.tokens)]), index_of([end]), torch.arange(end, device=step.tokens.device))
        streams = self.weights["model.embed_tokens.weight"][step.tokens, None].expand(-1, self.shape.streams, -1)
        for index in range(len(self.shape.ratios)):
            layer = f"model.layers.{index}"
            x, carried, gain = self._split_streams(streams, f"{layer}.attn_hc.")
            attended = self._attend(self._norm(x, f"{layer}.input_layernorm"), index, step, batch)
            streams = carried + gain * attended[:, None]
            x, carried, gain = self._split_streams(streams, f"{layer}.ffn_hc.")
            streams = carried + gain * self._experts(self._norm(x, f"{layer}.post_attention_layernorm"), layer)[:, None]

        streams = streams[-step.num_candidates :]
        x = self._collapse(streams, self._stream_gates(streams, "model.hc_head.hc_")[0])
        logits = self._linear(self._norm(x, "model.norm"), "lm_head")
        return Output(logits.view(int32), logits.argmax(1).tolist())

    def _attend(self, x: Tensor, index: int, step: RowStep[SequenceRows], batch: Batch) -> Tensor:
        s, name, ratio = self.shape, f"model.layers.{index}.self_attn", self.shape.ratios[index]
        start, end = step.start, step.start + len(x)
        positions = batch.counting[start:]
        cos, sin = self._turn(positions, ratio)
        latent = self._norm(self._linear(x, f"{name}.q_a_proj"), f"{name}.q_a_norm")
        query = self._rope(self._rms(self._linear(latent, f"{name}.q_b_proj").view(len(x), s.heads, -1)), cos, sin)
        row = self._rope(self._norm(self._linear(x, f"{name}.kv_proj"), f"{name}.kv_norm"), cos[:, 0], sin[:, 0])
        step.rows.store("window", index, start, self._row_format, row)

        first = max(0, start - s.window + 1)
        window = step.rows.load("window", index, first, end, self._row_format)
        entries, chosen = window[:0], positions[:, None][:, :0]
        if ratio == s.c4_ratio:
            entries = self._compress(x, index, "c4", f"{name}.compressor", step, batch)
            chosen = self._choose(x, latent, index, (cos, sin), step, batch)
        elif ratio:
            entries = self._compress(x, index, "c128", f"{name}.compressor", step, batch)
            every = batch.table(len(entries))
            chosen = every.where(every < (positions[:, None] + 1) // ratio, -1)
        attended = step.rows.ops.sparse_attention(
            query,
            batch.starts,
            batch.lengths,
            batch.table(len(window), first),
            window,
            batch.table(len(entries)),
            entries,
            chosen,
            self.weights[f"{name}.sinks"],
            s.window,
        )

        groups = self._rope(attended, cos, -sin).view(len(x), s.output_groups, -1)
        down = self.weights[f"{name}.o_a_proj.weight"].view(s.output_groups, s.output_rank, -1)
        return self._linear(torch.einsum("tgi,gri->tgr", groups, down).flatten(1), f"{name}.o_b_proj")

    def _compress(
        self, x: Tensor, index: int, component: str, name: str, step: RowStep[SequenceRows], batch: Batch
    ) -> Tensor:
        """Stores the entries that the new tokens complete, and returns all entries as they are read back."""
        ratio, ring, overlaps = self.shape.ratios[index], f"{component}_ring", component != "c128"
        layer = self.shape.ratios[:index].count(ratio)
        form, layers = self._key_format if component == "key" else self._row_format, slice(layer, layer + 1)
        raw = torch.cat([self._linear(x, f"{name}.kv_proj"), self._linear(x, f"{name}.gate_proj")], dim=1)
        first, last = step.start // ratio, (step.start + len(x)) // ratio
        if last > first:
            start = max(0, first - overlaps) * ratio
            earlier = step.rows.read(ring, start, step.start, layers)[0].view(float64)
            table, bias = batch.table(len(earlier), start), self.weights[f"{name}.position_bias"]
            pooled = step.rows.ops.compress(raw, batch.starts, batch.lengths, table, earlier, bias, overlaps)
            pooled = self._norm(pooled[ratio - 1 - step.start % ratio :: ratio], f"{name}.kv_norm")
            cos, sin = self._turn(batch.counting[first * ratio : last * ratio : ratio], ratio)
            entries = self._rope(pooled, cos[:, 0], sin[:, 0])
            step.rows.store(component, layer, first, form, entries @ self._hadamard if component == "key" else entries)
        step.rows.write(ring, step.start, raw.view(int32)[None], layers)
        return step.rows.load(component, layer, 0, last, form)

    def _choose(
        self,
        x: Tensor,
        latent: Tensor,
        index: int,
        turn: tuple[Tensor, Tensor],
        step: RowStep[SequenceRows],
        batch: Batch,
    ) -> Tensor:
        """[token, rank]: the indexer's best entries."""
        s, name = self.shape, f"model.layers.{index}.self_attn.compressor.indexer"
        keys = self._compress(x, index, "key", name, step, batch)
        query = self._linear(latent, f"{name}.q_b_proj").view(len(x), s.index_heads, -1)
        query = self._rope(query, *turn) @ self._hadamard
        # The scores' positive constant factors cannot change their order.
        head_weights = self._linear(x, f"{name}.scorer.weights_proj")
        return step.rows.ops.choose_entries(
            query, head_weights, batch.starts, batch.lengths, batch.table(len(keys)), keys, s.c4_ratio, s.index_topk
        )

    def _experts(self, x: Tensor, layer: str) -> Tensor:
        """Every expert runs, since there are few, and those not chosen get no weight."""
        s, w, name = self.shape, self.weights, f"{layer}.mlp"
        scores = self._linear(x, f"{name}.gate").logaddexp(x.new_zeros(())).sqrt()
        chosen = (scores + w[f"{name}.gate.e_score_correction_bias"]).topk(s.active_experts).indices
        share = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        share *= s.routed_scale / share.sum(1, keepdim=True)
        routed = self._swiglu(*(x @ w[f"{name}.experts.gate_up_proj"].mT).chunk(2, dim=2))
        shared = self._swiglu(*(self._linear(x, f"{name}.shared_experts.{part}_proj") for part in ("gate", "up")))
        output = (routed * share.T[..., None] @ w[f"{name}.experts.down_proj"].mT).sum(0)
        return output + self._linear(shared, f"{name}.shared_experts.down_proj")

    def _split_streams(self, streams: Tensor, prefix: str) -> tuple[Tensor, Tensor, Tensor]:
        """A sublayer's input, what the streams carry past it, and each stream's share of its output."""
        count, eps = self.shape.streams, self.shape.stream_eps
        read, write, blend = self._stream_gates(streams, prefix)
        blend = blend.view(-1, count, count).softmax(2) + eps
        for axis in ([2, 1] * self.shape.sinkhorn_iterations)[1:]:
            blend = blend / (blend.sum(axis, keepdim=True) + eps)
        return self._collapse(streams, read), blend.mT @ streams, 2 * write.sigmoid()[..., None]

    def _stream_gates(self, streams: Tensor, prefix: str) -> list[Tensor]:
        count, scales = self.shape.streams, self.weights[f"{prefix}scale"]
        sizes = [count, count, count * count][: len(scales)]
        parts = (self._rms(streams.flatten(1)) @ self.weights[f"{prefix}fn"].T).split_with_sizes(sizes, dim=1)
        bases = self.weights[f"{prefix}base"].split_with_sizes(sizes)
        return [base.addcmul(part, scale) for base, part, scale in zip(bases, parts, scales, strict=True)]

    def _collapse(self, streams: Tensor, gate: Tensor) -> Tensor:
        return ((gate.sigmoid() + self.shape.stream_eps)[:, None] @ streams)[:, 0]

    def _swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        limit = self.shape.swiglu_limit
        return functional.silu(gate.clamp_max(limit)) * up.clamp(-limit, limit)

    def _turn(self, positions: Tensor, ratio: int) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [position, 1, pair]."""
        angles = positions[:, None, None] * self._frequencies[ratio]
        return angles.cos(), angles.sin()

    def _rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first = x.shape[-1] - self.shape.rotary_dim
        rest, even, odd = x[..., :first], x[..., first::2], x[..., first + 1 :: 2]
        return torch.cat([rest, torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)], -1)

    def _rms(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=self.shape.eps)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return self._rms(x) * self.weights[f"{name}.weight"]

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"])
