"""What Qwen3.5 and MLA share. Nothing in a pass waits for the device, so it can be captured in a graph."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, float32
from torch.nn import functional

from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.ragged import Ragged
from hybridcheck_reference.weights import Weights
from hybridcheck_reference.weights.mla import MlaShape
from hybridcheck_reference.weights.qwen import QwenShape


class Decoder(ABC):
    """Pre-norm layers with a gated MLP, in float32."""

    def __init__(
        self, shape: QwenShape | MlaShape, num_layers: int, weights: Weights, kv: Tensor, hardware: Hardware
    ) -> None:
        self.ops, self._kv, self._num_layers = hardware.ops, kv.view(float32), num_layers
        self.weights = {name: torch.tensor(values, device=hardware.device) for name, values in weights.items()}
        # In float32, an angle at position 3,000 would be off by 2e-4 on its own.
        exponents = torch.arange(0, shape.rotary_dim, 2, dtype=torch.float64, device=hardware.device)
        self._frequencies = shape.rope_theta ** -(exponents / shape.rotary_dim)

    def forward(self, batch: Ragged) -> Tensor:
        """The input of the output head, for each token."""
        x = self.weights["model.embed_tokens.weight"][batch.tokens]
        for index in range(self._num_layers):
            layer = f"model.layers.{index}"
            x = x + self._mix_tokens(self._norm(x, f"{layer}.input_layernorm"), index, batch)
            normed = self._norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self._linear(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
            x = x + self._linear(functional.silu(gate) * up, f"{layer}.mlp.down_proj")
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self._linear(self._norm(x, "model.norm"), "lm_head")

    @abstractmethod
    def _mix_tokens(self, x: Tensor, index: int, batch: Ragged) -> Tensor:
        """That layer's attention, of whatever kind."""

    @abstractmethod
    def _norm(self, x: Tensor, name: str) -> Tensor: ...

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"])
