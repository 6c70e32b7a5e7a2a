"""Qwen3.5 over paged memory, in float32."""

import torch
from torch import Tensor, float32, int32
from torch.nn import functional

from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.models import Output, Step
from hybridcheck_reference.config import Config
from hybridcheck_reference.weights.qwen import qwen_shape, qwen_weights

SCAN_BLOCK_TOKENS = 64


def gated_delta_block(
    query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The delta rule for a block of tokens at once. Inputs are [head, token, ...] and the state [head, key, value].

    Token t adds key[t] x update[t] to the state, and its update depends on the earlier ones only linearly. So one
    triangular solve finds them all.
    """
    since_start = log_decay.cumsum(1)
    between = (since_start - since_start.mT).tril().exp().tril()  # [t, i]: the decay from token i to token t
    from_start = since_start.exp()
    coupling = (beta * key @ key.mT * between).tril(-1)
    surprise = beta * (value - from_start * key @ state)
    update = torch.linalg.solve_triangular(coupling, surprise, upper=False, unitriangular=True)
    output = from_start * query @ state + (query @ key.mT * between) @ update
    return output, from_start[:, -1:] * state + (key * between[:, -1:].mT).mT @ update


class PagedQwen:
    def __init__(self, config: Config, hardware: Hardware) -> None:
        self.shape = qwen_shape(config)
        self.ssm_dtype: torch.dtype = getattr(torch, config.ssm_dtype)
        self.weights = {name: torch.tensor(w, device=hardware.device) for name, w in qwen_weights(self.shape).items()}
        exponents = torch.arange(0, self.shape.rotary_dim, 2, dtype=torch.float64, device=hardware.device)
        self._frequencies = self.shape.rope_theta ** -(exponents / self.shape.rotary_dim)

    def forward(self, step: Step) -> Output:
        x = self.weights["model.embed_tokens.weight"][step.tokens]
        columns: list[Tensor] = []
        states: list[Tensor] = []
        for index, layer_type in enumerate(self.shape.layer_types):
            layer = f"model.layers.{index}"
            like_index = self.shape.layer_types[:index].count(layer_type)
            normed = self._norm(x, f"{layer}.input_layernorm")
            if layer_type == "full_attention":
                x = x + self._attend(normed, f"{layer}.self_attn", step.kv[like_index].view(float32), step.slots)
            else:
                assert step.recurrent
                window, ssm = (part[like_index] for part in step.recurrent)
                name = f"{layer}.linear_attn"
                columns.append(torch.cat([window.view(float32), self._linear(normed, f"{name}.in_proj_qkv")]))
                mixed, candidates = self._scan(normed, name, columns[-1], ssm.view(self.ssm_dtype), step.num_candidates)
                states.append(candidates.to(self.ssm_dtype))
                x = x + mixed
            normed = self._norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self._linear(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
            x = x + self._linear(functional.silu(gate) * up, f"{layer}.mlp.down_proj")

        logits = self._linear(self._norm(x[-step.num_candidates :], "model.norm"), "lm_head")
        recurrent = (torch.stack(columns).view(int32), torch.stack(states).view(int32)) if states else None
        return Output(logits.view(int32), logits.argmax(1).tolist(), recurrent)

    def _attend(self, x: Tensor, name: str, rows: Tensor, slots: Tensor) -> Tensor:
        count, head_dim = len(x), self.shape.head_dim
        positions = torch.arange(len(slots), device=x.device)
        # In float32, an angle at position 3,000 would be off by 2e-4 on its own.
        angles = (positions[-count:, None, None] * self._frequencies).repeat(1, 1, 2)
        turn = angles.cos().float(), angles.sin().float()

        query, gate = self._linear(x, f"{name}.q_proj").view(count, -1, 2, head_dim).unbind(2)
        query = self._rope(self._norm(query, f"{name}.q_norm"), *turn)
        key = self._rope(
            self._norm(self._linear(x, f"{name}.k_proj").view(count, -1, head_dim), f"{name}.k_norm"), *turn
        )
        rows[slots[-count:]] = torch.cat([key.flatten(1), self._linear(x, f"{name}.v_proj")], dim=1)

        keys, values = rows[slots].view(len(slots), 2, 1, -1, head_dim).permute(1, 2, 3, 0, 4)
        visible = positions <= positions[-count:, None]
        attended = functional.scaled_dot_product_attention(
            query.transpose(0, 1)[None], keys, values, attn_mask=visible, enable_gqa=True
        )
        return self._linear((attended[0].transpose(0, 1) * gate.sigmoid()).flatten(1), f"{name}.o_proj")

    def _scan(self, x: Tensor, name: str, columns: Tensor, ssm: Tensor, num_candidates: int) -> tuple[Tensor, Tensor]:
        """The layer's output, and its state after each candidate position."""
        s, w, count = self.shape, self.weights, len(x)
        convolved = functional.silu((columns.unfold(0, s.conv_kernel, 1) * w[f"{name}.conv1d.weight"][:, 0]).sum(-1))
        pairs = convolved[:, : 2 * s.key_heads * s.key_dim].view(count, 2, s.key_heads, s.key_dim)
        pairs = pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        query, key = pairs.repeat_interleave(s.value_heads // s.key_heads, dim=2).permute(1, 2, 0, 3)
        value = convolved[:, -s.value_heads * s.value_dim :].view(count, s.value_heads, -1).transpose(0, 1)
        beta = self._linear(x, f"{name}.in_proj_b").sigmoid()
        rate = functional.softplus(self._linear(x, f"{name}.in_proj_a") + w[f"{name}.dt_bias"])
        log_decay = -w[f"{name}.A_log"].exp() * rate
        inputs = (query * s.key_dim**-0.5, key, value, beta.T[..., None], log_decay.T[..., None])

        state = ssm.float().view(s.value_heads, s.key_dim, s.value_dim)
        first_candidate = count - num_candidates + 1
        ends = [*range(SCAN_BLOCK_TOKENS, first_candidate, SCAN_BLOCK_TOKENS), *range(first_candidate, count + 1)]
        outputs, states = [], []
        for start, end in zip([0, *ends], ends, strict=False):
            q, k, v, b, g = (part[:, start:end] for part in inputs)
            output, state = gated_delta_block(q, k, v, b, g, state)
            outputs.append(output)
            states.append(state.flatten())

        read = functional.rms_norm(torch.cat(outputs, dim=1), [s.value_dim], w[f"{name}.norm.weight"], s.eps)
        gated = read.transpose(0, 1).flatten(1) * functional.silu(self._linear(x, f"{name}.in_proj_z"))
        return self._linear(gated, f"{name}.out_proj"), torch.stack(states[-num_candidates:])

    def _rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        half = self.shape.rotary_dim // 2
        head, rest = x[..., : 2 * half], x[..., 2 * half :]
        swapped = torch.cat([-head[..., half:], head[..., :half]], dim=-1)
        return torch.cat([head * cos + swapped * sin, rest], dim=-1)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], 1 + self.weights[f"{name}.weight"], self.shape.eps)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"])
