"""An allocator that lists the first slot of each free page."""

import numpy as np
import torch
from lightllm.server.router.dynamic_prompt.shared_arr import SharedInt
from lightllm.utils.dist_utils import get_current_rank_in_node
from lightllm.utils.envs_utils import get_env_start_args, get_unique_server_name


class KvCacheAllocator:
    def __init__(self, size):
        self.size, self.page_size = size, get_env_start_args().page_size
        self.shared = SharedInt(f"{get_unique_server_name()}_mem_manger_can_use_token_num_{get_current_rank_in_node()}")
        self.free_all()

    def alloc(self, need_size):
        assert need_size <= self.can_use_mem_size
        top = (self.size - self.can_use_mem_size) // self.page_size
        pages = self.free_pages[top : top + need_size // self.page_size]
        self._count(-len(pages) * self.page_size)
        return torch.from_numpy((pages[:, None] + np.arange(self.page_size, dtype=np.int32)).ravel())

    def release_pages(self, pages):
        top = (self.size - self.can_use_mem_size) // self.page_size
        self.free_pages[top - len(pages) : top] = pages
        self._count(len(pages) * self.page_size)

    def free_all(self):
        self.free_pages, self.can_use_mem_size = np.arange(0, self.size, self.page_size, dtype=np.int32), 0
        self._count(self.size)

    def _count(self, change):
        self.can_use_mem_size += change
        self.shared.set_value(self.can_use_mem_size)
