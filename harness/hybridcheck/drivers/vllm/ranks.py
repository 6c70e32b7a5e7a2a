"""Tensor parallelism: a worker for each rank, which take each call in turn. vLLM's own code joins their outputs."""

from collections.abc import Callable
from concurrent.futures import Future
from copy import deepcopy
from typing import Any
from unittest import mock

from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_file_store_init_method
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.worker_base import WorkerWrapperBase

from hybridcheck.session import current_node, module_of, replace_everywhere
from hybridcheck.simulator.patching import do_nothing
from hybridcheck.simulator.world import Process, world


class Group:
    """A rank's view of all of them. There is only one real rank, whose group does the rest."""

    barrier = do_nothing

    def __init__(self, rank: int, world_size: int, sent: list[object]) -> None:
        self.rank = self.rank_in_group = rank
        self.world_size, self._sent = world_size, sent

    def broadcast_object(self, value: object, src: int = 0) -> object:
        if self.rank == src:
            self._sent.append(value)
        return self._sent[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(parallel_state._TP, name)


class RanksExecutor(Executor):
    def _init_executor(self) -> None:
        node, size, sent = current_node(), self.parallel_config.tensor_parallel_size, list[object]()
        node.processes = [_process(node.process, Group(rank, size, sent)) for rank in range(size)]
        self._workers = [(process, WorkerWrapperBase(rpc_rank=rank)) for rank, process in enumerate(node.processes)]
        shared = {"local_rank": 0, "distributed_init_method": get_file_store_init_method()}
        arguments = [
            shared | {"vllm_config": deepcopy(self.vllm_config), "rank": rank, "is_driver_worker": not rank}
            for rank in range(size)
        ]
        for process, worker in self._workers:
            with process:
                worker.init_worker(all_kwargs=arguments)
                worker.init_device()
                worker.load_model()
                current_platform.update_block_size_for_backend(worker.vllm_config)

    def collective_rpc(
        self, method: Any, timeout: float | None = None, args: Any = (), kwargs: Any = None, non_block: bool = False
    ) -> Any:
        return _answer(self._call(method, args, kwargs), list, non_block)

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        return _answer(self._call("execute_model", (scheduler_output,)), self._joined, non_block)

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        return _answer(self._call("sample_tokens", (grammar_output,)), self._joined, non_block)

    check_health = do_nothing

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def _call(self, method: Any, args: Any, kwargs: Any = None) -> list[tuple[Process, Any]]:
        """Each rank has a copy of the arguments, as if they had come through a queue."""
        results = []
        for process, worker in self._workers:
            with process:
                results.append((process, run_method(worker, method, deepcopy(args), deepcopy(kwargs or {}))))
        return results

    def _joined(self, outputs: list[Any]) -> Any:
        return self.kv_output_aggregator.aggregate(outputs) if self.kv_output_aggregator else outputs[0]


class _Lazy(Future[Any]):
    """A step's output is read only when the engine asks for it, so that the step can be in flight until then."""

    def __init__(self, read: Callable[[], Any]) -> None:
        super().__init__()
        self._read = read

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            self.set_result(self._read())
        return super().result()


def _answer(results: list[tuple[Process, Any]], join: Callable[[list[Any]], Any], is_future: bool) -> Any:
    def read() -> Any:
        outputs = []
        for process, result in results:
            with process:
                outputs.append(result.get_output() if isinstance(result, AsyncModelRunnerOutput) else result)
        return join(deepcopy(outputs))  # joining changes them, and one may be a constant of its module

    return _Lazy(read) if is_future else read()


def _process(parent: Process, group: Group) -> Process:
    (process := Process(parent.environ, parent)).own_globals(module_of(get_kv_transfer_group))
    process.member = group
    return process


def install() -> None:
    def passed_on(vllm_config: Any, rank: int, *arguments: object, **keywords: object) -> None:
        """torch is told of one rank, whatever their number."""
        with (
            mock.patch.object(world.process, "member", None),
            mock.patch.multiple(vllm_config.parallel_config, tensor_parallel_size=1, world_size=1),
        ):
            real_init(vllm_config, 0, *arguments, **keywords)

    replace_everywhere(real_init := init_worker_distributed_environment, passed_on, is_wrapped=True)
    for real in (parallel_state.get_tp_group, parallel_state.get_world_group):
        replace_everywhere(real, lambda real=real: world.process.member or real(), is_wrapped=True)
