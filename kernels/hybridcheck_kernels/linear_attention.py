"""Gated DeltaNet's two stateful steps, over batches as in `ragged`."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from hybridcheck_kernels.ragged import requests

SCAN_BLOCK_TOKENS = 64


def causal_conv(x: Tensor, starts: Tensor, columns: Tensor, rows: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
    """SiLU of the depthwise convolution of `x`, [token, channel], with `weight`, [channel, tap]. It writes no state.

    Request b's earlier inputs, one fewer than there are taps, start at columns[rows[b], offsets[b]].
    """
    output, num_taps = x.new_zeros(x.shape), weight.shape[1]
    for index, tokens in requests(starts):
        earlier = columns[int(rows[index])].narrow(0, int(offsets[index]), num_taps - 1)
        inputs = torch.cat([earlier.float(), x[tokens].float()])
        output[tokens] = functional.silu((inputs.unfold(0, num_taps, 1) * weight.float()).sum(-1))
    return output


def gated_delta(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    log_decay: Tensor,
    starts: Tensor,
    states: Tensor,
    read_rows: Tensor,
    write_rows: Tensor,
) -> Tensor:
    """The gated delta rule. Inputs are [token, head, ...], and neighbouring value heads share a key head.

    `states` is [row, value head, key, value]. Request b starts from row read_rows[b], and the state after token t is
    rounded into row write_rows[t] unless that is -1. A request may overwrite the row it read, but not another's.
    """
    output = value.new_zeros(value.shape)
    query, key = (x.repeat_interleave(value.shape[1] // key.shape[1], dim=1) for x in (query, key))
    inputs = [x.float().transpose(0, 1) for x in (query, key, value, beta[..., None], log_decay[..., None])]
    rows = write_rows.tolist()
    for index, tokens in requests(starts):
        state = states[int(read_rows[index])].float()
        stored = [token + 1 for token in range(tokens.start, tokens.stop) if rows[token] >= 0]
        edges = {*range(tokens.start, tokens.stop, SCAN_BLOCK_TOKENS), *stored, tokens.stop}
        for start, end in pairwise(sorted(edges)):
            q, k, v, b, g = (x[:, start:end] for x in inputs)
            read, state = _delta_block(q, k, v, b, g, state)
            output[start:end] = read.transpose(0, 1)
            if rows[end - 1] >= 0:
                states[rows[end - 1]] = state
    return output


def _delta_block(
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
