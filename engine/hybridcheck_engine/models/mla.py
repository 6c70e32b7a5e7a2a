"""Multi-head latent attention over paged memory, in float32. Queries are moved into the latent space, as in serving."""

import torch
from torch import Tensor
from torch.nn import functional

from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.models.decoder import Decoder
from hybridcheck_engine.ragged import Ragged
from hybridcheck_reference.weights.mla import MlaShape, mla_weights


class PagedMla(Decoder):
    def __init__(self, kv: Tensor, hardware: Hardware) -> None:
        self.shape = shape = MlaShape()
        super().__init__(shape, shape.layers, mla_weights(shape), kv, hardware)

    def _mix_tokens(self, x: Tensor, index: int, batch: Ragged) -> Tensor:
        s, count, name, rows = self.shape, len(x), f"model.layers.{index}.self_attn", self._kv[index]
        angles = batch.positions[:, None] * self._frequencies
        turn = angles.cos().float(), angles.sin().float()

        latent, rotary_key = self._linear(x, f"{name}.kv_a_proj_with_mqa").tensor_split([s.latent_dim], dim=1)
        rows.index_copy_(
            0, batch.new_slots, torch.cat([self._norm(latent, f"{name}.kv_a_layernorm"), _rope(rotary_key, *turn)], 1)
        )

        query = self._linear(
            self._norm(self._linear(x, f"{name}.q_a_proj"), f"{name}.q_a_layernorm"), f"{name}.q_b_proj"
        )
        plain, rotary = query.view(count, s.heads, -1).transpose(0, 1).tensor_split([s.plain_dim], dim=2)
        expand = self.weights[f"{name}.kv_b_proj.weight"].view(s.heads, -1, s.latent_dim)
        to_key, to_value = expand.tensor_split([s.plain_dim], dim=1)
        absorbed = torch.cat([plain @ to_key, _rope(rotary, *turn)], dim=2).transpose(0, 1)
        scale = (s.plain_dim + s.rotary_dim) ** -0.5
        attended = self.ops.latent_attention(
            absorbed, batch.starts, batch.lengths, batch.table, rows, s.latent_dim, scale
        )
        values = attended.transpose(0, 1) @ to_value.mT
        return self._linear(values.transpose(0, 1).flatten(1), f"{name}.o_proj")

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.shape.eps)


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)
