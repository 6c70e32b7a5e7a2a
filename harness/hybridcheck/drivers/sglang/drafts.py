"""Speculation: SGLang's own workers with scripted chains of drafts, and indexing in place of its kernels."""

import ctypes
import sys
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from hybridcheck.session import Tree, current_node, module_of, replace_everywhere, spelling
from hybridcheck.simulator.patching import do_nothing
from hybridcheck.simulator.placeholders import Anything

from . import has_dflash, has_eagle


class NgramCorpus(Anything):
    def __init__(self, draft_token_num: int, **options: object) -> None:
        self._width = draft_token_num

    def batch_get(self, rids: list[str], tails: list[list[int]], lengths: list[int]) -> tuple[Any, Any]:
        chains = []
        for tracked, tail, length in zip(map(current_node().of, rids), tails, lengths, strict=True):
            chains.append([tail[-1], *tracked.drafts(length, self._width - 1)])
            tracked.num_drafted += 1
        return np.array(chains, np.int64).ravel(), np.tile(np.tri(self._width, dtype=bool).ravel(), len(rids))


def reconstruct_indices_from_tree_mask_func(
    mask: Tensor, lengths: Tensor, positions: Tensor, index: Tensor, child: Tensor, sibling: Tensor, *shape: int
) -> None:
    depths = torch.arange(shape[1])
    positions.view(shape).copy_(lengths[:, None] + depths)
    index.view(-1).copy_(torch.arange(index.numel()))
    child[:], child[:, -1], sibling[:] = depths + 1, -1, -1


def build_tree_kernel_efficient_func(
    parents: Tensor, selected: Tensor, lengths: Tensor, mask: Tensor, positions: Tensor, index: Tensor, *more: Any
) -> None:
    reconstruct_indices_from_tree_mask_func(mask, lengths, positions, index, more[0], more[1], *index.shape)


def assign_draft_cache_locs_contiguous_func(
    rows: Tensor, table: Tensor, lengths: Tensor, slots: Tensor, topk: int, width: int, **options: object
) -> None:
    slots[:] = assign_extend_cache_locs_func(rows, table, lengths, width)


def fill_bonus_tokens_func(accepted: Tensor, counts: Tensor, bonus: Tensor, *shape: int) -> None:
    bonus[:] = accepted.view(len(counts), -1)[torch.arange(len(counts)), counts.long() - 1]


def assign_extend_cache_locs_func(
    req_pool_indices: Tensor, req_to_token: Tensor, start_offset: Tensor, draft_token_num: int, **options: object
) -> Tensor:
    positions = start_offset[:, None] + torch.arange(draft_token_num)
    return req_to_token[req_pool_indices[:, None], positions].ravel().long()


def verify_tree_greedy_func(**named: Any) -> tuple[Tensor, Tensor, Tensor]:
    predicts, accepted, counts = named["predicts"], named["accept_index"], named["accept_token_num"]
    for row, (drafts, expected) in enumerate(
        zip(named["candidates"].tolist(), named["target_predict"].tolist(), strict=True)
    ):
        counts[row] = count = _num_right(drafts, expected)
        accepted[row, : count + 1] = kept = named["retrieve_index"][row, : count + 1]
        predicts[kept] = predicts.new_tensor(expected[: count + 1])
    return predicts, accepted, counts


def _num_right(inputs: list[int], picked: list[int]) -> int:
    """Of the drafts, which follow the first input."""
    return next((depth for depth, draft in enumerate(inputs[1:]) if draft != picked[depth]), len(inputs) - 1)


def fill_front_out_cache_loc_func(counts: Tensor, slots: Tensor, out: Tensor) -> None:
    rows = slots.view(len(counts), -1)
    kept = rows[torch.arange(rows.shape[1]) < counts[:, None]]
    out[: len(kept)] = kept


def fill_accept_out_cache_loc_func(accepted: Tensor, slots: Tensor, out: Tensor, size: int) -> None:
    kept = accepted[accepted >= 0].long()
    out[: len(kept)] = slots[kept]


def assign_req_to_token_pool_func(
    rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, size: int
) -> None:
    offset = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        table[row, start:end], offset = slots[offset : offset + end - start], offset + end - start


def copy_all_layer_kv_cache_func(
    addresses: Tensor, strides: Tensor, targets: Tensor, sources: Tensor, count: int, *more: object
) -> None:
    moves = [pair for pair in zip(sources[:count].tolist(), targets.tolist(), strict=False) if pair[0] != pair[1]]
    if not moves:
        return
    for base, size in zip(addresses.tolist(), strides.tolist(), strict=True):
        for row, target in [(ctypes.string_at(base + source * size, size), target) for source, target in moves]:
            ctypes.memmove(base + target * size, row, size)


def scatter_mamba_states_after_mtp_verify(
    cache: Any,
    slots: Tensor,
    steps: Tensor,
    track_slots: Tensor | None,
    track_steps: Tensor | None,
    src_indices_raw: Tensor | None = None,
    **options: object,
) -> None:
    rows = torch.arange(len(slots)) if src_indices_raw is None else src_indices_raw[: len(slots)]
    for targets, chosen in ((slots, steps), (track_slots, track_steps)):
        if targets is not None and chosen is not None:
            is_due = chosen >= 0
            target, row, step = (each[is_due].long() for each in (targets, rows, chosen))
            cache.temporal[:, target] = cache.intermediate_ssm[:, row, step]
            cache.conv[0][:, target] = cache.intermediate_conv_window[0][:, row, step]


# They are Triton's or CUDA's, and are replaced by these names wherever SGLang has imported them.
KERNELS = {
    each.__name__: each
    for each in (
        NgramCorpus,
        build_tree_kernel_efficient_func,
        assign_draft_cache_locs_contiguous_func,
        fill_bonus_tokens_func,
        assign_extend_cache_locs_func,
        verify_tree_greedy_func,
        fill_front_out_cache_loc_func,
        fill_accept_out_cache_loc_func,
        assign_req_to_token_pool_func,
        copy_all_layer_kv_cache_func,
        scatter_mamba_states_after_mtp_verify,
        reconstruct_indices_from_tree_mask_func,
    )
}


def install(tree: Tree) -> None:
    from sglang.srt.speculative.ngram_worker import NGRAMWorker  # noqa: F401

    if has_eagle(tree):
        _prepare_eagle()
    if has_dflash(tree):
        _prepare_dflash()
    for name, stand_in in KERNELS.items():
        for module in tree.modules_defining(name):
            if "hardware_backend" not in module:
                replace_everywhere(getattr(import_module(module), name), stand_in)
    for own in [vars(module) for name, module in sys.modules.items() if name.startswith("sglang.srt.")]:
        # A compiled one is only a placeholder here, which no module defines.
        own.update({spelling(own, name): KERNELS[name] for name in KERNELS if spelling(own, name) in own})


def _prepare_eagle() -> None:
    from sglang.srt.speculative.draft_utils import DraftBackendFactory
    from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2  # noqa: F401

    def one_for_each_step(factory: Any) -> Any:
        own = factory.draft_model_runner.attn_backend
        return SimpleNamespace(attn_backends=[own] * factory.speculative_num_steps, init_forward_metadata=do_nothing)

    replace_everywhere(DraftBackendFactory.create_decode_backend, one_for_each_step)
    replace_everywhere(DraftBackendFactory.create_draft_extend_backend, do_nothing)


def _prepare_dflash() -> None:
    """Its worker has a path without Triton, but its options are refused on a CPU."""
    from sglang.srt.arg_groups.speculative_hook import _handle_dflash
    from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2  # noqa: F401

    def passed_on(server_args: object) -> None:
        with mock.patch.object(module_of(_handle_dflash), "current_platform"):  # which then supports everything
            _handle_dflash(server_args)

    replace_everywhere(_handle_dflash, passed_on, is_wrapped=True)
