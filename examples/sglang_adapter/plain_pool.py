"""DeepSeek-V4's rows in a pool that SGLang can make at any geometry."""

import torch
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from hybridcheck import DeepseekV4Config
from hybridcheck.drivers.sglang.v4_pools import IN_WINDOW_PAGES, Shapes, Slots, V4Pool, as_bytes, paged

ON_CPU = {"device": "cpu", "enable_memory_saver": False}


class PlainPool(V4Pool):
    """`SWAKVPool`, for any other geometry: each layer of each component is a layer there, with a row per token."""

    def __init__(self, config: DeepseekV4Config, shapes: Shapes, window_tokens: int) -> None:
        super().__init__(config, shapes)
        names = [name for name, (num_layers, _) in shapes.items() for _ in range(num_layers)]
        windowed = [layer for layer, name in enumerate(names) if name in IN_WINDOW_PAGES]
        full = [layer for layer in range(len(names)) if layer not in windowed]
        words = max(width for _, width in shapes.values()) // 4
        self.pool = SWAKVPool(
            config.device_tokens, window_tokens, config.page_size, torch.float32, 1, words, windowed, full, "cpu"
        )
        self.views = {name: [] for name in shapes}
        for layer, name in enumerate(names):
            self.views[name].append(
                [paged(as_bytes(half), config.page_size) for half in self.pool.get_kv_buffer(layer)]
            )

    def locate(self, component: str, slots: Slots, positions: Slots, request_row: int) -> Slots:
        return self.window_slots(slots) if component in IN_WINDOW_PAGES else slots
