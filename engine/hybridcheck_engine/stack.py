"""Puts a family together: its kinds of state, and the model that reads and writes them."""

from dataclasses import dataclass
from pathlib import Path

import torch

from hybridcheck_engine.coordinator import Coordinator
from hybridcheck_engine.kinds.base import StateKind
from hybridcheck_engine.kinds.full_kv import FullKV
from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.kinds.recurrent import Recurrent
from hybridcheck_engine.memory import Hardware, Slots
from hybridcheck_engine.models import Output, PagedModel, Step
from hybridcheck_engine.models.qwen import PagedQwen
from hybridcheck_engine.models.witness import PagedWitness
from hybridcheck_engine.sequence import Sequence
from hybridcheck_kernels import Backend, load_ops
from hybridcheck_reference.config import Config, LinearFullConfig, ModelName
from hybridcheck_reference.weights.qwen import qwen_layout
from hybridcheck_reference.weights.witness import witness_layout


@dataclass(frozen=True)
class Options:
    """All that a worker is built from. It can be sent to another process."""

    config: Config
    model: ModelName
    device: str = "cpu"
    backend: Backend = "torch"
    storage_folder: Path | None = None
    with_pages: bool = False


class Stack:
    def __init__(self, options: Options, big_page_tokens: int) -> None:
        config = options.config
        self.hardware = hardware = Hardware(torch.device(options.device), load_ops(options.backend))
        layout = witness_layout(config) if options.model == "witness" else qwen_layout(config)
        self.identity = f"{options.model} {layout} {big_page_tokens}"  # pages with other bytes get other keys
        self.model: PagedModel = (
            PagedWitness(layout, hardware) if options.model == "witness" else PagedQwen(config, hardware)
        )
        self.kv = FullKV(layout, config.device_tokens, hardware)
        self.live: LinearState | None = None
        kinds: list[StateKind] = [self.kv]
        if isinstance(config, LinearFullConfig):
            self.live = LinearState(config, layout, hardware)
            kinds.append(Recurrent(config, big_page_tokens, self.live))
        self.cache = Coordinator(config, big_page_tokens, kinds)

    def forward(self, sequence: Sequence, tokens: Slots, num_candidates: int) -> Output:
        """Runs `tokens`, for which the sequence's last slots have been allocated."""
        recurrent = self.live.read(sequence) if self.live else None
        index = self.hardware.index
        output = self.model.forward(Step(index(tokens), index(sequence.slots), self.kv.rows, recurrent, num_candidates))
        if self.live and output.recurrent:
            self.live.write(sequence, *output.recurrent)
        return output
