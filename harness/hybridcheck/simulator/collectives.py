"""torch.distributed between ranks that are threads of the `world`. Each rank's process has a `Member`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from hybridcheck.core.errors import TargetFault
from hybridcheck.simulator.patching import do_nothing, patch
from hybridcheck.simulator.placeholders import Anything
from hybridcheck.simulator.world import Task, world


class Group(tuple[int, ...]):
    """Its ranks. Two groups of the same ranks meet apart, as when two threads each have one."""

    number = 0


@dataclass
class Meeting:
    call: str
    values: dict[int, Any] = field(default_factory=dict)
    waiters: list[Task] = field(default_factory=list)


@dataclass(frozen=True)
class Member:
    rank: int
    everyone: tuple[int, ...]
    meetings: dict[object, Meeting]  # those that are still open, shared by all ranks
    _numbers: Iterator[int] = field(default_factory=lambda: count(1))

    def new_group(self, ranks: Sequence[int] = ()) -> Group:
        """All ranks make their groups in one order."""
        (group := Group(ranks or self.everyone)).number = next(self._numbers)
        return group

    def meet(self, call: str, group: Group | None, value: object) -> dict[int, Any]:
        """Every rank's value, once all of the group have come."""
        if len(group := group or Group(self.everyone)) == 1:
            return {self.rank: value}
        meeting = self.meetings.setdefault(key := (group, group.number), Meeting(call))
        if meeting.call != call:
            raise TargetFault("ranks-disagree", f"rank {self.rank} is in {call} while another is in {meeting.call}")
        meeting.values[self.rank] = value
        if len(meeting.values) == len(group):
            world.wake(self.meetings.pop(key).waiters)
        world.wait(lambda: len(meeting.values) == len(group), meeting.waiters)
        return dict(sorted(meeting.values.items()))


def install() -> None:
    patch(torch.distributed, init_process_group=Anything, **_calls())


def share_one_group() -> None:
    """For a process in which torch knows of one rank. Each group of gloo's own would keep a thread polling."""
    patch(torch.distributed, new_group=lambda *arguments, **keywords: torch.distributed.group.WORLD)
    patch(torch.distributed, destroy_process_group=do_nothing)


def install_for_members() -> None:
    """A process that is no member, and a group that is not one of these, keep what torch has now."""

    def either(ours: Callable[..., Any], upstream: Callable[..., Any]) -> Callable[..., Any]:
        def passed_on(*arguments: Any, **keywords: Any) -> Any:
            is_upstream = any(
                isinstance(each, torch.distributed.ProcessGroup) for each in (*arguments, *keywords.values())
            )
            return (upstream if is_upstream or not world.process.member else ours)(*arguments, **keywords)

        return passed_on

    patch(
        torch.distributed, **{name: either(call, getattr(torch.distributed, name)) for name, call in _calls().items()}
    )


def _calls() -> dict[str, Callable[..., Any]]:
    return {
        "new_group": _new_group,
        "get_rank": _rank,
        "get_world_size": _size,
        "get_process_group_ranks": lambda group: [*group],
        "barrier": _barrier,
        "monitored_barrier": _barrier,
        "broadcast": _broadcast,
        "broadcast_object_list": _broadcast_objects,
        "all_reduce": _all_reduce,
        "all_gather_into_tensor": _all_gather,
        "all_gather_object": _all_gather_objects,
    }


def _member() -> Member:
    member: Member = world.process.member
    return member


def _new_group(ranks: Sequence[int] = (), *arguments: object, **keywords: object) -> Group:
    return _member().new_group(ranks)


def _rank(group: Group | None = None) -> int:
    return (group or _member().everyone).index(_member().rank)


def _size(group: Group | None = None) -> int:
    return len(group or _member().everyone)


def _barrier(group: Group | None = None, *arguments: object, **keywords: object) -> None:
    _member().meet("a barrier", group, None)


def _broadcast(tensor: Tensor, src: int = 0, group: Group | None = None, *arguments: object, **keywords: Any) -> None:
    tensor.copy_(_sent(_member().meet("a broadcast", group, tensor.clone()), src, keywords.get("group_src")))


def _broadcast_objects(objects: list[Any], src: int = 0, group: Group | None = None, **keywords: Any) -> None:
    objects[:] = _sent(_member().meet("a broadcast of objects", group, [*objects]), src, keywords.get("group_src"))


def _sent(values: dict[int, Any], rank: int, place: int | None) -> Any:
    by_source, source = (values, rank) if place is None else (dict(enumerate(values.values())), place)
    if source not in by_source:
        raise TargetFault("ranks-disagree", f"a broadcast comes from rank {source}, which is not in its group")
    return by_source[source]


def _all_reduce(
    tensor: Tensor, op: Any = None, group: Group | None = None, *arguments: object, **keywords: object
) -> None:
    values = torch.stack([*_member().meet("an all-reduce", group, tensor.clone()).values()])
    kinds = torch.distributed.ReduceOp
    tensor.copy_(values.amax(0) if op == kinds.MAX else values.amin(0) if op == kinds.MIN else values.sum(0))


def _all_gather(
    output: Tensor, own: Tensor, group: Group | None = None, *arguments: object, **keywords: object
) -> None:
    output.copy_(torch.cat([*_member().meet("an all-gather", group, own.clone()).values()]).view_as(output))


def _all_gather_objects(output: list[Any], own: object, group: Group | None = None) -> None:
    output[:] = _member().meet("an all-gather of objects", group, own).values()
