"""Process groups. torch is told of one rank, once, and every server borrows those groups. Two ranks get copies."""

from contextlib import AbstractContextManager, nullcontext
from copy import copy
from itertools import count
from typing import Any

import torch

from hybridcheck.session import after, current_node, replace_everywhere
from hybridcheck.simulator import collectives
from hybridcheck.simulator.patching import do_nothing, patch
from hybridcheck.simulator.stdlib import Lock
from hybridcheck.simulator.world import world

OF_ALL_RANKS = ("world_group", "tp_group", "attn_tp_group", "moe_tp_group")


def install() -> None:
    from sglang.srt.distributed import parallel_state
    from sglang.srt.distributed.bootstrap import init_parallel_runtime, maybe_init_shared_mooncake_transfer_engine
    from sglang.srt.runtime_context import get_parallel

    groups: dict[str, Any] = {}
    building = Lock()  # two ranks start side by side, and the first may wait as it builds

    def passed_on(**options: Any) -> None:
        with building:
            if not groups:
                alone: AbstractContextManager[Any] = nullcontext(options["server_args"])
                with current_node().as_one_rank() if world.process.member else alone as args:
                    init_parallel_runtime(**options | {"server_args": args})
                    groups.update(get_parallel()._stamp)
        get_parallel()._stamp.update(_for_this_rank(groups) if world.process.member else groups)
        if world.process.member:  # a draft worker swaps the groups in this module, and may wait for a rank meanwhile
            world.process.own_globals(parallel_state)
            world.process.take_over()
        maybe_init_shared_mooncake_transfer_engine(gpu_id=0)

    replace_everywhere(init_parallel_runtime, passed_on, is_wrapped=True)
    patch(torch.distributed, all_reduce=do_nothing, barrier=do_nothing)  # of one rank
    collectives.share_one_group()
    collectives.install_for_members()


def count_tree_nodes_apart() -> None:
    """For the running rank. Ranks compare their nodes' IDs, which the Python core takes from a counter in its class."""
    from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeNode

    ids = count()
    after(UnifiedTreeNode, "__init__", lambda instance: setattr(instance, "id", next(ids)))


def _for_this_rank(stamp: dict[str, Any]) -> dict[str, Any]:
    member, groups = world.process.member, {name: each for name, each in stamp.items() if name.endswith("_group")}
    for name in (name for name in OF_ALL_RANKS if name in groups):
        groups[name] = group = copy(groups[name])
        patch(
            group,
            rank=member.rank,
            rank_in_group=member.rank,
            ranks=[*member.everyone],
            world_size=len(member.everyone),
        )
        patch(group, cpu_group=member.new_group(), device_group=member.new_group())
    return groups
