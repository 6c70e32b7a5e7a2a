"""One real `Scheduler`. Its own event loop runs as a thread, and is let through an iteration at a time."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from hybridcheck.core.errors import Undrivable
from hybridcheck.targets.sglang_scheduler.source import their
from hybridcheck.targets.toolkit.concurrency import Event
from hybridcheck.targets.toolkit.hooks import around
from hybridcheck.targets.toolkit.threads import Process, world

LEVEL_OPTION = "hybrid_cache_checkpoints_level"  # from 1.0 on


class NodeProcess(Process):
    """SGLang's settings are global, so each thread's turn begins by putting its own in place."""

    context: Any = None
    _in_use: AbstractContextManager[object] | None = None

    def take_over(self) -> None:
        super().take_over()
        if self.context:
            if NodeProcess._in_use:
                NodeProcess._in_use.__exit__(None, None, None)
            NodeProcess._in_use = their.use_context(self.context)
            NodeProcess._in_use.__enter__()


class Node:
    def __init__(self, options: dict[str, Any], environ: dict[str, str], callbacks: dict[str, Any]) -> None:
        self.process = process = NodeProcess(dict(os.environ) | environ)
        process.callbacks, self.inbox, self._turn = callbacks, list[object](), Event()
        self.is_between_iterations = False
        if not hasattr(their.ServerArgs, LEVEL_OPTION):
            options = {name: value for name, value in options.items() if name != LEVEL_OPTION}
        with process:
            try:
                self.args = args = their.ServerArgs(**options)
                ranks = their.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
                process.context = their.create_context(args, role="scheduler", ranks=ranks)
                process.take_over()
                args.check_server_args()
            except (AssertionError, ValueError) as error:
                raise Undrivable(f"SGLang refuses these options ({error})", part="options") from None
            if options.get("disaggregation_mode") == "prefill":
                callbacks["network"].bootstrap_server = their.start_disagg_service()
            self.scheduler = scheduler = their.Scheduler(args, their.PortArgs.init_new(args))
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
