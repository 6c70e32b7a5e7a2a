"""The schedulers of one server, one for each rank of TP."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.server_args import ServerArgs

from hybridcheck.session import Connector, Node, Row, Undrivable, Wrapper, events, wrap
from hybridcheck.simulator import streams
from hybridcheck.simulator.collectives import Member
from hybridcheck.simulator.patching import do_nothing
from hybridcheck.simulator.world import Process, world

from .groups import count_tree_nodes_apart
from .options import default_options
from .requests import Served, number_of
from .stand_ins import STORE_VARIABLE, own_store

FOR_EVER = str(1 << 30)


class Rank(Node[Served]):
    """One scheduler, with its own tree, pools and probes. All but a server's first rank are just this."""

    drafter: Any = None  # a draft model that has KV, which sets this
    connector: Connector | None = None  # of the first rank, if another than SGLang's file backend is the storage tier

    def __init__(self, deployment: Any, role: events.Role, options: dict[str, Any], member: Member | None) -> None:
        self.options, self.has_host = options, "hicache_ratio" in options
        self.number = member.rank if member else 0
        self._environ = {
            "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(deployment.storage),
            STORE_VARIABLE: own_store(),
            "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": FOR_EVER,  # so that a hang is reported as one
            "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": FOR_EVER,
            "SGLANG_SWA_EVICTION_INTERVAL": str(
                min(128, deployment.plan.config.page_tokens)
            ),  # its 128, for tiny pages
        }
        (process := new_process(self._environ)).member = member
        super().__init__(deployment, role, process)
        if member:
            with process:
                count_tree_nodes_apart()
        self.is_held: Callable[[Served], bool] = lambda tracked: False  # by the scheduler, after it has ended
        self.is_between_iterations, self.has_just_rested = True, False
        try:
            with self.process:
                self.args = _publish(options, self.number)
        except (AssertionError, TypeError, ValueError) as error:
            with self.as_one_rank():  # it is a refusal if SGLang takes the defaults for the same model
                pass
            raise Undrivable(f"SGLang refuses these options ({error})", part="options") from None

    @contextmanager
    def as_one_rank(self) -> Iterator[Any]:
        """In a process of its own, with the default arguments, which it gives."""
        with new_process(self._environ):
            yield _publish(default_options(self.config, self.role))

    def start(self, ports: Any) -> None:
        self.scheduler = Scheduler(self.args, ports)
        self.runner = self.scheduler.tp_worker.model_runner
        self.memory = self.runner.model.memory
        if self.drafter:
            self.memory.draft_kv = self.drafter.memory

    def of(self, rid: str) -> Served:
        return self.tracked(number_of(rid))

    def evict(self, tier: events.Tier) -> None:
        self.act("evict", tier)

    def before_forward(self, rows: Sequence[Row]) -> None:
        """The GPU is behind the scheduler, so other threads get in first. Each layer then waits for its load."""
        if self.has_host:
            world.give_way()
            counter = self.scheduler.tree_cache.cache_controller.layer_done_counter
            counter.wait_until(counter.num_layers - 1)
        streams.begin_kernel()
        self.finish_ended()
        super().before_forward(rows)

    def finish_ended(self) -> None:
        pass


class Follower(Rank):
    """A later rank. It is sent nothing but what the first broadcasts, and tells only of its own memory and failures."""

    submit = abort = run_step = do_nothing

    def start(self, ports: Any) -> None:
        super().start(ports)
        wrap(type(self.scheduler.request_receiver), "recv_requests", self._receive)

    def emit(self, event: events.Event) -> None:
        is_failure = isinstance(event, events.Moved) and not event.ok
        if is_failure or isinstance(event, events.Cells | events.DraftKV | events.Audit):
            super().emit(event)
        else:
            self.note_change()

    def _receive(self) -> Wrapper:
        self.is_between_iterations = True
        requests = yield
        self.is_between_iterations = False
        return requests


def new_process(environ: dict[str, str]) -> Process:
    """SGLang's settings are global."""
    (process := Process(dict(os.environ) | environ)).own_globals(runtime_context)
    with process:
        runtime_context._PARALLEL = type(runtime_context._PARALLEL)()
        runtime_context._CONTEXT = type(runtime_context._CONTEXT)(runtime_context._PARALLEL)
    return process


def _publish(options: dict[str, Any], rank: int = 0) -> Any:
    args = ServerArgs(**options)
    runtime_context.publish(
        args, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=0)
    )
    args.check_server_args()
    return args
