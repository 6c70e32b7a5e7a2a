"""Qwen3.5 over paged memory."""

import torch
from torch import Tensor, float32
from torch.nn import functional

from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.models.decoder import Decoder
from hybridcheck_engine.ragged import Ragged
from hybridcheck_reference.config import Config
from hybridcheck_reference.weights.qwen import qwen_shape, qwen_weights


class PagedQwen(Decoder):
    def __init__(self, config: Config, kv: Tensor, live: LinearState | None, hardware: Hardware) -> None:
        self.shape = shape = qwen_shape(config)
        super().__init__(shape, len(shape.layer_types), qwen_weights(shape), kv, hardware)
        self._live, self._ssm_dtype = live, getattr(torch, config.ssm_dtype)

    def _mix_tokens(self, x: Tensor, index: int, batch: Ragged) -> Tensor:
        layer, types = f"model.layers.{index}", self.shape.layer_types
        like_index = types[:index].count(types[index])
        if types[index] == "full_attention":
            return self._attend(x, f"{layer}.self_attn", self._kv[like_index], batch)
        return self._scan(x, f"{layer}.linear_attn", like_index, batch)

    def _attend(self, x: Tensor, name: str, rows: Tensor, batch: Ragged) -> Tensor:
        count, head_dim = len(x), self.shape.head_dim
        angles = (batch.positions[:, None, None] * self._frequencies).repeat(1, 1, 2)
        turn = angles.cos().float(), angles.sin().float()

        query, gate = self._linear(x, f"{name}.q_proj").view(count, -1, 2, head_dim).unbind(2)
        query = self._rope(self._norm(query, f"{name}.q_norm"), *turn)
        key = self._rope(
            self._norm(self._linear(x, f"{name}.k_proj").view(count, -1, head_dim), f"{name}.k_norm"), *turn
        )
        rows.index_copy_(0, batch.new_slots, torch.cat([key.flatten(1), self._linear(x, f"{name}.v_proj")], dim=1))

        keys, values = rows.view(len(rows), 2, -1, head_dim).unbind(1)
        attended = self.ops.paged_attention(
            query, batch.starts, batch.lengths, batch.table, keys, values, head_dim**-0.5
        )
        return self._linear((attended * gate.sigmoid()).flatten(1), f"{name}.o_proj")

    def _scan(self, x: Tensor, name: str, layer: int, batch: Ragged) -> Tensor:
        assert self._live
        s, w, count = self.shape, self.weights, len(x)
        columns, states = self._live.convs[0][layer].view(float32), self._live.ssm[layer].view(self._ssm_dtype)
        new, taps = self._linear(x, f"{name}.in_proj_qkv"), w[f"{name}.conv1d.weight"][:, 0]
        convolved = self.ops.causal_conv(new, batch.starts, columns, batch.conv_rows, batch.conv_offsets, taps)
        columns.index_copy_(
            0, batch.conv_rows, torch.cat([columns[batch.conv_rows].flatten(0, 1), new])[batch.conv_sources]
        )

        pairs = convolved[:, : 2 * s.key_heads * s.key_dim].view(count, 2, s.key_heads, s.key_dim)
        query, key = (pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).unbind(1)
        rate = functional.softplus(self._linear(x, f"{name}.in_proj_a") + w[f"{name}.dt_bias"])
        read = self.ops.gated_delta(
            query * s.key_dim**-0.5,
            key,
            convolved[:, -s.value_heads * s.value_dim :].view(count, s.value_heads, -1),
            self._linear(x, f"{name}.in_proj_b").sigmoid(),
            -w[f"{name}.A_log"].exp() * rate,
            batch.starts,
            states.view(-1, s.value_heads, s.key_dim, s.value_dim),
            batch.ssm_read_rows,
            batch.ssm_write_rows,
        )
        read = functional.rms_norm(read, [s.value_dim], w[f"{name}.norm.weight"], s.eps)
        return self._linear(read.flatten(1) * functional.silu(self._linear(x, f"{name}.in_proj_z")), f"{name}.out_proj")

    def _rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        half = self.shape.rotary_dim // 2
        head, rest = x[..., : 2 * half], x[..., 2 * half :]
        swapped = torch.cat([-head[..., half:], head[..., :half]], dim=-1)
        return torch.cat([head * cos + swapped * sin, rest], dim=-1)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], 1 + self.weights[f"{name}.weight"], self.shape.eps)
