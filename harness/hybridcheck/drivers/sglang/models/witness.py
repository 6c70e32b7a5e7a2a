"""The witness as an SGLang model. It plays the kernels: which slot and which snapshot is SGLang's decision."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, cast

import msgspec
import numpy as np
import torch

from hybridcheck.core.errors import TargetFault
from hybridcheck.drivers.sglang.memory import Memory, RequestRows, States, Words
from hybridcheck.drivers.sglang.options import MODEL_KEY
from hybridcheck.drivers.sglang.source import their
from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.models import Output, RowStep, Step
from hybridcheck_engine.models.v4_witness import PagedV4Witness
from hybridcheck_engine.models.witness import PagedWitness
from hybridcheck_kernels import load_ops
from hybridcheck_reference.config import config_class
from hybridcheck_reference.weights import VOCAB_SIZE
from hybridcheck_reference.weights.witness import witness_layout

LEAD = 20.0  # of the chosen token's logit


@dataclass
class Forward:
    """One request's part of a batch."""

    rows: RequestRows
    end: int
    inputs: Any
    state_slot: int
    num_candidates: int
    output: Any = None


class Watcher(Protocol):
    def before_forward(self, forwards: list[Forward]) -> None: ...


class Witness(torch.nn.Module):
    watcher: Watcher | None = None

    def __init__(self, config: Any, **options: object) -> None:
        super().__init__()
        self.config, own = config, getattr(config, MODEL_KEY)
        self.settings = cast(Any, msgspec.convert(own["config"], config_class(own["family"], "sglang")))
        hardware = Hardware(torch.device("cpu"), load_ops("torch"))
        self._model: Any = (
            PagedV4Witness(self.settings, hardware)
            if self.settings.family.is_compressed
            else PagedWitness(witness_layout(self.settings), hardware)
        )

    def attach(self, runner: Any) -> None:
        self._runner = runner

    def load_weights(self, weights: object) -> None:
        pass

    @cached_property
    def memory(self) -> Memory:
        return Memory(self._runner, self.settings)

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, forward_batch: Any, **options: object) -> Any:
        batch, is_verify = forward_batch, forward_batch.forward_mode.is_target_verify()
        forwards, tokens = self._split(input_ids.numpy(), positions.numpy(), batch, is_verify), []
        if self.watcher:
            self.watcher.before_forward(forwards)
        mask = batch.mamba_track_mask
        is_tracked = self.memory.states and not is_verify and mask is not None and bool(mask.any())
        keeps_all = bool(is_tracked) and not batch.forward_mode.is_decode()
        first_states = [self._run(index, each, is_verify, keeps_all) for index, each in enumerate(forwards)]
        if keeps_all:
            self._track_prefill(batch, forwards, first_states)
        elif is_tracked:
            for buffer in (self.memory.cache.conv[0], self.memory.cache.temporal):
                buffer[:, batch.mamba_track_indices[mask]] = buffer[:, self._plan.mamba_cache_indices[mask].long()]
        for each in forwards:
            tokens += each.output.tokens[-each.num_candidates :]
        logits = np.zeros((len(tokens), VOCAB_SIZE), np.float32)
        logits[range(len(tokens)), tokens] = LEAD
        return their.LogitsProcessorOutput(next_token_logits=torch.from_numpy(logits))

    @property
    def _plan(self) -> Any:
        return self._runner.attn_backend.linear_attn_backend.forward_metadata

    def _split(self, inputs: Any, positions: Any, batch: Any, is_verify: bool) -> list[Forward]:
        rows, ends = batch.req_pool_indices.tolist(), batch.seq_lens.tolist()
        if is_verify:
            counts = [len(inputs) // len(rows)] * len(rows)
            ends = [end + counts[0] for end in ends]
        else:
            counts = [1] * len(rows) if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist()
        slots, memory = self.memory.checked(batch.out_cache_loc.numpy()), self.memory
        states = self._plan.mamba_cache_indices.tolist() if memory.states else [0] * len(rows)
        is_sound = len(rows) == len(ends) == len(counts) == len(states) and len(inputs) == len(slots) == sum(counts)
        due = [position for end, count in zip(ends, counts, strict=False) for position in range(end - count, end)]
        if not is_sound or positions.tolist() != due or min(counts) < 1 or min(due) < 0:
            raise TargetFault("batch", "the rows, lengths, positions and slots of a batch do not agree with each other")
        forwards, offset = [], 0
        for row, end, count, state in zip(rows, ends, counts, states, strict=True):
            if not (0 <= row < len(memory.table) and end <= memory.table.shape[1]):
                raise TargetFault("row-out-of-range", f"a batch runs up to {end} in a row {row}")
            new, offset = slice(offset, offset + count), offset + count
            own = RequestRows(memory, row, end - count, slots[new])
            forwards.append(Forward(own, end, inputs[new].astype(np.int64), state, count if is_verify else 1))
        return forwards

    def _run(self, index: int, forward: Forward, is_verify: bool, keeps_all: bool) -> Words | None:
        """Returns the SSM state that it began with."""
        rows, count, states = forward.rows, len(forward.inputs), self.memory.states
        if self.memory.v4:
            forward.output = self._model.forward(RowStep(forward.inputs, rows.start, rows, forward.num_candidates))
            return None
        kv, state = rows.read_words("kv", 0, forward.end), states.read(forward.state_slot) if states else None
        if state and not rows.start:
            state[0][:] = 0  # the convolution is told that there is no past. The SSM kernel trusts its slot
        wanted, window = count if keeps_all else forward.num_candidates, rows if self.settings.windowed else None
        output: Output = self._model.forward(Step(forward.inputs, np.arange(forward.end), kv, state, wanted, window))
        rows.write_words("kv", rows.start, kv[:, rows.start :])
        forward.output = output
        if not (states and state and output.recurrent):
            return None
        columns, matrices, width = *map(np.asarray, output.recurrent), state[0].shape[1]
        if not is_verify:
            states.write((forward.state_slot,), columns[:, -width:], matrices[:, -1])
        for step in range(count) if is_verify else ():
            places = getattr(self._plan, "verify_scratch_rows", None)
            place = index if places is None else int(places[index]), step
            self._draft_states.write(place, columns[:, step + 1 :][:, :width], matrices[:, step])
        return state[1]

    @cached_property
    def _draft_states(self) -> States:
        return States(self.memory.cache.intermediate_conv_window[0], self.memory.cache.intermediate_ssm)

    def _track_prefill(self, batch: Any, forwards: list[Forward], first_states: list[Any]) -> None:
        """SGLang picks from the batch's conv inputs, and from the state before each block of each row."""
        assert self.memory.states
        inputs = np.concatenate([each.output.recurrent[0][:, -len(each.inputs) :] for each in forwards], 1)
        windows = np.ascontiguousarray(inputs[:, self._plan.track_conv_indices.numpy()])
        self.memory.states.conv[:, batch.mamba_track_indices[batch.mamba_track_mask].numpy()] = windows.view(np.int16)
        blocks = [
            np.concatenate([first[:, None], each.output.recurrent[1][:, :-1]], 1)[:, :: self.settings.mamba_chunk_size]
            for each, first in zip(forwards, first_states, strict=True)
        ]
        pool = self.memory.cache.temporal.transpose(0, 1)
        states = torch.from_numpy(np.ascontiguousarray(np.concatenate(blocks, 1).swapaxes(0, 1))).view(pool.dtype)
        backend = self._runner.attn_backend.linear_attn_backend
        backend._track_mamba_state_extend(batch, states.view(1, -1, *pool.shape[1:]), pool, self._plan)


class Qwen2ForCausalLM(Witness):
    def get_attention_sliding_window_size(self) -> int:
        return self.sliding_layer_window_size(self.config)

    @staticmethod
    def sliding_layer_window_size(config: Any) -> int:
        """SGLang's models do not count the token itself."""
        return int(config.sliding_window) - 1


PLAIN = ("LlamaForCausalLM", "DeepseekV2ForCausalLM", "Qwen3NextForCausalLM", "DeepseekV4ForCausalLM")
EntryClass = [Qwen2ForCausalLM, *(type(name, (Witness,), {}) for name in PLAIN)]
