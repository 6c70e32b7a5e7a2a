"""One real `Scheduler`. Its own event loop runs as a thread, and is let through an iteration at a time."""

import os
from collections.abc import Callable
from typing import Any

from hybridcheck.core.errors import Undrivable
from hybridcheck.drivers.sglang.options import known_options
from hybridcheck.drivers.sglang.source import Source, their
from hybridcheck.session.hooks import around
from hybridcheck.simulator.concurrency import Event
from hybridcheck.simulator.threads import Process, world

OLD_RANKS = (0, 0, 0, 0, 0, 0, None)


class NodeProcess(Process):
    """SGLang's settings are global, so each thread's turn begins by putting its own in place."""

    latest: "NodeProcess | None" = None

    def __init__(self, source: Source, environ: dict[str, str]) -> None:
        super().__init__(environ)
        self._source, self._context = source, their.RuntimeContext(their.ParallelContext())

    def take_over(self) -> None:
        super().take_over()
        if NodeProcess.latest is not self:
            NodeProcess.latest = self
            self._source.set("runtime_context.py", _CONTEXT=self._context, _PARALLEL=self._context.parallel)


def _publish(options: dict[str, Any], has_ranks: bool) -> Any:
    args = their.ServerArgs(**known_options(options))
    ranks = {"ranks": their.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)} if has_ranks else {}
    their.publish(args, role="scheduler", **ranks)
    args.check_server_args()
    return args


class Node:
    def __init__(
        self,
        source: Source,
        options: dict[str, Any],
        default_options: Callable[[], dict[str, Any]],
        environ: dict[str, str],
        callbacks: dict[str, Any],
    ) -> None:
        """An error in checking the options is a refusal only if SGLang takes the defaults for the same model."""
        self.process = process = NodeProcess(source, dict(os.environ) | environ)
        process.callbacks, self.inbox, self._turn = callbacks, list[object](), Event()
        self.is_between_iterations = False
        has_ranks = source.names.has("ranks")  # before 0.5.21, the scheduler is given them
        try:
            with process:
                self.args = args = _publish(options, has_ranks)
        except (AssertionError, ValueError) as error:
            with NodeProcess(source, dict(os.environ) | environ):
                _publish(default_options(), has_ranks)
            raise Undrivable(f"SGLang refuses these options ({error})", part="options") from None
        with process:
            if options.get("disaggregation_mode") == "prefill":
                callbacks["network"].bootstrap_server = their.start_disagg_service()
            self.scheduler = scheduler = their.Scheduler(
                args, their.PortArgs.init_new(args), *(() if has_ranks else OLD_RANKS)
            )
        self.runner = scheduler.tp_worker.model_runner
        self.tree, self.allocator = scheduler.tree_cache, scheduler.token_to_kv_pool_allocator
        callbacks["pull"] = self._pull

    def start(self, on_output: Callable[[Any], None]) -> None:
        channels = self.scheduler.ipc_channels
        for sender in (channels.send_to_tokenizer, channels.send_to_detokenizer):
            around(sender, "send_output", lambda _, output, *more, **options: on_output(output))
        world.spawn(self.scheduler.run_event_loop, self.process)
        world.settle()

    def iterate(self) -> None:
        self._turn.set()
        world.settle()

    def _pull(self) -> list[object]:
        """Every event loop asks for new requests once in each iteration."""
        self.process.callbacks["iterated"]()
        self.is_between_iterations = True
        self._turn.wait()
        self._turn.clear()
        taken, self.inbox, self.is_between_iterations = self.inbox, [], False
        return taken
