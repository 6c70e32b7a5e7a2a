"""Puts a family together: its kinds of state, and the model that reads and writes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import torch

from hybridcheck_engine.coordinator import Coordinator
from hybridcheck_engine.eager_coordinator import EagerCoordinator
from hybridcheck_engine.kinds.base import StateKind
from hybridcheck_engine.kinds.compressed import Compressed
from hybridcheck_engine.kinds.full_kv import FullKV
from hybridcheck_engine.kinds.latent import Latent
from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.kinds.paged_kv import PagedKV
from hybridcheck_engine.kinds.recurrent import Recurrent
from hybridcheck_engine.kinds.request_ring import RequestRing
from hybridcheck_engine.kinds.rows import RowKind, SequenceRows
from hybridcheck_engine.kinds.tracked import Tracked
from hybridcheck_engine.kinds.window import Window
from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.models import Output, RowStep
from hybridcheck_engine.models.deepseek_v4 import PagedDeepseekV4
from hybridcheck_engine.models.mla import PagedMla
from hybridcheck_engine.models.qwen import PagedQwen
from hybridcheck_engine.models.v4_witness import PagedV4Witness
from hybridcheck_engine.models.witness import PagedWitness
from hybridcheck_engine.padded import PaddedBatches, graph_size
from hybridcheck_engine.ragged import Work
from hybridcheck_engine.ragged_model import RaggedModel
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.store import HostPoolStore
from hybridcheck_kernels import Backend, load_ops
from hybridcheck_reference.config import (
    MAX_TOKENS,
    Config,
    DeepseekV4Config,
    Layout,
    LinearFullConfig,
    MlaConfig,
    ModelName,
    RowShape,
    SGLangConfig,
    WindowConfig,
)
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
    uses_graphs: bool = True
    open_store: Callable[[StoreSpec], Store] = HostPoolStore


class Stack(ABC):
    cache: Coordinator
    model: object
    identity: str  # pages with other bytes get other keys
    is_mla = False

    def __init__(self, options: Options, role: Role) -> None:
        self.role = role
        self.hardware = Hardware(torch.device(options.device), load_ops(options.backend), options.backend)

    def begin_step(self, decodes: Collection[Sequence], prefills: Collection[Sequence]) -> None:
        """Comes before the step's two batches."""
        return

    @abstractmethod
    def forward(self, works: list[Work], is_decode: bool = False) -> list[Output]: ...


class KVStack(Stack):
    """A row for every token, of keys and values or of MLA's latents, with or without a window and recurrent layers."""

    model: PagedWitness | RaggedModel
    kv: FullKV

    def __init__(self, options: Options, role: Role) -> None:
        super().__init__(options, role)
        config, hardware, self.is_mla = options.config, self.hardware, isinstance(options.config, MlaConfig)
        layout = mla_layout(MlaShape()) if self.is_mla else qwen_layout(config)
        layout = witness_layout(config) if options.model == "witness" else layout
        self.live = LinearState(config, layout, hardware) if config.recurrent else None
        self.window: Window | None = None
        self.cache = self._eager(config, layout) if isinstance(config, SGLangConfig) else self._lazy(config, layout)
        self.identity = f"{options.model} {layout} {self.cache.tree.big_page_tokens}"

        self._graph_sizes, self._decode_width = config.cuda_graph_bs if options.uses_graphs else (), config.mtp_step + 1
        if options.model == "witness":
            self.model = PagedWitness(layout, hardware)
            self.batches = PaddedBatches(self.model, self.kv, self.window, self.live, self._graph_sizes)
        else:
            real = (
                PagedMla(self.kv.rows, hardware)
                if self.is_mla
                else PagedQwen(config, self.kv.rows, self.live, hardware)
            )
            self.model = RaggedModel(real, self.kv.spare_slot, self.live, hardware)

    def begin_step(self, decodes: Collection[Sequence], prefills: Collection[Sequence]) -> None:
        if isinstance(self.model, PagedWitness):
            self.batches.begin(decodes, prefills)

    def forward(self, works: list[Work], is_decode: bool = False) -> list[Output]:
        if isinstance(self.model, PagedWitness):
            return self.batches.decode(works) if is_decode else self.batches.prefill(works)
        size = graph_size(len(works), self._graph_sizes) if is_decode else None
        return self.model.decode(works, size, self._decode_width) if size else self.model.run(works)

    def _lazy(self, config: Config, layout: Layout) -> Coordinator:
        # Only the state after the whole prompt reaches a decode worker, so a big page there would lack its checkpoint.
        big_page_tokens = 2 * MAX_TOKENS if self.role == "decode" and self.live else config.big_page_tokens
        self.kv = FullKV(layout, config.device_tokens, self.hardware)
        kinds: list[StateKind] = [self.kv]
        if self.live and isinstance(config, LinearFullConfig):
            kinds.append(Recurrent(config, big_page_tokens, self.live))
        return Coordinator(config, big_page_tokens, kinds)

    def _eager(self, config: SGLangConfig, layout: Layout) -> Coordinator:
        hardware, is_cached = self.hardware, self.role != "decode"
        self.kv = (
            Latent(config, layout, hardware) if isinstance(config, MlaConfig) else PagedKV(config, layout, hardware)
        )
        if isinstance(config, WindowConfig):
            rows = RowShape(layout.kv_layers, layout.kv_words - 1, 1)
            self.window = Window(config, {"window": rows}, hardware, is_cached=is_cached)
        states = Tracked(config, self.live, is_cached=is_cached) if self.live else None
        return EagerCoordinator(config, [kind for kind in (self.kv, self.window, states) if kind], self.role)


class V4Stack(Stack):
    model: PagedV4Witness | PagedDeepseekV4

    def __init__(self, config: DeepseekV4Config, options: Options, role: Role) -> None:
        super().__init__(options, role)
        hardware, is_witness = self.hardware, options.model == "witness"
        layout = V4_WITNESS_LAYOUT if is_witness else v4_layout(v4_shape(config))
        self.identity = f"{options.model} {layout} {v4_shape(config)} {config.page_tokens} {config.mtp_step}"
        self.model = PagedV4Witness(config, hardware) if is_witness else PagedDeepseekV4(config, hardware.device)
        kinds: list[RowKind] = [
            Compressed(config, layout, hardware),
            Window(config, layout, hardware, is_cached=role != "decode", ratio=config.compress_ratios[0]),
            RequestRing(config, layout, hardware),
        ]
        self.kind_of = {name: kind for kind in kinds for name in kind.pools}
        self.cache = EagerCoordinator(config, [*kinds], role)

    def forward(self, works: list[Work], is_decode: bool = False) -> list[Output]:
        return [
            self.model.forward(RowStep(tokens, sequence.position, SequenceRows(self.kind_of, sequence), num_candidates))
            for sequence, tokens, num_candidates in works
        ]


def build_stack(options: Options, role: Role) -> Stack:
    config = options.config
    return V4Stack(config, options, role) if isinstance(config, DeepseekV4Config) else KVStack(options, role)
