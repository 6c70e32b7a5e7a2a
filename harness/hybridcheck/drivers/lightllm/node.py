"""One LightLLM server: its router starts its ranks and its transfer processes, as it does in a deployment."""

import json
import os
from collections import deque
from typing import Any

import torch

from hybridcheck.core.errors import TargetFault, Undrivable
from hybridcheck.drivers.lightllm.checkout import Checkout
from hybridcheck.drivers.lightllm.model import Model, Watcher
from hybridcheck.drivers.lightllm.options import options_for
from hybridcheck.drivers.lightllm.stand_ins import Options
from hybridcheck.execution.trace import Plan
from hybridcheck.session.hooks import after
from hybridcheck.session.names import spelling
from hybridcheck.simulator.collectives import Meeting, Member
from hybridcheck.simulator.concurrency import finish
from hybridcheck.simulator.placeholders import Anything
from hybridcheck.simulator.threads import Process, Task, world
from hybridcheck_reference.config import FREED, LinearFullConfig
from hybridcheck_reference.events import Role

MIN_PD_BUFFER_TOKENS = 64  # the state must fit in a page's buffer, which a tiny page would not allow


class Rank:
    """Its two scheduler threads take turns through an event manager. This one lets the first make a pass at a time."""

    def __init__(self, node: "Node", number: int, model: Model, arguments: tuple[Any, ...]) -> None:
        self.number, self._their, self._model, self._arguments = number, node.their, model, arguments
        self.process = Process(dict(node.process.environ), node.process, has_singletons=True)
        self.process.callbacks |= {"member": Member(number, node.everyone, node.meetings), "matched": Anything}
        self.process.can_sleep = False
        self.is_resting, self._has_drafts = True, node.config.mtp_step > 0
        self._thread: Task | None = None
        self._waiters: list[Task] = []
        self._signals = deque[Any](maxlen=2)  # by which each of the last two passes waits for the one after it

    async def init_model(self, kvargs: dict[str, Any], *arguments: object, **keywords: object) -> None:
        world.spawn(lambda: self._start(kvargs), self.process)

    def begin_pass(self) -> None:
        self.is_resting = False
        world.wake(self._waiters)

    def _start(self, kvargs: dict[str, Any]) -> None:
        their, args = self._their, self._their.get_env_start_args()
        server = their.ModelRpcServer(args, *self._arguments)
        server.exposed_init_model({key: args if type(value) is type(args) else value for key, value in kvargs.items()})
        self.backend, self.context = server.backend, their.g_infer_context
        self.tree, self.requests = self.backend.radix_cache, self.context.requests_mapping
        model, turns = self.backend.model, self.backend.overlap_event_manager
        self.allocator, self.rows = model.mem_manager.allocator, model.req_manager.req_list
        self.checkpoints = self.tree.linear_att_big_page_buffers, self.tree.linear_att_small_page_buffers
        self.shard = self._model.add_rank(self.number, self.process, model)
        self._next_turn = turns.get_overlap_event_pack
        setattr(turns, spelling(turns, "get_overlap_event_pack"), self._await_pass)
        setattr(model, spelling(model, "forward"), self._model.forward)
        for draft in self.backend.draft_models if self._has_drafts else ():
            if not isinstance(draft, their.Qwen3_5MTPModel):
                raise Undrivable(f"its draft model is a {type(draft).__name__}, and only Qwen3.5's has a stand-in")
            setattr(draft, spelling(draft, "forward"), self._model.forward_draft)
        after(self.allocator, "free", self._poison_slots)
        after(self.rows, "free", lambda _, row, *__: self.shard.poison_state(row))
        for pool in self.checkpoints:
            after(pool, "free_state_cache", lambda _, slots, *__, pool=pool: _poison_checkpoints(pool, slots))

    def _await_pass(self, *arguments: object, **keywords: object) -> Any:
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
        turn = self._next_turn(*arguments, **keywords)
        self._signals.append(turn.wait_post_handle_event)
        self._signals[-1].set()
        return turn

    def _poison_slots(self, _: None, slots: Any, *more: object) -> None:
        self.shard.poison_slots(self.shard.checked(torch.as_tensor(slots, dtype=torch.int64).numpy(), "what is freed"))


def _poison_checkpoints(pool: Any, slots: list[int]) -> None:
    for part in (part for slot in slots for part in pool.get_state_cache(slot)):
        part.view(torch.uint8).view(-1).view(torch.int32).fill_(FREED)


class Node:
    def __init__(
        self,
        checkout: Checkout,
        plan: Plan,
        role: Role,
        callbacks: dict[str, Any],
        more_options: dict[str, Any] | None = None,
    ) -> None:
        assert isinstance(plan.config, LinearFullConfig)
        self.checkout, self.their, self.config = checkout, checkout.their, plan.config
        self.everyone = tuple(range(max(self.config.dp, self.config.tp_of(role))))
        self.meetings: dict[tuple[int, ...], Meeting] = {}
        given = checkout.options(options_for(self.config, role, plan, checkout.model_dir) | (more_options or {}))
        options = checkout.launcher.complete(checkout.defaults, given)
        environ = {**os.environ, "LIGHTLLM_START_ARGS": json.dumps(options)}
        environ["LIGHTLLM_DISK_CACHE_PROMPT_LIMIT_LENGTH"] = str(self.config.disk_cache_prompt_limit_length)
        self.process, self.inbox = Process(environ), deque[Any]()  # the router's, and the HTTP server's
        self.helpers: list[Process] = []
        self.process.callbacks = callbacks | {
            "inbox": self.inbox,
            "send": Anything,
            "handles": [],
            "host_pages": self.config.host_pages,
            "started": self.helpers.append,
            "start_rank": self._start_rank,
        }
        self._ranks: list[Rank] = []
        # Later decode servers end a request that has no room, and leave it to the master to go on with.
        cannot_pause = role == "decode" and hasattr(self.their.FinishStatus, "is_finished_pd_decode_capacity")
        self._expected_tokens = self.config.device_tokens if cannot_pause else 0
        with self.process:
            self.shm_requests = self.their.ShmReqManager()

    def start(self, watcher: Watcher) -> None:
        """All requests go to the last DP replica, whose ranks are `ranks`. Any other runs padded batches."""
        size = len(self.everyone) // self.config.dp
        groups = [self.everyone[first : first + size] for first in range(0, len(self.everyone), size)]
        make = self.their.ModelOutput
        self._models = [Model(make, self.config, group, watcher if group is groups[-1] else None) for group in groups]
        with self.process:
            args = Options(self.their.get_env_start_args())
            self._router = self.their.RouterManager(args)
            # Its queue wants a token to spare, where a case may fill the pool.
            page_tokens = max(self.config.pd_kv_page_size, MIN_PD_BUFFER_TOKENS)
            roomier = {"max_total_token_num": self.config.device_tokens + 1, "pd_kv_page_size": page_tokens}
            args.update(self.checkout.options(roomier))
            finish(self._router.wait_to_model_ready())
            self._routing = self._router.loop_for_fwd()
        world.settle()
        self.ranks, self.pools = self._ranks[-size:], self._models[-1].pools

    def route(self) -> None:
        """The router's margins would dwarf tiny pools, so it expects no output, and it is output that causes pauses."""
        with self.process:
            self._router.router_statics.ema_req_out_len = self._expected_tokens
            self._routing.send(None)

    def tokens_in_use(self) -> int:
        """As the router sees them, through shared memory."""
        with self.process:
            return int(self._router.get_used_tokens(self.config.dp - 1))

    def run_one_pass(self) -> None:
        for rank in self._ranks:
            rank.begin_pass()
        world.settle()
        if stuck := [rank.number for rank in self._ranks if not rank.is_resting]:
            raise TargetFault("deadlock", f"the pass of rank {stuck[0]} never ended")

    async def _start_rank(self, *arguments: Any, **keywords: Any) -> Rank:
        number = len(self._ranks)
        model = self._models[number * self.config.dp // len(self.everyone)]
        self._ranks.append(Rank(self, number, model, (*arguments, *keywords.values())[1:5]))
        return self._ranks[-1]
