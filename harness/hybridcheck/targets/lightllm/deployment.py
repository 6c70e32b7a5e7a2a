"""Starts one LightLLM worker inside this process, through the backend's own `init_model`."""

import math
import mmap
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any
from unittest import mock

from hybridcheck.execution.trace import Plan
from hybridcheck.targets.lightllm.checkout import BACKENDS, Checkout, get
from hybridcheck.targets.lightllm.model import Model
from hybridcheck.targets.lightllm.stand_ins import SharedMemory
from hybridcheck.targets.toolkit.hooks import after, poison_freed, words
from hybridcheck.targets.toolkit.placeholders import Anything
from hybridcheck.targets.toolkit.witness import Components
from hybridcheck_reference.config import FREED, UNWRITTEN, LinearFullConfig
from hybridcheck_reference.events import Role

NO_BIG_PAGES = 10_000_000  # what the launcher forces on a decode node


class _PassEnded(BaseException):
    pass


class _OnePass:
    """Stands in for the events that interleave LightLLM's two threads, and ends `infer_loop` after one pass."""

    has_started = False

    def get_overlap_event_pack(self) -> Anything:
        if self.has_started:
            raise _PassEnded
        self.has_started = True
        return Anything()


class Deployment:
    """LightLLM keeps a worker in globals. `enter` makes them this one's, so that P and D can share a process."""

    def __init__(
        self, checkout: Checkout, plan: Plan, role: Role, on_forward: Callable[[int, int, int, Components], None]
    ) -> None:
        self.checkout, self.context = checkout, checkout.infer_batch.g_infer_context
        self._args = _start_args(plan, role)
        singletons = (self.context, checkout.module("server.router.model_infer.pin_mem_manager").g_pin_mem_manager)
        self._fields = [(singleton, vars(type(singleton)())) for singleton in singletons]
        self._segments: dict[str, mmap.mmap] = {}
        self.enter()

        # What the HTTP server and the CPU cache's process would each have made before the worker starts.
        self.shm_requests = checkout.module("server.core.objs").ShmReqManager()
        self.host: Any = self._start_host_manager(plan.config.host_pages) if self._args["enable_cpu_cache"] else None

        # Tasks are not copied: through torch's multiprocessing queue, their tensors share memory with the sender too.
        self.pd_queue: SimpleQueue[Any] = SimpleQueue()
        self.backend = checkout.backends[role](*([] if role == "main" else [self.pd_queue]))
        self.model = Model(checkout, plan.config, on_forward)
        keywords = {"args": checkout.args, "world_size": 1, "load_way": "HF", "weight_dir": checkout.model_dir}
        with (
            mock.patch.object(checkout.module(f"{BACKENDS}.base_backend"), "get_model", lambda *_: (self.model, False)),
            mock.patch.object(threading, "Thread", Anything),
        ):
            self.backend.init_model(keywords | {"max_total_token_num": plan.config.device_tokens, "eos_id": [0]})
        self.backend.logger = Anything()  # it would log each `_PassEnded`
        self.tree = self.backend.radix_cache
        self.host_module: Any = self.backend.multi_level_cache_module if self.host else None
        self._poison_freed_memory()

    def enter(self) -> None:
        for singleton, fields in self._fields:
            singleton.__dict__ = fields
        SharedMemory.segments = self._segments
        for name, value in self._args.items():
            setattr(self.checkout.args, name, value)

    def run_one_pass(self) -> None:
        self.backend.overlap_event_manager = _OnePass()
        try:
            with mock.patch("time.sleep", Anything):
                self.backend.infer_loop()
        except _PassEnded:
            pass

    def _start_host_manager(self, num_pages: int) -> Any:
        sizes = self.checkout.module("utils.kv_cache_utils").calcu_cpu_cache_meta
        self.checkout.args.cpu_cache_storage_size = 1024
        sizes.cache_clear()
        self.checkout.args.cpu_cache_storage_size = (num_pages + 0.5) * sizes().calcu_one_page_size() / 2**30
        sizes.cache_clear()

        manager = object.__new__(self.checkout.host_manager)  # its constructor opens sockets
        client = self.checkout.module("server.multi_level_kv_cache.cpu_cache_client").CpuKvCacheClient
        vars(manager).update(
            args=self.checkout.args,
            cpu_cache_client=client(only_create_meta_data=False, init_shm_data=True),
            shm_req_manager=self.shm_requests,
            only_cpu_cache_enable=True,
            cpu_cache_time_out=math.inf,
            send_to_router=Anything(),
        )
        return manager

    def _poison_freed_memory(self) -> None:
        def poison_checkpoints(pool: Any) -> None:
            def poison(_: None, slots: list[int]) -> None:
                for part in (part for slot in slots for part in pool.get_state_cache(slot)):
                    words(part, 0).fill_(FREED)

            after(pool, "free_state_cache", poison)

        def poison_page(page: int | None, *_: object) -> None:
            if page is not None:
                words(self.host.cpu_cache_client.cpu_kv_cache_tensor[page], 0).fill_(UNWRITTEN)

        poison_freed(self.model.mem_manager.allocator, "free", [self.model.kv])
        poison_freed(self.model.req_manager.req_list, "free", [self.model.conv, self.model.ssm])
        poison_checkpoints(get(self.tree, "linear_att_big_page_buffers"))
        poison_checkpoints(get(self.tree, "linear_att_small_page_buffers"))
        if self.host:
            after(self.host_module.cpu_cache_client, "get_one_empty_page", poison_page)


def _start_args(plan: Plan, role: Role) -> dict[str, Any]:
    config = plan.config
    assert isinstance(config, LinearFullConfig)
    own = {name: getattr(config, name) for name in config.__struct_fields__ if "linear_att" in name}
    return own | {
        "run_mode": "normal" if role == "main" else role,
        "linear_att_page_block_num": NO_BIG_PAGES if role == "decode" else config.linear_att_page_block_num,
        "enable_cpu_cache": config.host_pages > 0 and role != "decode",
        "cpu_cache_token_page_size": config.big_page_tokens,
        "chunked_prefill_size": config.chunked_prefill_size,
        "batch_max_tokens": config.prefill_batch_tokens,
        "max_total_token_num": config.device_tokens,
        "max_req_total_len": config.max_request_tokens,
        "running_max_req_size": min(config.running_max_req_size, len(plan.requests)),
        "pd_kv_page_size": config.pd_kv_page_size,
    }
