"""Attention states and their manager, written from a description of LightLLM's, with the same names."""

from collections import deque
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from lightllm.common.basemodel.triton_kernel.destindex_copy_kv import destindex_copy_kv
from lightllm.common.kv_cache_mem_manager.allocator import KvCacheAllocator
from lightllm.utils.dist_utils import get_current_rank_in_dp, get_current_rank_in_node
from lightllm.utils.envs_utils import get_env_start_args, get_unique_server_name
from lightllm.utils.shm_utils import create_or_link_shm


@triton.jit
def _copy_rows(sources, targets, count, SIZE: tl.constexpr, STRIDES: tl.constexpr, BLOCK: tl.constexpr):
    """By tables of addresses, and with arguments by keyword, as the real ones are."""
    row, lanes = tl.program_id(axis=0), tl.arange(start=0, end=BLOCK)
    source = tl.load(pointer=sources + row).to(dtype=tl.pointer_type(element_ty=tl.uint8))
    target = tl.load(pointer=targets + row).to(dtype=tl.pointer_type(element_ty=tl.uint8))
    for first in tl.range(0, tl.cast(input=SIZE, dtype=tl.int64), BLOCK, num_stages=1):
        mask = (first + lanes < SIZE) & (row < count)
        values = tl.load(pointer=source + (first + lanes) * STRIDES[0], mask=mask, other=0)
        tl.store(pointer=target + (first + lanes) * STRIDES[1], value=values, mask=mask)


def copy_rows(source, target):
    tables = (torch.tensor([row.data_ptr() for row in each], device="cpu").cuda() for each in (source, target))
    _copy_rows[(len(source),)](*tables, len(source), source[0].nbytes, (1, 1), 1024)


def as_bytes(*tensors):
    return torch.cat([each.contiguous().view(-1).view(torch.uint8) for each in tensors])


def from_bytes(page, *likes):
    sizes = [each.nbytes for each in likes]
    parts = page[: sum(sizes)].split(sizes)
    return [part.clone().view(like.dtype).view(like.shape) for part, like in zip(parts, likes, strict=True)]


class StatePageAllocator:
    def __init__(self, size, reserved_slots=0):
        self.size, self.capacity = size, size - reserved_slots
        self._free = deque(range(self.capacity))

    @property
    def free_count(self):
        return len(self._free)

    def alloc(self, count):
        return [self._free.popleft() for _ in range(count)] if count <= self.free_count else None

    def free(self, page_slot_ids):
        self._free.extend(page_slot_ids)


class State:
    def contains_logical_layer(self, layer):
        return layer in self.layers


class GQAState(State):
    def __init__(self, layers, config):
        self.layers, self.heads, self.dtype = layers, config.full_att_num_kv_heads, config.full_att_dtype
        self.head_dim = config.full_att_head_dim

    def allocate_storage(self, count):
        shape = len(self.layers), count + get_env_start_args().page_size, self.heads, self.head_dim
        self.k_storage, self.v_storage = (torch.empty(shape, dtype=self.dtype, device="cuda") for _ in "kv")

    def get_layer_view(self, layer):
        return self.k_storage[self.layers.index(layer)], self.v_storage[self.layers.index(layer)]

    def write_full_att_kv(self, logical_layer_id, token_indices, kv):
        for part, pool in zip(kv.split(self.heads, 1), self.get_layer_view(logical_layer_id), strict=True):
            destindex_copy_kv(part, token_indices, pool)


class GDNState(State):
    def __init__(self, layers, config, rows):
        self.layers, self.config, self.width = layers, config, config.conv_kernel_size - 1
        self.stride = (drafts := get_env_start_args().mtp_step) + 1
        self.conv_state = self._zeros("conv", len(layers), rows, config.get_conv_dim(), self.width + drafts)
        self.ssm_state = self._zeros("ssm", len(layers), rows * self.stride, *config.get_ssm_state_shape())
        self.mtp_state_index = torch.zeros(rows, dtype=torch.int32, device="cuda") if drafts else None

    def make_pool(self, size):
        conv, ssm = self.runtime(0)
        conv, ssm = self._zeros("conv", size, *conv.shape), self._zeros("ssm", size, *ssm.shape)
        return SimpleNamespace(conv_state=conv, ssm_state=ssm) if size else None

    def get_layer_view(self, layer):
        return self.conv_state[self.layers.index(layer)], self.ssm_state[self.layers.index(layer)]

    def runtime(self, row):
        return self.conv_state[:, row, :, : self.width], self.ssm_state[:, row * self.stride]

    def page(self, kind, slot):
        pool = self.big_pages_pool if kind == "big" else self.small_pages_pool
        return pool.conv_state[slot], pool.ssm_state[slot]

    def put(self, row, conv, ssm):
        self.conv_state[:, row, :, : self.width] = conv
        self.ssm_state[:, row * self.stride] = ssm
        if self.mtp_state_index is not None:
            self.mtp_state_index[row] = 0

    def _zeros(self, kind, *shape):
        return torch.zeros(shape, dtype=getattr(self.config, f"{kind}_state_dtype"), device="cuda")


class AttentionStateManager:
    def __init__(self):
        self.full_states = []

    def get_full_attention_states(self, role=None):
        return tuple(self.full_states)

    def get_bounded_attention_states(self, role=None):
        return (self.gdn,)

    def state_of(self, layer):
        return next(each for each in (self.gdn, *self.full_states) if each.contains_logical_layer(layer))

    def initialize_storage(self, args, token_capacity):
        for state in self.full_states:
            state.allocate_storage(token_capacity)
        self.pools = [pool for state in self.full_states for pool in (state.k_storage, state.v_storage)]
        self.full_att_allocator, small = KvCacheAllocator(token_capacity), args.linear_att_cache_size
        big = triton.cdiv(token_capacity, args.linear_att_hash_page_size * args.linear_att_page_block_num) + 2
        self.bounded_att_big_page_allocator = StatePageAllocator(big, reserved_slots=2)
        self.bounded_att_small_page_allocator = StatePageAllocator(small) if small else None
        self.gdn.big_pages_pool, self.gdn.small_pages_pool = self.gdn.make_pool(big), self.gdn.make_pool(small)

    def copy_full_att_tokens(self, source, target):
        for pool in self.pools:
            pool[:, target.long()] = pool[:, source.long()]

    def save(self, row, kind, slot):
        (conv, ssm), (conv_page, ssm_page) = self.gdn.runtime(row), self.gdn.page(kind, slot)
        conv_page.copy_(conv)
        copy_rows(ssm, ssm_page)

    def restore(self, row, kind, slot):
        self.gdn.put(row, *self.gdn.page(kind, slot))

    def write_req_to_cpu(self, slots, pages, indexes, readies, checkpoints):
        for chunk, index, is_ready, place in zip(self._chunks(slots), indexes, readies, checkpoints, strict=True):
            if index != -1 and not is_ready:
                content = as_bytes(*self.gdn.page(*place), *(pool[:, chunk] for pool in self.pools))
                self._share(pages, index)[: len(content)] = content

    def read_req_from_cpu(self, slots, pages, indexes, checkpoints, row):
        for chunk, index, slot in zip(self._chunks(slots), indexes, [*checkpoints, None], strict=False):
            likes = *self.gdn.runtime(row), *(pool[:, chunk] for pool in self.pools)
            conv, ssm, *kv = from_bytes(self._share(pages, index), *likes)
            for pool, rows in zip(self.pools, kv, strict=True):
                pool[:, chunk] = rows
            for part, value in zip(self.gdn.page("big", slot) if slot is not None else (), (conv, ssm), strict=False):
                part.copy_(value)
        self.gdn.put(row, conv, ssm)

    def publish(self):
        content = ForkingPickler.dumps(self).tobytes()
        name = f"{get_unique_server_name()}_states_{get_current_rank_in_node()}"
        self._published = create_or_link_shm(name=name, expected_size=len(content), force_mode="create")
        self._published.buf[: len(content)] = content

    @staticmethod
    def load(rank):
        shm = create_or_link_shm(name=f"{get_unique_server_name()}_states_{rank}", expected_size=-1, force_mode="link")
        return ForkingPickler.loads(shm.buf.tobytes())

    def alloc_pd_pages(self, page_num, page_size):
        ranks = self.gdn.config.tp_world_size
        kv, state = sum(pool[:, 0].nbytes for pool in self.pools), sum(each.nbytes for each in self.gdn.runtime(0))
        shape = page_num, 1, 1, 1, ranks * max(kv * page_size, state)
        self.pd_pages = torch.empty(shape, dtype=torch.uint8, device="cuda")
        return self.pd_pages

    def write_to_pd_page(self, mem_indexes, page_index, dp_index, mem_managers, dp_world_size, **which):
        ranks = mem_managers[dp_index * dp_world_size :][:dp_world_size]
        content = as_bytes(*self._whole(ranks, mem_indexes, **which))
        self.pd_pages[page_index].view(-1)[: len(content)] = content

    def read_from_pd_page(self, mem_indexes, page_index, dp_index, mem_managers, dp_world_size, **which):
        ranks = mem_managers[dp_index * dp_world_size :][:dp_world_size]
        whole = from_bytes(self.pd_pages[page_index].view(-1), *self._whole(ranks, mem_indexes, **which))
        for index, rank in enumerate(ranks):
            if which.get("page_kind", "kv") == "kv":
                for pool, rows in zip(rank.pools, whole, strict=True):
                    pool[:, mem_indexes] = rows.chunk(len(ranks), 2)[index]
            else:
                *conv, ssm = (each.chunk(len(ranks), 1)[index] for each in whole)
                rank.gdn.put(which["req_idx"], torch.cat(conv, 1), ssm)

    def _whole(self, ranks, slots, page_kind="kv", req_idx=None):
        """With the heads of all ranks, so that the other side may have another number of them."""
        if page_kind == "kv":
            pools = zip(*(rank.pools for rank in ranks), strict=True)
            return [torch.cat([pool[:, slots] for pool in each], 2) for each in pools]
        keys = self.gdn.config.num_linear_k_heads * self.gdn.config.head_linear_k_dim
        states = (rank.gdn.runtime(req_idx) for rank in ranks)
        parts = [(*conv.tensor_split([keys, 2 * keys], 1), ssm) for conv, ssm in states]
        return [torch.cat(each, 1) for each in zip(*parts, strict=True)]

    def _chunks(self, slots):
        return slots.long().split(get_env_start_args().cpu_cache_token_page_size)

    def _share(self, pages, index):
        return pages[index].view(self.gdn.config.tp_world_size, -1)[get_current_rank_in_dp()]
