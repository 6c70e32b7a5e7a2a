"""Overwrites what is freed, or stale bytes could pass for restored ones."""

from functools import partial
from typing import Any

import torch

from hybridcheck.session import Probe, after
from hybridcheck_reference.config import FREED

from ..node import Server
from ..pools import Shard


class Poison(Probe[Server]):
    def attach(self) -> None:
        for rank in self.node.ranks:
            tree = rank.backend.radix_cache
            after(rank.shard.memory.allocator, "free", partial(_poison_slots, rank.shard))
            after(rank.backend.model.req_manager.req_list, "free", partial(_poison_row, rank.shard))
            for pool in (tree.linear_att_big_page_buffers, tree.linear_att_small_page_buffers):
                after(pool, "free_state_cache", partial(_poison_checkpoints, pool))


def _poison_slots(shard: Shard, free_index: Any) -> None:
    shard.poison_slots(shard.checked(torch.as_tensor(free_index, dtype=torch.int64).numpy(), "what is freed"))


def _poison_row(shard: Shard, index: int) -> None:
    shard.poison_state(index)


def _poison_checkpoints(pool: Any, free_indexes: list[int]) -> None:
    for part in (part for slot in free_indexes for part in pool.get_state_cache(slot)):
        part.view(torch.uint8).view(-1).view(torch.int32).fill_(FREED)


PROBE = Poison
