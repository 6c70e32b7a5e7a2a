"""A connector such as a user would write, for one full-attention group. It runs in vLLM's environment."""

from dataclasses import dataclass
from itertools import takewhile

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata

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
