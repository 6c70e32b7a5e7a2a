"""DeepSeek-V4's compressor, indexer and attention, over batches as in `ragged`. Float64 inputs are summed in float64.

Request b has lengths[b] positions, its new tokens last. Entry e stands for positions [e * ratio, (e + 1) * ratio) and
lies in slot table[b, e]. Tables of positions wrap around, so that they need only be as wide as what is read: position
i lies in slot table[b, i % width].
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from hybridcheck_kernels.ragged import requests, widen

QUERY_BLOCK_TOKENS = 32


def compress(
    new: Tensor, starts: Tensor, lengths: Tensor, table: Tensor, earlier: Tensor, bias: Tensor, overlaps: bool
) -> Tensor:
    """[token, dim]: the pooled group that each token completes, or zeros. `bias`, [ratio, channel], adds to the gates.

    A row of `new` or `earlier` is a content and then a gate, and `table` places the positions before the new tokens in
    `earlier`. With overlap, a group pools its own channels' second half with the first half of the group before.
    """
    ratio, num_channels = bias.shape
    output = new.new_zeros(len(new), num_channels // (1 + overlaps))
    for index, tokens in requests(starts):
        end = int(lengths[index])
        start = end - (tokens.stop - tokens.start)
        first, last = start // ratio, end // ratio
        if first == last:
            continue
        oldest = max(0, first - overlaps) * ratio
        slots = table[index, torch.arange(oldest, start, device=new.device) % max(1, table.shape[1])]
        rows = widen(torch.cat([earlier[slots], new[tokens]])[: last * ratio - oldest])
        content, gate = rows.view(-1, ratio, 2, num_channels).unbind(2)
        gate = gate + bias
        if overlaps:
            content, gate = (
                torch.cat([functional.pad(a, (0, 0, 0, 0, 1, -1), value=absent), b], dim=1)[first - last :]
                for (a, b), absent in ((content.chunk(2, dim=2), 0.0), (gate.chunk(2, dim=2), -math.inf))
            )
        output[tokens][ratio - 1 - start % ratio :: ratio] = (gate.softmax(1) * content).sum(1)
    return output


def choose_entries(
    query: Tensor, weights: Tensor, starts: Tensor, lengths: Tensor, table: Tensor, keys: Tensor, ratio: int, count: int
) -> Tensor:
    """[token, count]: the best of the entries that are complete at each token, best first, and then -1.

    An entry scores the sum over heads of weights[token, head] * relu(query[token, head] . key), and among equal scores
    the lowest index wins. Nobody's tokens get -1 too, since 0 is an entry.
    """
    chosen = starts.new_full((len(query), count), -1)
    for index, tokens in requests(starts):
        end = int(lengths[index])
        if end < ratio:
            continue
        own = widen(keys.index_select(0, table[index, : end // ratio]))
        scores = own.new_empty(tokens.stop - tokens.start, len(own))
        for low in range(0, len(scores), QUERY_BLOCK_TOKENS):
            block = slice(low, low + QUERY_BLOCK_TOKENS)
            seen = slice((end - len(scores) + block.stop) // ratio)
            products = (widen(query[tokens][block]) @ own[seen].T).relu_()
            scores[block, None, seen] = widen(weights[tokens][block, None]) @ products
        num_visible = torch.arange(end - len(scores) + 1, end + 1, device=query.device)[:, None] // ratio
        hidden = torch.arange(end // ratio, device=query.device) >= num_visible
        scores.masked_fill_(hidden, -math.inf)
        best = []
        for _ in range(min(count, end // ratio)):  # `topk` makes no promise about ties, and `argmax` does
            best.append(scores.argmax(1, keepdim=True))
            scores.scatter_(1, best[-1], -math.inf)
        chosen[tokens, : len(best)] = torch.cat(best, dim=1).masked_fill_(hidden[:, : len(best)], -1)
    return chosen


def sparse_attention(
    query: Tensor,
    starts: Tensor,
    lengths: Tensor,
    window_table: Tensor,
    window_rows: Tensor,
    entry_table: Tensor,
    entries: Tensor,
    chosen: Tensor,
    sinks: Tensor,
    window_tokens: int,
) -> Tensor:
    """Each token attends to its window, to its `chosen` entries, and to a sink for each head that has no value.

    All heads share a row, which is both key and value. A token's entries are distinct, and -1 stands for none.
    """
    output, scale = query.new_zeros(query.shape), query.shape[2] ** -0.5
    for index, tokens in requests(starts):
        o_position = int(lengths[index]) - tokens.stop
        for low in range(tokens.start, tokens.stop, QUERY_BLOCK_TOKENS):
            block = slice(low, min(low + QUERY_BLOCK_TOKENS, tokens.stop))
            near = torch.arange(
                max(0, low + o_position - window_tokens + 1), block.stop + o_position, device=query.device
            )
            age = near[low - block.stop :, None] - near
            rows = window_rows.index_select(0, window_table[index].take(near % window_table.shape[1]))
            hidden = (age < 0) | (age >= window_tokens)
            if chosen.shape[1]:
                # -1 lands in a spare last column.
                picked = hidden.new_zeros(len(hidden), entry_table.shape[1] + 1)
                picked = picked.scatter_(1, chosen[block] % picked.shape[1], True)[:, :-1]
                wanted = picked.any(0).nonzero()[:, 0]
                rows = torch.cat([rows, entries.index_select(0, entry_table[index].take(wanted))])
                hidden = torch.cat([hidden, ~picked.index_select(1, wanted)], dim=1)
            rows = widen(rows)
            scores = (widen(query[block]) @ rows.T).mul_(scale).masked_fill_(hidden[:, None], -math.inf)
            scores = torch.cat([scores, sinks.expand(len(scores), -1)[..., None]], dim=2)
            output[block] = scores.softmax(2)[..., :-1] @ rows
    return output
