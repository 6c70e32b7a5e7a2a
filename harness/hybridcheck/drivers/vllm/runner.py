"""vLLM's own worker on a CPU, with either of its model runners."""

from typing import Any

import torch

from hybridcheck.drivers.vllm.layout import Layout
from hybridcheck.drivers.vllm.model import Witness
from hybridcheck.drivers.vllm.source import their
from hybridcheck.execution.blame import PassedOn
from hybridcheck.session.hooks import after
from hybridcheck_reference.config import UNWRITTEN

Worker: Any = their.Worker


class WitnessWorker(Worker):
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        their.init_worker_distributed_environment(self.vllm_config, 0, self.distributed_init_method, 0, "gloo")
        runner = getattr(their, "CPUModelRunner", their.StandaloneCPUModelRunner)  # the first is the GPU runner's child
        self.model_runner = runner(self.vllm_config, self.device)
        after(self.model_runner, "prepare_inputs", lambda batch, *_: setattr(self.model_runner.model, "batch", batch))

    def determine_available_memory(self) -> int:
        return 1 << 40  # the pool's size is given

    def compile_or_warm_up_model(self) -> Any:
        model = self.model_runner.model
        if connector := getattr(self.model_runner.kv_connector, "kv_connector", None):
            model.connector = PassedOn(connector)
        model.memory.fill(slice(None), UNWRITTEN)
        return their.CompilationTimes(language_model=0.0, encoder=0.0)


class RealRunner:
    """vLLM's executor, with what `PlainRunner` has beside one."""

    def __init__(self, layout: Layout, vllm_config: Any) -> None:
        Witness.next_layout = layout
        self.admitted: dict[str, list[int]] = {}
        self._executor = their.UniProcExecutor(vllm_config)
        self._model = self._executor.driver_worker.worker.model_runner.model
        self.forward = self._model.witness

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    @property
    def memory(self) -> Any:
        return self._model.memory

    def execute_model(self, scheduled: Any) -> Any:
        return self._executor.execute_model(scheduled) or self._executor.sample_tokens(None)
