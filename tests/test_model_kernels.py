"""The models' kernels against their twins, on ragged batches with padding, strided views and NaN in unused slots."""

import math
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import bfloat16, float32, float64

from hybridcheck.targets.bundled import Bundled
from hybridcheck_kernels import load_ops
from support import DEVICE, KERNELS, check, make_v4_case, submit

TWINS = load_ops("torch")
NOWHERE = 1 << 40
PER_TOKEN = {"x", "query", "key", "value", "beta", "log_decay", "write_rows", "new", "weights", "chosen"}
PER_REQUEST = {"rows", "offsets", "read_rows", "lengths", "table", "window_table", "entry_table"}
TOLERANCES = {float64: 1e-12, float32: 2e-5, bfloat16: 2**-7}


class Inputs:
    """Each kernel's arguments, for requests given as (earlier tokens, new tokens) and then 2 tokens of nobody's."""

    def __init__(self, requests, dtype, device=DEVICE):
        self.requests, self.dtype, self.device = requests, dtype, device
        self.generator = torch.Generator().manual_seed(0)
        self.starts = self.index([0, *accumulate(new for _, new in requests)])
        self.ends = [earlier + new if new else 0 for earlier, new in requests]
        self.positions = [earlier + i for earlier, new in requests for i in range(new)]
        self.batch = {"starts": self.starts, "lengths": self.per_request(self.ends)}

    def index(self, values):
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def per_request(self, values):
        return self.index([value if end else NOWHERE for value, end in zip(values, self.ends, strict=True)])

    def random(self, *shape):
        memory = torch.randn(*shape[:-1], shape[-1] + 3, generator=self.generator, dtype=float64)
        return memory.to(self.device, self.dtype)[..., 3:]

    def tokens(self, *shape):
        x = self.random(len(self.positions) + 2, *shape)
        x[-2:] = math.nan
        return x

    def pool(self, spans, *shape):
        """A table of each request's span of rows, which wraps around, and the pool. All else leads to NaN."""
        width = max(len(span) for span in spans)
        slots = iter((torch.randperm(sum(map(len, spans)), generator=self.generator) + 1).tolist())
        table, pool = [[0] * width for _ in spans], self.random(sum(map(len, spans)) + 1, *shape)
        for row, span in zip(table, spans, strict=True):
            for i in span:
                row[i % width] = next(slots)
        pool[0] = math.nan
        return self.index(table), pool

    def causal_conv(self, channels, taps):
        count = len(self.requests)
        return {
            "x": self.tokens(channels),
            "starts": self.starts,
            "columns": self.random(count, taps + 1, channels),
            "rows": self.per_request(range(count)[::-1]),
            "offsets": self.per_request([earlier % 3 for earlier, _ in self.requests]),
            "weight": self.random(channels, taps),
        }

    def gated_delta(self, key_heads, value_heads, key_dims, value_dims):
        """Request b reads row 3 * b and stores its last states from there on. The last row must stay as it is."""
        count, pair = len(self.requests), self.tokens(2, key_heads, key_dims)
        pair /= pair.norm(dim=3, keepdim=True)
        write_rows = [
            3 * b + new - 1 - i if new - i <= earlier % 4 else -1
            for b, (earlier, new) in enumerate(self.requests)
            for i in range(new)
        ]
        return {
            "query": pair[:, 0],
            "key": pair[:, 1],
            "value": self.tokens(value_heads, value_dims),
            "beta": self.tokens(value_heads).sigmoid_(),
            "log_decay": self.tokens(value_heads).sigmoid_().neg_(),
            "starts": self.starts,
            "states": self.random(3 * count + 1, value_heads, key_dims, value_dims),
            "read_rows": self.per_request(range(0, 3 * count, 3)),
            "write_rows": self.index([*write_rows, 3 * count, 3 * count]),
        }

    def paged_attention(self, heads, kv_heads, key_dims, value_dims):
        table, pool = self.pool([range(end) for end in self.ends], kv_heads, key_dims + value_dims)
        cache = {"table": table, "keys": pool[..., :key_dims], "values": pool[..., key_dims:]}
        return {"query": self.tokens(heads, key_dims), **self.batch, **cache, "scale": key_dims**-0.5}

    def latent_attention(self, heads, latent_dims, rotary_dims):
        dims = latent_dims + rotary_dims
        table, rows = self.pool([range(end) for end in self.ends], dims)
        cache = {"table": table, "rows": rows, "latent_dim": latent_dims}
        return {"query": self.tokens(heads, dims), **self.batch, **cache, "scale": dims**-0.5}

    def compress(self, ratio, dims, overlaps):
        channels = dims * (1 + overlaps)
        spans = [range(max(0, old // ratio - overlaps) * ratio, old if new else 0) for old, new in self.requests]
        table, earlier = self.pool(spans, 2 * channels)
        rest = {"table": table, "earlier": earlier, "bias": self.random(ratio, channels), "overlaps": overlaps}
        return {"new": self.tokens(2 * channels), **self.batch, **rest}

    def choose_entries(self, heads, dims, ratio, count):
        """Small whole numbers, so that every score is exact and many are equal."""
        table, keys = self.pool([range(end // ratio) for end in self.ends], dims)
        query, weights = self.tokens(heads, dims).round_(), self.tokens(heads).round_()
        rest = {"table": table, "keys": keys.round_(), "ratio": ratio, "count": count}
        return {"query": query, "weights": weights, **self.batch, **rest}

    def sparse_attention(self, heads, dims, window, ratio, count):
        spans = [range(max(0, old - window + 1), end) for (old, _), end in zip(self.requests, self.ends, strict=True)]
        window_table, window_rows = self.pool(spans, dims)
        entry_table, entries = self.pool([range(end // ratio) for end in self.ends], dims)
        picks = [torch.randperm((p + 1) // ratio, generator=self.generator).tolist() for p in self.positions]
        return {
            "query": self.tokens(heads, dims),
            **self.batch,
            "window_table": window_table,
            "window_rows": window_rows,
            "entry_table": entry_table,
            "entries": entries,
            "chosen": self.index([(row + [-1] * count)[:count] for row in picks] + [[NOWHERE] * count] * 2),
            "sinks": self.random(heads),
            "window_tokens": window,
        }


# The last sizes of each need more than one tile.
SIZES = {
    "causal_conv": [(5, 2), (300, 4)],
    "gated_delta": [(2, 6, 5, 7), (1, 2, 100, 40)],
    "paged_attention": [(2, 2, 8, 8), (6, 2, 72, 130)],
    "latent_attention": [(3, 12, 4), (5, 130, 8)],
    "compress": [(2, 5, True), (3, 5, False), (5, 130, True)],
    "choose_entries": [(3, 2, 4, 5), (20, 70, 1, 3)],
    "sparse_attention": [(3, 5, 4, 2, 0), (6, 40, 5, 4, 3), (2, 130, 30, 2, 9)],
}
V4_KERNELS = ("compress", "choose_entries", "sparse_attention")
TYPED = [(name, dtype) for name in SIZES for dtype in TOLERANCES if dtype != float64 or name in V4_KERNELS]
RAGGED = [(70, 3), (9, 0), (0, 18), (7, 1), (0, 0)]
batches = st.lists(st.tuples(st.integers(0, 9) | st.integers(60, 80), st.integers(0, 6)), min_size=1, max_size=3)


def run(ops, name, arguments):
    """The output, and the states if there are any. The arguments stay as they are."""
    if "states" in arguments:
        states = arguments["states"]
        copy = torch.empty_strided(states.shape, states.stride(), dtype=states.dtype, device=states.device)
        return getattr(ops, name)(**arguments | {"states": copy.copy_(states)}), copy
    return (getattr(ops, name)(**arguments),)


def assert_matches_twin(name, arguments, tolerance):
    results = (run(ops, name, arguments) for ops in (load_ops(KERNELS), TWINS))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def alone(arguments, b):
    start, end = arguments["starts"][b : b + 2].tolist()
    tokens = {name: arguments[name][start:end] for name in PER_TOKEN & arguments.keys()}
    indexes = [name for name in PER_REQUEST & arguments.keys() if arguments[name].dtype == torch.int64]
    own = {name: arguments[name][b : b + 1] for name in indexes}
    return arguments | tokens | own | {"starts": arguments["starts"][b : b + 2] - start}, slice(start, end)


@pytest.mark.parametrize(("name", "dtype"), TYPED, ids=str)
@settings(max_examples=6)
@given(requests=batches.filter(lambda requests: any(new for _, new in requests)), data=st.data())
def test_a_kernel_matches_its_twin(name, dtype, requests, data):
    sizes = data.draw(st.sampled_from(SIZES[name]))
    assert_matches_twin(name, getattr(Inputs(requests, dtype), name)(*sizes), TOLERANCES[dtype])


@pytest.mark.parametrize("name", SIZES)
def test_a_request_gets_the_same_bits_alone_and_in_a_batch(name):
    arguments = getattr(Inputs(RAGGED, float32), name)(*SIZES[name][-1])
    together = run(load_ops(KERNELS), name, arguments)
    torch.testing.assert_close(together, run(TWINS, name, arguments), rtol=2e-5, atol=2e-5)
    for b in (0, 2, 3):
        own, tokens = alone(arguments, b)
        output, *states = run(load_ops(KERNELS), name, own)
        assert torch.equal(output, together[0][tokens])
        assert all(torch.equal(rows[3 * b :][:3], together[1][3 * b :][:3]) for rows in states)


@pytest.mark.parametrize("name", SIZES)
def test_padding_touches_nothing(name):
    arguments = getattr(Inputs([(5, 0), (0, 0)], float32), name)(*SIZES[name][-1])
    for ops in (TWINS, load_ops(KERNELS)):
        output, *states = run(ops, name, arguments)
        assert (output == (-1 if name == "choose_entries" else 0)).all()
        assert all(torch.equal(rows, arguments["states"]) for rows in states)


def test_a_bf16_state_is_rounded_only_when_it_is_stored():
    arguments = Inputs([(3, 5)], float32).gated_delta(2, 6, 5, 7)
    states = arguments["states"].bfloat16()
    states[0, 0, 0, 0] = math.nan
    for ops in (TWINS, load_ops(KERNELS)):
        output, stored = run(ops, "gated_delta", arguments | {"states": states.float()})
        narrow = run(ops, "gated_delta", arguments | {"states": states})
        torch.testing.assert_close(narrow, (output, stored.bfloat16()), rtol=0, atol=0, equal_nan=True)


def test_the_lowest_entry_wins_a_tie_across_tiles():
    arguments = Inputs([(2100, 1)], float32).choose_entries(1, 1, 1, 4)
    arguments["query"][0] = arguments["weights"][0] = arguments["keys"][1:] = 1
    arguments["keys"][arguments["table"][0, [2050, 70]]] = 2
    for ops in (TWINS, load_ops(KERNELS)):
        assert ops.choose_entries(**arguments)[0].tolist() == [70, 2050, 0, 1]


def test_the_real_v4_model_is_exact_on_the_kernels():
    case = make_v4_case(submit("a", 12, max_new_tokens=2), "drain", submit("b", 11, max_new_tokens=1))
    result = check(case, "real", target=Bundled(DEVICE, KERNELS))
    assert (result.findings, result.doubts) == ([], [])
    assert result.answers[1].hits.device == 8
