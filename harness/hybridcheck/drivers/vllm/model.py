"""The witness as a vLLM model. It follows the metadata that vLLM builds, as the kernels do."""

from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from hybridcheck.core.errors import TargetFault
from hybridcheck.drivers.vllm.forward import Forward
from hybridcheck.drivers.vllm.layout import Layer, Layout
from hybridcheck.drivers.vllm.memory import Memory, Place, Row, StatePlan
from hybridcheck.drivers.vllm.options import HYBRID, PLAIN, attention_layer
from hybridcheck.drivers.vllm.source import their
from hybridcheck_reference.weights import VOCAB_SIZE

LEAD = 20.0  # of the chosen token's logit
STATE_TYPES = (torch.float32, torch.float32)

AttentionBackend: Any = their.AttentionBackend
AttentionLayerBase: Any = their.AttentionLayerBase
AttentionMetadataBuilder: Any = their.AttentionMetadataBuilder
HasInnerState: Any = their.HasInnerState
IsHybrid: Any = their.IsHybrid
MambaBase: Any = their.MambaBase


class Builder(AttentionMetadataBuilder):
    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__(*arguments, **keywords)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        return common_attn_metadata


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float32]
    get_name = staticmethod(lambda: "CUSTOM")
    get_builder_cls = staticmethod(lambda: Builder)


class Attending(torch.nn.Module, AttentionLayerBase):
    def __init__(self, layout: Layout, layer: Layer) -> None:
        super().__init__()
        self._layout, self._layer = layout, layer

    def get_attn_backend(self) -> type:
        return Backend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        return attention_layer(self._layout, self._layer)


class Recurrent(torch.nn.Module, MambaBase):
    mamba_type = their.MambaAttentionBackendEnum.GDN_ATTN

    def __init__(self, layout: Layout, layer: Layer) -> None:
        super().__init__()
        self._layout = layout

    def get_state_shape(self) -> Any:
        return self._layout.state_shapes

    def get_state_dtype(self) -> Any:
        return STATE_TYPES

    def get_cache_checkpoint_alignment(self) -> Any:
        return self._layout.config.prefill_checkpoint_alignment


class Witness(torch.nn.Module):
    next_layout: ClassVar[Layout]  # vLLM builds the model, and passes nothing of ours to it
    batch: Any = None
    connector: Any = None

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.layout = layout = self.next_layout
        self.witness = Forward(layout)
        vllm_config.cache_config.mamba_block_size = layout.config.block_size if layout.recurrent else None
        self.by_name: dict[str, Any] = {
            layer.name: (Recurrent if layer.is_recurrent else Attending)(layout, layer) for layer in layout.layers
        }
        vllm_config.compilation_config.static_forward_context.update(self.by_name)

    @cached_property
    def memory(self) -> Memory:
        arrays = {each.name: (_words(self.by_name[each.name].kv_cache)[:, 0],) for each in self.layout.attending}
        states = {each.name: tuple(map(_words, self.by_name[each.name].kv_cache)) for each in self.layout.recurrent}
        return Memory(self.layout, arrays | states)

    def load_weights(self, weights: object) -> set[str]:
        return set()

    def embed_input_ids(self, input_ids: Any) -> Any:
        return input_ids

    def forward(
        self, input_ids: Any, positions: Any, intermediate_tensors: Any = None, inputs_embeds: Any = None
    ) -> Any:
        metadata, edges = their.get_forward_context().attn_metadata, self.batch.query_start_loc.tolist()
        try:
            rows = self._rows(input_ids.numpy().astype(np.int64), positions.tolist(), edges, metadata)
        except IndexError as error:
            raise TargetFault("batch", "a layer's metadata has fewer rows than its batch") from error
        is_connected = self.connector and self.connector.has_connector_metadata()
        for layer in self.layout.attending if is_connected else ():
            self.connector.wait_for_layer_load(layer.name)
        self.witness.run(rows)
        for layer in self.layout.attending if is_connected else ():
            self.connector.save_kv_layer(layer.name, self.by_name[layer.name].kv_cache, metadata[layer.name])
        chosen = np.zeros((len(input_ids), 1), np.float32)
        for row, end in zip(rows, edges[1:], strict=False):
            chosen[end - row.num_candidates : end, 0] = row.tokens
        return torch.from_numpy(chosen)

    def compute_logits(self, hidden_states: Any) -> Any:
        return torch.from_numpy(np.float32(LEAD) * (np.arange(VOCAB_SIZE) == hidden_states.numpy()))

    def _rows(self, inputs: Any, positions: list[int], edges: list[int], metadata: dict[str, Any]) -> list[Row]:
        attending, rids, rows = (
            {each.name: metadata[each.name] for each in self.layout.attending},
            self.batch.req_ids,
            [],
        )
        tables = {name: each.block_table_tensor.numpy() for name, each in attending.items()}
        slots = {name: each.slot_mapping.numpy() for name, each in attending.items()}
        lengths = metadata[self.layout.attending[0].name].seq_lens.tolist()
        counts, num_candidates = np.diff(edges)[: len(rids)].tolist(), np.diff(self.batch.cu_num_logits_np).tolist()
        plans = [_plans(metadata[each.name], counts) for each in self.layout.recurrent]
        for index, rid in enumerate(rids):
            span, start = slice(edges[index], edges[index + 1]), lengths[index] - counts[index]
            if positions[span] != [*range(start, lengths[index])] or start < 0 or counts[index] < 1:
                raise TargetFault("batch", "the lengths and the positions of a batch do not agree with each other")
            own = (
                {name: each[index] for name, each in tables.items()},
                {name: each[span] for name, each in slots.items()},
            )
            states = [each[index] for each in plans]
            rows.append(Row(self.memory, rid, start, inputs[span], max(1, num_candidates[index]), *own, states))
        return rows


class HybridWitness(Witness, HasInnerState, IsHybrid):
    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> Any:
        return cls.next_layout.state_shapes

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: Any) -> Any:
        return STATE_TYPES

    @classmethod
    def get_mamba_state_copy_func(cls) -> Any:
        return their.MambaStateCopyFuncCalculator.gated_delta_net_state_copy_func()


their.ModelRegistry.register_model(PLAIN, Witness)
their.ModelRegistry.register_model(HYBRID, HybridWitness)


def _words(tensor: Any) -> Any:
    return tensor.view(torch.int32).numpy()


def _plans(metadata: Any, counts: list[int]) -> list[StatePlan]:
    """The rows with drafts and the rows without are each numbered on their own."""
    masks, plans, num_seen = metadata.spec_sequence_masks, [], [0, 0]
    for has_drafts, count in zip([False] * len(counts) if masks is None else masks.tolist(), counts, strict=False):
        index = num_seen[has_drafts]
        num_seen[has_drafts] += 1
        if has_drafts:  # the first block has the conv columns of them all, one after another
            blocks, skip = (
                metadata.spec_state_indices_tensor[index].tolist(),
                int(metadata.num_accepted_tokens[index]) - 1,
            )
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
