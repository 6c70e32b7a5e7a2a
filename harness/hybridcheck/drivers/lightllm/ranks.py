"""A model process, which the router starts, and whose scheduler is let through a pass at a time."""

import sys
from collections import deque
from enum import Enum
from functools import cache
from typing import Any

from lightllm.server.router.model_infer.model_rpc import ModelRpcServer
from lightllm.utils.envs_utils import get_env_start_args

from hybridcheck.session import TargetFault, Undrivable, Wrapper, wrap
from hybridcheck.simulator.collectives import Member
from hybridcheck.simulator.world import Process, Task, world

from .model import Model


class Rank:
    """Its two scheduler threads take turns through an event manager. Only the first is run."""

    def __init__(self, parent: Process, member: Member, model: Model, arguments: tuple[Any, ...]) -> None:
        self.number, self._model, self._arguments = member.rank, model, arguments
        self.process = process = Process(dict(parent.environ), parent)
        process.member, process.memo, process.can_sleep = member, {}, False
        for singleton in _singletons():
            process.own_singleton(singleton)
        self.is_resting = True
        self._thread: Task | None = None
        self._waiters: list[Task] = []
        self._signals = deque[Any](maxlen=2)  # by which each of the last two passes waits for the one after it

    async def init_model(self, kvargs: dict[str, Any], *arguments: object, **keywords: object) -> None:
        world.spawn(lambda: self._start(kvargs), self.process)

    def begin_pass(self) -> None:
        self.is_resting = False
        world.wake(self._waiters)

    def _start(self, kvargs: dict[str, Any]) -> None:
        server = ModelRpcServer(args := get_env_start_args(), *self._arguments)
        if self.process.owner.shape.is_paged:  # the HTTP server, which we play, leaves room in a row for what it holds
            kvargs = kvargs | {"max_seq_length": kvargs["max_seq_length"] + self.process.owner.config.paged_room_tokens}
        server.exposed_init_model({key: args if type(value) is type(args) else value for key, value in kvargs.items()})
        self.backend = backend = server.backend
        self.shard = self._model.add_rank(self.number, self.process, backend)
        wrap(backend.overlap_event_manager, "get_overlap_event_pack", self._await_pass)
        backend.model.forward = self._model.forward
        if self.process.owner.config.mtp_step:
            for draft in backend.draft_models:
                if not isinstance(draft, type(backend.model)):
                    raise Undrivable(f"its draft model is a {type(draft).__name__}, and only Qwen3.5's has a stand-in")
                draft.forward = self._model.forward_draft

    def _await_pass(self) -> Wrapper:
        """A pass is let past its wait for the next. That one must still signal, or two threads would deadlock."""
        self._thread = self._thread or world.task
        if world.task is not self._thread:
            world.wait(lambda: False, [])
        if len(self._signals) == 2 and not self._signals[0].is_set():
            raise TargetFault("deadlock", "a pass never let the other scheduler thread finish its own")
        self.is_resting = True
        world.wait(lambda: not self.is_resting, self._waiters)
        for signal in self._signals:
            signal.clear()
        turn = yield
        self._signals.append(turn.wait_post_handle_event)
        self._signals[-1].set()
        return turn


@cache
def _singletons() -> list[object]:
    """The objects at the top of modules that each model process has its own of."""
    modules = [module for name, module in sys.modules.items() if name.startswith("lightllm.")]
    held = {id(value): value for module in modules for value in vars(module).values()}.values()
    own = (value for value in held if type(value).__module__.startswith("lightllm.server.router."))
    return [each for each in own if not isinstance(each, Enum | type)]
