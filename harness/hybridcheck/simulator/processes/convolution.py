"""The two compiled kernels of the `sgl_kernel` package that a gated delta net calls. Both work in place."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
from torch import Tensor

from hybridcheck.simulator.patching import patch


def causal_conv1d_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor,
    silu_activation: bool,
    pad_slot_id: int,
) -> None:
    """`x` is [channel, token], with the requests one after another."""
    edges = query_start_loc.tolist()
    for index, slot in enumerate(cache_indices.tolist()):
        if slot != pad_slot_id:
            state = conv_states[slot, :, : weight.shape[1] - 1]
            if not has_initial_state[index]:
                state.zero_()
            _advance(x[:, edges[index] : edges[index + 1]], state, weight, bias, silu_activation)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
    pad_slot_id: int,
) -> None:
    """`x` is [request, channel, token]."""
    if cache_seqlens is not None:
        raise NotImplementedError("a circular convolution state is not simulated")
    slots = range(len(x)) if conv_state_indices is None else conv_state_indices.tolist()
    for inputs, slot in zip(x, slots, strict=True):
        if slot != pad_slot_id:
            _advance(inputs, conv_state[slot], weight, bias, silu_activation)


def _advance(inputs: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool) -> None:
    """The inputs become the outputs, and the state their last columns."""
    columns = torch.cat([state, inputs], 1)
    own_bias = None if bias is None else bias.float()
    outputs = torch.conv1d(columns.float(), weight.float()[:, None], own_bias, groups=len(weight))[
        :, -inputs.shape[1] :
    ]
    inputs.copy_(torch.nn.functional.silu(outputs) if has_silu else outputs)
    state.copy_(columns[:, -state.shape[1] :])


def install() -> None:
    sys.modules["sgl_kernel"] = module = ModuleType("sgl_kernel")
    patch(module, __spec__=ModuleSpec("sgl_kernel", None))
    patch(module, causal_conv1d_fwd=causal_conv1d_fwd, causal_conv1d_update=causal_conv1d_update)
