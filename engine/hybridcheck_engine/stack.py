"""Puts a family together: its kinds of state, and the model that reads and writes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from hybridcheck_engine.coordinator import Coordinator
from hybridcheck_engine.eager_coordinator import EagerCoordinator
from hybridcheck_engine.kinds.base import StateKind
from hybridcheck_engine.kinds.compressed import Compressed
from hybridcheck_engine.kinds.full_kv import FullKV
from hybridcheck_engine.kinds.latent import Latent
from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.kinds.recurrent import Recurrent
from hybridcheck_engine.kinds.request_ring import RequestRing
from hybridcheck_engine.kinds.rows import RowKind, SequenceRows
from hybridcheck_engine.kinds.window import Window
from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.models import Output, RowStep, Step
from hybridcheck_engine.models.deepseek_v4 import PagedDeepseekV4
from hybridcheck_engine.models.mla import PagedMla
from hybridcheck_engine.models.qwen import PagedQwen
from hybridcheck_engine.models.v4_witness import PagedV4Witness
from hybridcheck_engine.models.witness import PagedWitness
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.store import HostPoolStore
from hybridcheck_kernels import Backend, load_ops
from hybridcheck_reference.config import MAX_TOKENS, Config, DeepseekV4Config, LinearFullConfig, MlaConfig, ModelName
from hybridcheck_reference.events import Role
from hybridcheck_reference.store import Store, StoreSpec
from hybridcheck_reference.weights.deepseek_v4 import v4_layout, v4_shape
from hybridcheck_reference.weights.mla import MlaShape, mla_layout
from hybridcheck_reference.weights.qwen import qwen_layout
from hybridcheck_reference.weights.witness import V4_WITNESS_LAYOUT, witness_layout


@dataclass(frozen=True)
class Options:
    """All that a worker is built from. It can be sent to another process."""

    config: Config
    model: ModelName
    device: str = "cpu"
    backend: Backend = "torch"
    storage_folder: Path | None = None  # each worker keeps its blocks in a folder of its own below it
    with_pages: bool = False
    with_contents: bool = False
    open_store: Callable[[StoreSpec], Store] = HostPoolStore


class Stack(ABC):
    cache: Coordinator
    model: object
    identity: str  # pages with other bytes get other keys

    def __init__(self, options: Options, role: Role) -> None:
        self.role = role
        self.hardware = Hardware(torch.device(options.device), load_ops(options.backend))

    @abstractmethod
    def forward(self, sequence: Sequence, tokens: Tensor, num_candidates: int) -> Output:
        """Runs `tokens`, for which the sequence's last slots have been allocated."""


class KVStack(Stack):
    """A row for every token, of keys and values or of MLA's latents, with or without recurrent layers."""

    model: PagedWitness | PagedQwen | PagedMla
    kv: FullKV
    live: LinearState | None = None

    def __init__(self, options: Options, role: Role) -> None:
        super().__init__(options, role)
        config, hardware = options.config, self.hardware
        if options.model == "witness":
            layout = witness_layout(config)
            self.model = PagedWitness(layout, hardware)
        elif isinstance(config, MlaConfig):
            layout, self.model = mla_layout(MlaShape()), PagedMla(hardware)
        else:
            layout, self.model = qwen_layout(config), PagedQwen(config, hardware)

        # Only the state after the whole prompt reaches a decode worker, so a big page there would lack its checkpoint.
        big_page_tokens = 2 * MAX_TOKENS if role == "decode" and config.recurrent else config.big_page_tokens
        self.identity = f"{options.model} {layout} {big_page_tokens}"
        if isinstance(config, MlaConfig):
            self.kv = Latent(config, layout, hardware)
            self.cache = EagerCoordinator(config, [self.kv], role)
            return
        self.kv = FullKV(layout, config.device_tokens, hardware)
        kinds: list[StateKind] = [self.kv]
        if isinstance(config, LinearFullConfig):
            self.live = LinearState(config, layout, hardware)
            kinds.append(Recurrent(config, big_page_tokens, self.live))
        self.cache = Coordinator(config, big_page_tokens, kinds)

    def forward(self, sequence: Sequence, tokens: Tensor, num_candidates: int) -> Output:
        recurrent = self.live.read(sequence) if self.live else None
        slots = self.hardware.index(sequence.slots)
        output = self.model.forward(Step(tokens, slots, self.kv.rows, recurrent, num_candidates))
        if self.live and output.recurrent:
            self.live.write(sequence, *output.recurrent)
        return output


class V4Stack(Stack):
    model: PagedV4Witness | PagedDeepseekV4

    def __init__(self, config: DeepseekV4Config, options: Options, role: Role) -> None:
        super().__init__(options, role)
        hardware, is_witness = self.hardware, options.model == "witness"
        layout = V4_WITNESS_LAYOUT if is_witness else v4_layout(v4_shape(config))
        self.identity = f"{options.model} {layout} {v4_shape(config)} {config.page_tokens} {config.mtp_step}"
        self.model = (PagedV4Witness if is_witness else PagedDeepseekV4)(config, hardware.device)
        kinds: list[RowKind] = [
            Compressed(config, layout, hardware),
            Window(config, layout, hardware, is_cached=role != "decode"),
            RequestRing(config, layout, hardware),
        ]
        self.kind_of = {name: kind for kind in kinds for name in kind.pools}
        self.cache = EagerCoordinator(config, [*kinds], role)

    def forward(self, sequence: Sequence, tokens: Tensor, num_candidates: int) -> Output:
        rows = SequenceRows(self.kind_of, sequence)
        return self.model.forward(RowStep(tokens, sequence.position, rows, num_candidates))
