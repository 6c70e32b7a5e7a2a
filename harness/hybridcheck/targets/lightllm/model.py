"""The witness in place of LightLLM's model, on LightLLM's own KV and state pools."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybridcheck.core.errors import TargetFault
from hybridcheck.targets.lightllm.checkout import MODEL_CONFIG, Checkout
from hybridcheck.targets.toolkit.hooks import words
from hybridcheck.targets.toolkit.witness import Components, PoolWitness, cells
from hybridcheck_reference.config import UNWRITTEN, Config
from hybridcheck_reference.weights import VOCAB_SIZE


class Model:
    vocab_size = VOCAB_SIZE
    return_all_prompt_logics = False
    prefill_att_backend = decode_att_backend = prefill_att_backend1 = decode_att_backend1 = None

    def __init__(
        self, checkout: Checkout, config: Config, on_forward: Callable[[int, int, int, Components], None]
    ) -> None:
        """`on_forward` gets each request's row, the range that it ran, and what it wrote."""
        args, self._on_forward = checkout.args, on_forward
        self._output = checkout.module("common.basemodel.batch_objs").ModelOutput
        self._witness = PoolWitness(config)
        layout, linear_config = self._witness.layout, checkout.linear_config.load_from_args()
        self.mem_manager = checkout.module("common.kv_cache_mem_manager").Qwen3NextMemManager(
            size=config.device_tokens,
            dtype=torch.bfloat16,
            num_kv_heads=MODEL_CONFIG["num_key_value_heads"],
            head_dim=MODEL_CONFIG["head_dim"],
            full_att_layer_num=layout.kv_layers,
            linear_config=linear_config,
        )
        self.req_manager = checkout.module("common.req_manager").ReqManagerForMamba(
            args.running_max_req_size, args.max_req_total_len + 8, self.mem_manager, linear_config=linear_config
        )
        self.kv = words(self.mem_manager.kv_buffer, 2).fill_(UNWRITTEN)
        self.conv = words(self.req_manager.req_to_conv_state.buffer, 2).fill_(UNWRITTEN)
        self.ssm = words(self.req_manager.req_to_ssm_state.buffer, 2).fill_(UNWRITTEN)

    def forward(self, batch: Any) -> Any:
        """Like the real model, it enters the new slots in the request table and finds decode inputs by row."""
        next_tokens, offset = [], 0
        for index, (row, end) in enumerate(zip(batch.b_req_idx.tolist(), batch.b_seq_len.tolist(), strict=True)):
            start = int(batch.b_ready_cache_len[index]) if batch.is_prefill else end - 1
            new = slice(offset, offset := offset + end - start)
            self.req_manager.req_to_token_indexs[row, start:end] = batch.mem_indexes_cpu[new]
            pending = self.req_manager.req_sampling_params_manager.req_to_next_token_ids
            tokens = batch.input_ids[new] if batch.is_prefill else pending[row, :1]
            token, logits = self._witness.forward(tokens, self._slots(row, 0, end), self.kv, self._recurrent(row))
            self._on_forward(row, start, end, self.cells(row, start, end) | logits)
            next_tokens.append([token])
        return self._output(logits=torch.tensor(next_tokens))  # the stand-in sampler reads them back

    def cells(self, row: int, start: int, end: int) -> Components:
        return cells(self._slots(row, start, end), self.kv, self._recurrent(row))

    def _slots(self, row: int, start: int, end: int) -> Tensor:
        slots: Tensor = self.req_manager.req_to_token_indexs[row, start:end].long()
        if len(slots) and not 0 <= int(slots.min()) <= int(slots.max()) < self.kv.shape[1]:
            raise TargetFault("slot-out-of-range", f"row {row} of the request table names a slot outside the KV pool")
        return slots

    def _recurrent(self, row: int) -> tuple[Tensor, Tensor]:
        layout = self._witness.layout
        return self.conv[:, row].view(layout.linear_layers, layout.conv_columns, -1), self.ssm[:, row]
