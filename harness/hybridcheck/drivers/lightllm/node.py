"""One LightLLM server. Its router starts its ranks and its transfer processes, and we play its HTTP server."""

import json
import os
from functools import cache
from typing import Any

import zmq
from lightllm.server.core.objs import FinishStatus, SamplingParams, ShmReqManager
from lightllm.server.core.objs.io_objs.group_req import GroupReqIndexes
from lightllm.server.core.objs.req import Req
from lightllm.server.multi_level_kv_cache.manager import MultiLevelKVCacheManager
from lightllm.server.multimodal_params import MultimodalParams
from lightllm.server.router.manager import RouterManager
from lightllm.utils.envs_utils import get_env_start_args

from hybridcheck.session import Deployment, Node, TargetFault, Tree, Undrivable, declarations, events, module_of
from hybridcheck.simulator.collectives import Meeting, Member
from hybridcheck.simulator.patching import patch
from hybridcheck.simulator.stdlib import finish
from hybridcheck.simulator.world import Process, world

from .libraries import Options
from .model import Model
from .options import launcher_of, options_for
from .ranks import Rank
from .requests import ID_STRIDE, Served
from .shape import shape_of

MIN_PD_BUFFER_TOKENS = 64  # the state must fit in a page's buffer, which a tiny page would not allow


class Server(Node[Served]):
    def __init__(self, deployment: Deployment[Any], role: events.Role, tree: Tree, more: dict[str, Any]) -> None:
        config: Any = deployment.plan.config
        self.options = options = options_for(config, role, deployment.plan) | more
        environ = {**os.environ, "LIGHTLLM_START_ARGS": json.dumps(launcher_of(tree).complete(options))}
        environ["LIGHTLLM_DISK_CACHE_PROMPT_LIMIT_LENGTH"] = str(config.disk_cache_prompt_limit_length)
        self.has_host, self.shape = bool(options["enable_cpu_cache"]), shape_of(tree)
        super().__init__(deployment, role, Process(environ))
        self.by_row: dict[int, Served] = {}  # those of the last batch, if a probe can tell
        self._ranks, self._meetings = list[Rank](), dict[object, Meeting]()
        # A decode server that has this ending uses it where it has no room, and leaves the rest to the master.
        self._cannot_pause = role == "decode" and hasattr(FinishStatus, "is_finished_pd_decode_capacity")
        with self.process:
            self._start()
        self.attach_probes()
        deployment.events += declarations(config, role)

    def listen(self) -> None:
        """As the HTTP server and the detokenizer do."""
        with self.process:
            first = "multi_level_kv_cache_port" if self.has_host else "router_port"
            self._to_router, self._from_router = map(zmq.Context().socket, (zmq.PUSH, zmq.PULL))
            self._to_router.connect(f":{self.options[first]}")
            self._from_router.bind(f":{self.options['detokenization_port']}")

    def submit(self, request: events.Request, pd_params: bytes | None = None) -> None:
        self.track(Served(request, self.deployment.numbers[request.id], pd_params=pd_params))
        with self.process:
            self._serve()

    def abort(self, tracked: Served) -> None:
        if tracked.is_finished:
            return
        tracked.is_aborted = True
        if tracked.shm:
            tracked.shm.is_aborted = True
        else:
            self.finish(self.requests.pop(tracked.number))

    def run_step(self) -> None:
        # Forward passes give the router nothing to do.
        if any(each.is_aborted or each.is_finished or not each.infer for each in self.requests.values()):
            self.route()
            self._serve()
        self.run_one_pass()
        for tracked in self.requests.values():
            if tracked.shm and not tracked.infer:
                self.emit_tokens(tracked)

    def route(self) -> None:
        """The router's margins would dwarf tiny pools, so it expects no output, and it is output that causes pauses."""
        has_margin = self.shape.is_paged and self.role != "main"  # where what it admits must fit, whole pages and all
        module_of(Req).ADDED_OUTPUT_LEN = self.config.paged_room_tokens if has_margin else 0
        self.router.router_statics.ema_req_out_len = self.config.device_tokens if self._cannot_pause else 0
        self._routing.send(None)

    def run_one_pass(self) -> None:
        for rank in self._ranks:
            rank.begin_pass()
        world.settle()
        if stuck := [rank.number for rank in self._ranks if not rank.is_resting]:
            raise TargetFault("deadlock", f"the pass of rank {stuck[0]} never ended")

    def with_id(self, request_id: int) -> Served:
        return self.tracked(request_id // ID_STRIDE if request_id % ID_STRIDE == 0 else -1)

    def admitted(self) -> list[Served]:
        return [each for each in self.requests.values() if each.infer and not each.is_finished]

    def draft(self, row: int, position: int, depth: int) -> int:
        return tracked.drafts(position - depth, depth + 1)[depth] if (tracked := self.by_row.get(row)) else 0

    def emit_tokens(self, tracked: Served) -> None:
        """As the detokenizer finds them. An abort or an error ends with one that no client is shown."""
        length, count = len(tracked.request.prompt), tracked.shm.candetoken_out_len
        count -= tracked.reason not in (None, *events.COMPLETE)
        if count > tracked.num_emitted:
            tokens = tracked.shm.shm_prompt_ids.arr[length + tracked.num_emitted : length + count].tolist()
            tracked.num_emitted = count
            if self.role != "prefill":
                self.emit(events.Emitted(self.role, tracked.name, tokens))

    def finish(self, tracked: Served) -> None:
        tracked.is_finished, shm = True, tracked.shm
        if shm and self._cannot_pause and shm.finish_status.is_finished_pd_decode_capacity():
            raise Undrivable("its decode server ran out of room, and left a request for the master to continue")
        ending = next((each for each in events.COMPLETE if shm and tracked.reason == each), None)
        if tracked.infer:
            tracked.hits = events.Hits(shm.prompt_cache_len, shm.cpu_prompt_cache_len, shm.disk_prompt_cache_len)
        reason: events.Reason = ending or ("abort" if tracked.is_aborted else "error")
        self.emit(events.Finished(self.role, tracked.name, reason, tracked.hits))

    async def start_rank(self, *arguments: Any) -> Rank:
        member = Member(len(self._ranks), self._everyone, self._meetings)
        model = self._models[member.rank * self.config.dp // len(self._everyone)]
        self._ranks.append(Rank(self.process, member, model, arguments[1:5]))
        return self._ranks[-1]

    def _start(self) -> None:
        """All requests go to the last DP replica, whose ranks are `ranks`. Any other runs padded batches."""
        self._shm_requests, config = ShmReqManager(), self.config
        if self.has_host:
            self.host_process = Process(dict(self.process.environ), self.process)
            with self.host_process:
                self.host_manager = MultiLevelKVCacheManager(get_env_start_args())
                world.spawn(self.host_manager.recv_loop)
        self._everyone = everyone = tuple(range(self.options["tp"]))
        size = len(everyone) // config.dp
        self._models = [Model(self, everyone[first : first + size]) for first in range(0, len(everyone), size)]
        self.router = RouterManager(args := Options(get_env_start_args()))
        # Its queue wants a slot to spare, and a case may fill the pool.
        buffer_tokens = max(config.pd_kv_page_size, MIN_PD_BUFFER_TOKENS)
        patch(args, max_total_token_num=config.pool_tokens + 1, pd_kv_page_size=buffer_tokens)
        finish(self.router.wait_to_model_ready())
        self._routing = self.router.loop_for_fwd()
        world.settle()
        self.ranks, self.pools = self._ranks[-size:], self._models[-1].pools

    def _serve(self) -> None:
        """Takes back each `Req` that all others have let go of, and hands out free ones."""
        manager = self._shm_requests
        while self._from_router.poll(0):
            self.with_id(self._from_router.recv_pyobj().group_req_id).is_routed = True
        for tracked in [each for each in self.requests.values() if each.shm and each.shm.ref_count == 1]:
            tracked.shm.can_released_mark = tracked.is_routed and bool(tracked.reason or tracked.is_aborted)
            if tracked.shm.can_release():
                if not tracked.is_finished:  # as when the router has dropped it from its queue
                    self.finish(tracked)
                manager.put_back_req_obj(tracked.shm)
                manager.release_req_index(self.requests.pop(tracked.number).shm.index_in_shm_mem)
        for tracked in [each for each in self.requests.values() if not each.shm]:
            if (index := manager.alloc_req_index()) is None:
                break
            self.receive(tracked, int(index))
            self._to_router.send_pyobj(GroupReqIndexes(tracked.id, MultimodalParams(), [int(index)], world.now_seconds))
            world.settle()

    def receive(self, tracked: Served, index: int) -> None:
        request, tracked.shm = tracked.request, self._shm_requests.get_req_obj_by_index(index)
        sampling = SamplingParams.from_buffer_copy(_greedy(request.max_new_tokens))
        sampling.suggested_dp_index = self.config.dp - 1
        if request.stop_token is not None:
            sampling.stop_sequences.initialize([[request.stop_token]], None)
        if tracked.pd_params:
            sampling.pd_kv_trans_params.set(tracked.pd_params)
        tracked.shm.init(tracked.id, request.prompt.tolist(), sampling, None, self.config.chunked_prefill_size)
        if not self.has_host:
            self.emit(events.Arrived(self.role, tracked.name))


@cache
def _greedy(num_tokens: int) -> Any:
    (params := SamplingParams()).init(None, do_sample=False, max_new_tokens=num_tokens)
    return params
