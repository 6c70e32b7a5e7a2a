"""The witness as a vLLM model, inside vLLM's own attention layers. It follows their metadata, as the kernels do."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import msgspec
import numpy as np
import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateCopyFuncCalculator, is_conv_state_dim_first
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, MultipleOf
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from hybridcheck.session import TargetFault, Witness, current_node, current_rank, one_hot_logits
from hybridcheck.simulator import streams
from hybridcheck_reference.config import config_class
from vllm import ModelRegistry

from .layout import Layer, Layout
from .memory import BatchRow, Memory, Place, StatePlan
from .options import HYBRID, MODEL_KEY, PLAIN

STATE_TYPES = (torch.float32, torch.float32)


class Builder(AttentionMetadataBuilder):
    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__(*arguments, **keywords)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, *arguments: object, **keywords: object) -> Any:
        return common_attn_metadata


class Kernel(AttentionImpl):
    """The witness needs all layers at once. So each calls the next from here, between its connector's load and save."""

    inner: Callable[[], object]

    def __init__(self, num_heads: int, head_size: int, scale: float, *others: object, **keywords: object) -> None:
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_heads, head_size, scale

    def forward(self, *arguments: object, **keywords: object) -> None:
        self.inner()


@cache
def backend_for(block_tokens: int) -> type:
    class Backend(AttentionBackend):
        get_name = staticmethod(lambda: "CUSTOM")
        get_builder_cls = staticmethod(lambda: Builder)
        get_impl_cls = staticmethod(lambda: Kernel)

        @staticmethod
        def get_supported_kernel_block_sizes(*arguments: object) -> list[Any]:
            return [MultipleOf(1)] if WitnessModel.has_block_sizes else [block_tokens]

    Backend.__qualname__ = f"Backend{block_tokens}"  # by which vLLM tells backends apart
    return Backend


class Recurrent(torch.nn.Module, MambaBase):
    mamba_type = MambaAttentionBackendEnum.GDN_ATTN

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout = layout

    def get_state_shape(self) -> Any:
        return _state_shapes(self._layout)

    def get_state_dtype(self) -> Any:
        return STATE_TYPES

    def get_prefill_checkpoint_alignment(self) -> Any:
        return self._layout.config.prefill_checkpoint_alignment


class WitnessModel(torch.nn.Module):
    # vLLM gives a window the largest blocks that its kernel takes, and NIXL then wants a size that all kernels take.
    has_block_sizes = False

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.layout = layout = _layout(vllm_config)
        self._vocab_size = vllm_config.model_config.hf_config.vocab_size
        self._witness, WitnessModel.has_block_sizes = Witness(layout.config), False
        self._layers: dict[str, Any] = {each.name: _attention(layout, each) for each in layout.attending}
        self._layers |= {each.name: Recurrent(layout) for each in layout.recurrent}
        vllm_config.compilation_config.static_forward_context.update(self._layers)

    @cached_property
    def memory(self) -> Memory:
        arrays = {each.name: (_words(self._layers[each.name].kv_cache)[:, 0],) for each in self.layout.attending}
        states = {}
        for each in self.layout.recurrent:
            conv, ssm = map(_words, self._layers[each.name].kv_cache)
            states[each.name] = conv.swapaxes(1, 2) if is_conv_state_dim_first() else conv, ssm[:, 0]
        return Memory(self.layout, arrays | states)

    def load_weights(self, weights: object) -> set[str]:
        return set()

    def embed_input_ids(self, input_ids: Any) -> Any:
        return input_ids

    def forward(self, input_ids: Any, positions: Any, **others: object) -> torch.Tensor:
        metadata, chosen = get_forward_context().attn_metadata, np.zeros((len(input_ids), 1), np.float32)
        call: Callable[[], object] = partial(self._run, input_ids.numpy(), positions.tolist(), metadata, chosen)
        for each in reversed(self.layout.attending):
            layer, unused = self._layers[each.name], torch.zeros(1, self.layout.head_size(each))
            layer.impl.inner, call = call, partial(layer, unused, unused, unused)
        call()
        return torch.from_numpy(chosen)

    def compute_logits(self, hidden_states: Any) -> torch.Tensor:
        return one_hot_logits(hidden_states.numpy()[:, 0].astype(np.int64), self._vocab_size)

    def _run(self, inputs: Any, positions: list[int], metadata: dict[str, Any], chosen: Any) -> None:
        """A real layer writes before it attends, so a request may hit what one that starts earlier writes now."""
        streams.begin_kernel()
        node, edges = current_node(), metadata[self.layout.layers[0].name].query_start_loc.tolist()
        try:
            rows = self._rows(inputs, positions, edges, metadata)
        except IndexError as error:
            raise TargetFault("batch", "a layer's metadata has fewer rows than its batch") from error
        for row in sorted(rows, key=lambda row: row.start):
            try:
                if not node:
                    self._run_row(row)
                elif current_rank():
                    node.on_other_rank(row, partial(self._run_row, row))
                else:
                    node.before_forward([row])
                    self._run_row(row)
                    node.after_forward([row])
            except IndexError as error:
                raise TargetFault("block-out-of-range", "a step goes beyond a block table or the pool") from error
            chosen[edges[row.index + 1] - row.num_candidates : edges[row.index + 1], 0] = row.tokens
        streams.end_kernel(cache(lambda: [span for row in rows for span in row.spans()]))
        if node and not current_rank():
            node.last_rows = rows

    def _run_row(self, row: BatchRow) -> None:
        earliest = min((min(plan.keeps) for plan in row.states), default=len(row.inputs))
        self._witness.run(row, row.state_at(row.start), len(row.inputs) + 1 - earliest)
        for index, plan in enumerate(row.states):
            for num_inputs, place in plan.keeps.items():
                self.memory.write_state(index, place, *row.state_after(num_inputs))

    def _rows(self, inputs: Any, positions: list[int], edges: list[int], metadata: dict[str, Any]) -> list[BatchRow]:
        attending = {each.name: metadata[each.name] for each in self.layout.attending}
        tables = {name: each.block_table_tensor.numpy() for name, each in attending.items()}
        slots = {name: each.slot_mapping.numpy().copy() for name, each in attending.items()}
        lengths, counts, rows = metadata[self.layout.layers[0].name].seq_lens.tolist(), np.diff(edges).tolist(), []
        plans = {each.name: _plans(metadata[each.name], counts) for each in self.layout.recurrent}
        for index, count in enumerate(counts):
            span, start = slice(edges[index], edges[index + 1]), lengths[index] - count
            if positions[span] != [*range(start, lengths[index])] or start < 0 or count < 1:
                raise TargetFault("batch", "the lengths and the positions of a batch do not agree with each other")
            by_layer: dict[str, Any] = {name: (tables[name][index], slots[name][span]) for name in attending}
            by_layer |= {name: own[index] for name, own in plans.items()}
            rows.append(BatchRow(self.memory, index, start, inputs[span], by_layer))
        return rows


class HybridModel(WitnessModel, HasInnerState, IsHybrid):
    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> Any:
        return _state_shapes(_layout(vllm_config))

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: Any) -> Any:
        return STATE_TYPES

    @classmethod
    def get_mamba_state_copy_func(cls) -> Any:
        return MambaStateCopyFuncCalculator.gated_delta_net_state_copy_func()


ModelRegistry.register_model(PLAIN, WitnessModel)
ModelRegistry.register_model(HYBRID, HybridModel)


def _layout(vllm_config: Any) -> Layout:
    own = getattr(vllm_config.model_config.hf_config, MODEL_KEY)
    return Layout(msgspec.convert(own["config"], config_class(own["family"], "vllm")))


def _attention(layout: Layout, layer: Layer) -> Any:
    window, backend = layer.window or None, backend_for(layer.block_tokens)
    return Attention(
        1, layout.head_size(layer), 1.0, per_layer_sliding_window=window, prefix=layer.name, attn_backend=backend
    )


def _state_shapes(layout: Layout) -> Any:
    conv = layout.conv_columns, layout.conv_width
    return conv[::-1] if is_conv_state_dim_first() else conv, (1, 1, layout.ssm_words)


def _words(tensor: Any) -> Any:
    return tensor.view(torch.int32).numpy()


def _plans(metadata: Any, counts: list[int]) -> list[StatePlan]:
    """The rows with drafts and the rows without are each numbered on their own."""
    masks, plans, num_seen = metadata.spec_sequence_masks, [], {False: 0, True: 0}
    for has_drafts, count in zip([False] * len(counts) if masks is None else masks.tolist(), counts, strict=False):
        index = num_seen[has_drafts]
        num_seen[has_drafts] += 1
        if has_drafts:  # the first block has the conv columns of them all, one after another
            blocks = metadata.spec_state_indices_tensor[index].tolist()
            skip = int(metadata.num_accepted_tokens[index]) - 1
            keeps = {depth + 1: Place(blocks[0], depth, blocks[depth]) for depth in range(count)}
            plans.append(StatePlan(Place(blocks[0], skip, blocks[skip]), keeps))
            continue
        block, checkpoint = int(metadata.non_spec_state_indices_tensor.numpy()[index]), metadata.checkpoint
        is_warm = index < metadata.num_decodes or bool(metadata.has_initial_state[index])
        keeps = {count: Place(block, 0, block)}
        if checkpoint and (offset := checkpoint.offsets[index]) and (other := int(checkpoint.state_indices[index])):
            keeps[offset] = Place(other, 0, other)
        plans.append(StatePlan(Place(block, 0, block) if is_warm else None, keeps))
    return plans
