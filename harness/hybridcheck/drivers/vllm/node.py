"""One vLLM engine, with its core and its worker in our process."""

import os
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown, get_kv_transfer_group
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from hybridcheck.session import (
    Connector,
    Deployment,
    Node,
    Undrivable,
    cause_of,
    current_rank,
    events,
    module_of,
    prepare_connector,
    with_folder,
)
from hybridcheck.simulator import side_streams
from hybridcheck.simulator.world import Process
from vllm import EngineArgs, LLMEngine, SamplingParams, envs

from .layout import Layout
from .memory import BatchRow, Memory
from .options import engine_arguments, offloading_options
from .requests import Served
from .retention import retention

SIDE_CHANNEL_PORT, BOOTSTRAP_PORT = 5600, 8998
BLOCKS_PER_CHANGE = 64
# By the connector's class: the module of `connectors` that prepares for it.
HOOKS = {"LMCacheMPConnector": "lmcache", "SimpleCPUOffloadConnector": "simple", "MooncakeStoreConnector": "mooncake"}


class Engine(Node[Served]):
    worker: Any  # which sets this and the next
    memory: Memory  # of the first rank

    def __init__(self, deployment: Deployment[Any], role: events.Role) -> None:
        environ = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(SIDE_CHANNEL_PORT + (role == "decode"))}
        environ["VLLM_MOONCAKE_BOOTSTRAP_PORT"] = str(BOOTSTRAP_PORT)
        environ["VLLM_SSM_CONV_STATE_LAYOUT"] = "SD" if role == "main" else "DS"  # which NIXL needs
        process = Process(dict(os.environ) | environ)
        process.own_globals(module_of(get_kv_transfer_group))  # which have the worker's connector
        self.layout = Layout(deployment.plan.config)
        super().__init__(deployment, role, process)
        self.known: dict[int, Served] = {}  # those that have ended too
        self.processes, self.memories = [process], list[Memory]()  # by rank
        self.last_rows: list[BatchRow] = []  # of the first rank, as are the drafts
        self._drafts: list[list[int]] = []
        self.on_other_rank: Callable[[BatchRow, Callable[[], None]], None] = lambda row, run: run()
        self.on_ending: Callable[[Served, Any], None] = lambda tracked, params: None
        self.is_held: Callable[[Served], bool] = lambda tracked: False  # by the scheduler, after it has ended
        self.connector: Connector | None = None  # if another than vLLM's offloading one is the host tier
        with process:
            if self.config.connector:
                self.connector = self._prepare_connector()
            options = self._start_unless_refused()
        self.core = self.engine.engine_core.engine_core
        self.changes_per_audit = -(-options["num_gpu_blocks_override"] // BLOCKS_PER_CHANGE)
        self.attach_probes()
        usual = retention(self.layout, role, options["max_model_len"])
        deployment.events += self.connector.declarations("host", usual) if self.connector else usual

    def submit(self, request: events.Request, transfer: dict[str, Any] | None = None) -> None:
        tracked = self.track(Served(request, self.deployment.numbers[request.id]))
        self.known[tracked.number] = tracked
        self.emit(events.Arrived(self.role, request.id))
        sampling = SamplingParams(
            max_tokens=1 if self.role == "prefill" else request.max_new_tokens,
            temperature=0,
            ignore_eos=True,
            detokenize=False,
            stop_token_ids=[] if request.stop_token is None else [request.stop_token],
            extra_args=transfer and {"kv_transfer_params": transfer},
        )
        prompt = {"type": "token", "prompt_token_ids": request.prompt.tolist()}
        if request.namespace:
            prompt["cache_salt"] = request.namespace
        with self.process:
            self.engine.add_request(str(tracked.number), prompt, sampling, tracked.number, priority=request.priority)

    def abort(self, tracked: Served) -> None:
        if not tracked.ending:
            tracked.ending = "abort"
            self.engine.abort_request([str(tracked.number)])
            self.on_ending(tracked, None)
            self._finish_ended()

    def flush(self) -> None:
        """vLLM preempts all, and then raises if a transfer or a step in flight still holds a block."""
        try:
            with self.process:
                self.engine.reset_prefix_cache(reset_running_requests=True)
        except RuntimeError as error:
            if not ((self.config.host_pages or self.role != "main") and "reset" in str(error)):
                raise
        self.evict("device")

    def evict(self, tier: events.Tier) -> None:
        self.act("evict", tier)

    def run_step(self) -> None:
        for output in self.engine.step():
            tracked, [own] = self.known[int(output.request_id)], output.outputs
            if self.role != "prefill" and (tokens := [*own.token_ids][tracked.num_emitted :]):
                tracked.num_emitted += len(tokens)
                self.emit(events.Emitted(self.role, tracked.name, tokens))
            if own.finish_reason:
                tracked.ending = own.finish_reason
                self.on_ending(tracked, output.kv_transfer_params)
        self._finish_ended()

    def close(self) -> None:
        """Of all that an engine has, only its connectors hold files."""
        if connector := self.core.scheduler.connector:
            for process in self.processes:
                with process:
                    get_kv_transfer_group().shutdown()
            with self.process:
                connector.shutdown()

    def has_work(self) -> bool:
        return bool(self.requests or self.core.scheduler.has_requests() or self.core.batch_queue)

    def drafts(self) -> list[list[int]]:
        """For each row of the last batch."""
        if current_rank():
            return self._drafts
        width, self._drafts = self.config.mtp_step, []
        for row in self.last_rows:
            self._drafts.append(row.tracked.drafts(row.end + 1, width) if row.tracked else [0] * width)
            if row.tracked:
                row.tracked.num_drafted += 1
        return self._drafts

    def _prepare_connector(self) -> Connector:
        side_streams.order_operations("vllm")
        own = HOOKS.get(self.config.connector.rpartition(":")[2])
        hooks = own and f"{__package__}.connectors.{own}"
        return prepare_connector(self.config, self.role, self.config.kv_connector_extra_config, hooks)

    def _start_unless_refused(self) -> dict[str, Any]:
        """An error is a refusal of the case's options only if vLLM starts without them."""
        config = self.config
        try:
            return self._start(self.layout)
        except (ValueError, TypeError, AttributeError, AssertionError, NotImplementedError) as error:
            plain = replace(config, kv_connector_extra_config={}, num_gpu_blocks_override=None, engine_options={})
            if isinstance(error, ValueError):
                plain = type(config)()
            elif config.connector:  # it is broken, unless this is one of the ways in which it says no
                is_refusal = isinstance(error, AssertionError | NotImplementedError)
                plain = type(config)() if is_refusal else config
            if plain == config:
                raise
            ensure_kv_transfer_shutdown()  # or the next worker would get the connector that has just refused
            self._start(Layout(plain))
            raise Undrivable(f"vLLM refuses this config: {cause_of(error, 'vllm')}", part="options") from None

    def _start(self, layout: Layout) -> dict[str, Any]:
        requests = self.plan.requests.values()
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
        host_options = self.connector.options if self.connector else with_folder(offloading_options(layout))
        options = engine_arguments(layout, self.role, longest, len(requests), host_options, self.plan.vocab_size)
        options["scheduling_policy"] = "priority" if any(request.priority for request in requests) else "fcfs"
        _forget_environment()
        options |= {"skip_tokenizer_init": True, "disable_log_stats": True} | layout.config.engine_options
        self.engine = LLMEngine.from_engine_args(EngineArgs(**options))
        return options

    def _finish_ended(self) -> None:
        for tracked in [*self.requests.values()]:
            if tracked.ending and not self.is_held(tracked):
                del self.requests[tracked.number]
                hits, cause = tracked.reported or tracked.hits, tracked.cause if tracked.ending == "error" else ""
                self.emit(events.Finished(self.role, tracked.name, tracked.ending, hits, cause))


def _forget_environment() -> None:
    """vLLM reads it once for a process."""
    envs.disable_envs_cache()
    for member in vars(module_of(is_conv_state_dim_first)).values():
        if hasattr(member, "cache_clear"):
            member.cache_clear()
