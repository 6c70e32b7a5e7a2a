"""A connector such as a user would write, for one full-attention group. It runs in vLLM's environment."""

from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata

from hybridcheck import Retains

STORED = {}  # by layer, and by the key of the block


@dataclass
class Copies(KVConnectorMetadata):
    loads: list
    saves: list


class Remembering(KVConnectorBase_V1):
    shift = 0

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.size, self.loads, self.requests = vllm_config.cache_config.block_size, [], {}
        self.first = {}  # the block at which each request's load begins
        STORED.clear()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        keys = request.block_hashes[: (request.num_tokens - 1) // self.size]
        found = len([*takewhile(lambda key: any(key in blocks for blocks in STORED.values()), keys)]) * self.size
        self.first[request.request_id] = num_computed_tokens // self.size
        return max(0, found - num_computed_tokens), False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        self.requests[request.request_id] = request
        first = self.first.pop(request.request_id, 0)
        pairs = [*zip(request.block_hashes, blocks.get_block_ids()[0], strict=False)]
        self.loads += pairs[first : first + num_external_tokens // self.size]

    def build_connector_meta(self, scheduler_output):
        saves = []
        for new in scheduler_output.scheduled_new_reqs:
            count = (new.num_computed_tokens + scheduler_output.num_scheduled_tokens[new.req_id]) // self.size
            saves += zip(self.requests[new.req_id].block_hashes[:count], new.block_ids[0], strict=False)
        copies, self.loads = Copies(self.loads, saves), []
        return copies

    def register_kv_caches(self, kv_caches):
        self.caches = kv_caches

    def start_load_kv(self, forward_context, **keywords):
        pass

    def wait_for_layer_load(self, layer_name):
        for key, block in self._get_connector_metadata().loads:
            self.caches[layer_name][block + self.shift] = STORED[layer_name][key]

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **keywords):
        for key, block in self._get_connector_metadata().saves:
            STORED.setdefault(layer_name, {})[key] = kv_layer[block].clone()

    def wait_for_save(self):
        pass


class OffByOne(Remembering):
    shift = 1


class OnlyBlocksOfEight(Remembering):
    def register_kv_caches(self, kv_caches):
        if self.size != 8:
            raise ValueError("it takes blocks of 8 tokens")
        super().register_kv_caches(kv_caches)


class Forgetting(Remembering):
    def save_kv_layer(self, *arguments, **keywords):
        pass


class OnAStream(Remembering):
    """Its stores go to page-locked memory on a stream of its own. It forgets to hold their blocks meanwhile."""

    def start_load_kv(self, forward_context, **keywords):
        if self._get_connector_metadata().loads:
            torch.cuda.synchronize()

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **keywords):
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for key, block in self._get_connector_metadata().saves:
                pinned = torch.empty(kv_layer[block].shape, dtype=kv_layer.dtype)
                torch.cuda.cudart().cudaHostRegister(pinned.data_ptr(), pinned.nbytes, 0)
                STORED.setdefault(layer_name, {})[key] = pinned.copy_(kv_layer[block], non_blocking=True)


def before_start(connector):
    """The hooks, for `connector_hooks: own_connector`."""
    connector.retains = Retains(page_tokens=8, every_tokens=8)
    if record := connector.options.get("record"):
        with Path(record).open("a") as file:
            print(connector.options["folder"], len([*connector.folder.iterdir()]), file=file)
        (connector.folder / "used").touch()
