"""The witness as an SGLang model. It plays the kernels: which slot and which snapshot is SGLang's decision."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any, cast

import msgspec
import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput

from hybridcheck.session import TargetFault, Witness, Words, current_node, one_hot_logits
from hybridcheck.simulator.patching import do_nothing
from hybridcheck_reference.config import config_class

from ..memory import BatchRow, Memory, States
from ..options import MODEL_KEY
from ..unified import UnifiedMemory


class WitnessModel(torch.nn.Module):
    runner: Any  # which its attention backend sets
    load_weights = set_dflash_layers_to_capture = do_nothing

    def __init__(self, config: Any, **options: object) -> None:
        super().__init__()
        self.config, own = config, getattr(config, MODEL_KEY)
        self.settings = cast(Any, msgspec.convert(own["config"], config_class(own["family"], "sglang")))
        self._witness = Witness(self.settings)

    @cached_property
    def memory(self) -> Memory:
        return (UnifiedMemory if self.settings.enable_unified_memory else Memory)(self.runner, self.settings)

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, forward_batch: Any, **options: object) -> Any:
        batch, is_verify = forward_batch, forward_batch.forward_mode.is_target_verify()
        forwards = self._split(input_ids.numpy(), positions.numpy(), batch, is_verify)
        if node := current_node():
            node.before_forward(forwards)
        mask = batch.mamba_track_mask
        is_tracked = self.memory.states and not is_verify and mask is not None and bool(mask.any())
        keeps_all = bool(is_tracked) and not batch.forward_mode.is_decode()
        first_states = [self._run(index, each, is_verify, keeps_all) for index, each in enumerate(forwards)]
        if keeps_all:
            self._track_prefill(batch, forwards, first_states)
        elif is_tracked:
            for buffer in (self.memory.cache.conv[0], self.memory.cache.temporal):
                buffer[:, batch.mamba_track_indices[mask]] = buffer[:, self._plan.mamba_cache_indices[mask].long()]
        tokens = [token for each in forwards for token in each.tokens]
        output = LogitsProcessorOutput(next_token_logits=one_hot_logits(tokens, self.config.vocab_size))
        if batch.capture_hidden_mode.need_capture():  # for a draft model
            output.hidden_states = input_ids[:, None].repeat(1, self.config.hidden_size).float()
        return output

    def get_input_embeddings(self) -> Any:
        return lambda tokens: torch.zeros(*tokens.shape, self.config.hidden_size)

    @property
    def lm_head(self) -> Any:
        """DFlash's hidden states are its tokens. A head with weights would be a matrix of the vocabulary squared."""

        def apply(head: object, hidden: torch.Tensor, bias: None) -> torch.Tensor:
            return one_hot_logits(hidden[:, 0].numpy(), self.config.vocab_size)

        return SimpleNamespace(quant_method=SimpleNamespace(apply=apply))

    def get_embed_and_head(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.zeros(1), torch.zeros(1)

    @property
    def _plan(self) -> Any:
        return self.runner.attn_backend.linear_attn_backend.forward_metadata

    def _split(self, inputs: Any, positions: Any, batch: Any, is_verify: bool) -> list[BatchRow]:
        rows, ends = batch.req_pool_indices.tolist(), batch.seq_lens.tolist()
        if is_verify:
            counts = [len(inputs) // len(rows)] * len(rows)
            ends = [end + counts[0] for end in ends]
        else:
            counts = [1] * len(rows) if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist()
        slots, memory = self.memory.checked(batch.out_cache_loc.numpy()), self.memory
        states = self._plan.mamba_cache_indices.tolist() if memory.states else [0] * len(rows)
        is_sound = len(rows) == len(ends) == len(counts) == len(states) and len(inputs) == len(slots) == sum(counts)
        expected = [position for end, count in zip(ends, counts, strict=False) for position in range(end - count, end)]
        if not is_sound or positions.tolist() != expected or min(counts) < 1 or min(expected) < 0:
            raise TargetFault("batch", "the rows, lengths, positions and slots of a batch do not agree with each other")
        places = {name: memory.new_places(name, batch) for name in memory.paged or ("kv",)}
        forwards, offset = [], 0
        for row, end, count, state in zip(rows, ends, counts, states, strict=True):
            if not (0 <= row < len(memory.table) and end <= memory.table.shape[1]):
                raise TargetFault("row-out-of-range", f"a batch runs up to {end} in a row {row}")
            new, offset = slice(offset, offset + count), offset + count
            own = {name: each[new] for name, each in places.items()}
            forwards.append(BatchRow(memory, row, state, end - count, own, inputs[new], count if is_verify else 1))
        return forwards

    def _run(self, index: int, row: BatchRow, is_verify: bool, keeps_all: bool) -> Words | None:
        """Returns the SSM state that it began with."""
        count, state = len(row.inputs), row.state()
        if state and not row.start:
            state[0][:] = 0  # the convolution is told that there is no past. The SSM kernel trusts its slot
        self._witness.run(row, state, count if keeps_all else 1)
        if not (state and self.memory.states):
            return None
        if is_verify:
            places = getattr(self._plan, "verify_scratch_rows", None)
            for step in range(count):
                place = index if places is None else int(places[index]), step
                self._draft_states.write(place, *row.state_after(step + 1))
        else:
            self.memory.states.write((row.state_slot,), *row.state_after(count))
        return state[1]

    @cached_property
    def _draft_states(self) -> States:
        return States(self.memory.cache.intermediate_conv_window[0], self.memory.cache.intermediate_ssm)

    def _track_prefill(self, batch: Any, forwards: list[BatchRow], first_states: list[Any]) -> None:
        """SGLang picks from the batch's conv inputs, and from the state before each block of each row."""
        assert self.memory.states
        inputs = np.concatenate([each.columns[:, -len(each.inputs) :] for each in forwards], 1)
        windows = np.ascontiguousarray(inputs[:, self._plan.track_conv_indices.numpy()])
        self.memory.states.conv[:, batch.mamba_track_indices[batch.mamba_track_mask].numpy()] = windows.view(np.int16)
        blocks = [
            np.concatenate([first[:, None], each.matrices[:, :-1]], 1)[:, :: self.settings.mamba_chunk_size]
            for each, first in zip(forwards, first_states, strict=True)
        ]
        pool = self.memory.cache.temporal.transpose(0, 1)
        states = torch.from_numpy(np.ascontiguousarray(np.concatenate(blocks, 1).swapaxes(0, 1))).view(pool.dtype)
        backend = self.runner.attn_backend.linear_attn_backend
        backend._track_mamba_state_extend(batch, states.view(1, -1, *pool.shape[1:]), pool, self._plan)


class WindowModel(WitnessModel):
    def get_attention_sliding_window_size(self) -> int | None:
        return self.sliding_layer_window_size(self.config) if self.settings.windowed else None

    @staticmethod
    def sliding_layer_window_size(config: Any) -> int:
        """SGLang's models do not count the token itself."""
        return int(config.sliding_window) - 1


PLAIN = ("LlamaForCausalLM", "DeepseekV2ForCausalLM", "DeepseekV4ForCausalLM")
EntryClass = [type(name, (WitnessModel,), {}) for name in PLAIN]
EntryClass += [type(name, (WindowModel,), {}) for name in ("Qwen2ForCausalLM", "Qwen3NextForCausalLM")]
