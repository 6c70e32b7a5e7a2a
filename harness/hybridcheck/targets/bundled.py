"""The bundled engine as a target."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from pathlib import Path

import torch

from hybridcheck.core.child_process import folder_of
from hybridcheck.core.errors import UsageError
from hybridcheck.execution.damage import Damage
from hybridcheck.execution.declarations import declarations
from hybridcheck.execution.event_queue import EventQueue
from hybridcheck.execution.runner import Session
from hybridcheck.execution.target import Capabilities, Target
from hybridcheck.execution.trace import Plan
from hybridcheck.schedule.features import FEATURES
from hybridcheck.stores.remote import RemoteStores
from hybridcheck_engine.memory import PoolTooLarge
from hybridcheck_engine.pd.master import Master
from hybridcheck_engine.pd.processes import DistributedMaster, ProcessPair
from hybridcheck_engine.pd.workers import DecodeWorker, PrefillWorker
from hybridcheck_engine.stack import Options
from hybridcheck_engine.worker import Worker
from hybridcheck_kernels import Backend
from hybridcheck_reference.config import ModelName
from hybridcheck_reference.events import PAGE_KINDS, Damaged, Event, Lost, StoredComponent
from hybridcheck_reference.families import FAMILIES

SOURCES = (folder_of("hybridcheck_engine"), folder_of("hybridcheck_kernels"), Path(__file__).with_name("faults"))
OPS_NAMES = {"torch": "PyTorch ops", "triton": "Triton kernels", "interpreted": "interpreted Triton"}


class BundledSession(EventQueue):
    """The engine's own calls, and the steps that are done to an engine rather than by it."""

    def __init__(self, engine: Worker | Master, storage_folder: Path | None, plan: Plan) -> None:
        super().__init__()
        self.engine, self.storage_folder, self._roles = engine, storage_folder, plan.roles
        self.submit, self.abort, self.pause, self.evict = engine.submit, engine.abort, engine.pause, engine.evict
        self.step, self.is_idle, self.audit = engine.step, engine.is_idle, engine.audit
        self.rewind, self.flush, self.close_session = engine.rewind, engine.flush, engine.close_session
        self.show_cache = engine.show_cache
        self.events += (each for role in plan.roles for each in declarations(plan.config, role))
        self._damage = Damage()

    def damage_storage(self, bit: int) -> None:
        self._damage.flip(self._files("*"), bit)
        self.engine.restart_storage()
        self.events += map(Damaged, self._roles)

    def lose_storage(self, component: StoredComponent) -> None:
        for path in self._files(PAGE_KINDS[component]):
            path.unlink()
        self.engine.restart_storage()
        self.events += (Lost(role, component) for role in self._roles)

    def take_events(self) -> list[Event]:
        return super().take_events() + self.engine.take_events()

    def _files(self, pool: str) -> list[Path]:
        paths = self.storage_folder.glob(f"*/{pool}/**/*") if self.storage_folder else ()
        return [path for path in paths if path.is_file() and not path.is_symlink()]


class Bundled(Target):
    uses_graphs = True

    def __init__(
        self,
        device: str = "cpu",
        ops: Backend | None = None,
        pd_processes: bool = False,
        stores: RemoteStores | None = None,
    ) -> None:
        """`stores` takes the place of the bundled store, and is closed with the target."""
        if stores and pd_processes:
            raise UsageError("another store cannot be reached from --pd-processes; drop one of the two")
        if device not in ("cpu", "cuda"):
            raise UsageError(f"--device {device} is not supported; use cpu or cuda")
        if device == "cuda" and not torch.cuda.is_available():
            raise UsageError(
                "--device cuda needs a GPU and a CUDA build of torch, and torch finds none; use --device cpu"
            )
        self.device, self.pd_processes, self._stores = device, pd_processes, stores
        self.ops: Backend = ops or ("triton" if device == "cuda" else "torch")
        if self.ops == "triton" and device == "cpu":
            raise UsageError("compiled Triton needs --device cuda; on a CPU use --ops interpreted")
        where = torch.cuda.get_device_name() if device == "cuda" else "CPU"
        description = f"bundled engine, {OPS_NAMES[self.ops]} on {where}"
        if pd_processes:
            description += ", PD in two processes"
        description += f", storage in {stores.description}" if stores else ""
        families = tuple(name for name, family in FAMILIES.items() if not family.is_opaque)
        # A session pins what its last turn left, and under LightLLM's policy a turn's output leaves nothing.
        sessions = {name: FEATURES for name in families if FAMILIES[name].default_policy != "lightllm"}
        self.capabilities = Capabilities(
            description,
            families,
            ("witness", "real"),
            ("normal", "pd"),
            FEATURES - {"sessions"},
            family_features=sessions,
            lists_cache=True,
            sources=SOURCES,
        )
        self._pair: ProcessPair | None = None

    @contextmanager
    def open(self, plan: Plan) -> Iterator[Session]:
        with tempfile.TemporaryDirectory(prefix="hybridcheck-") if plan.config.has_storage else nullcontext() as name:
            folder = Path(name) if name else None
            options = Options(
                plan.config,
                plan.model,
                self.device,
                self.ops,
                folder,
                plan.with_pages,
                plan.with_contents,
                self.uses_graphs,
            )
            options = replace(options, open_store=self._stores.open) if self._stores else options
            try:
                engine = Worker(options) if plan.mode == "normal" else self._master(options)
            except PoolTooLarge as error:
                raise UsageError(f"with the {plan.model} model {error}; lower the case's capacities") from None
            with closing(engine):
                yield BundledSession(engine, folder, plan)

    def plainer(self, family: str, model: ModelName) -> Iterator[tuple[str, Target]]:
        if self.ops != "torch":
            yield "Triton", self._like(ops="torch")
        if not FAMILIES[family].is_compressed:  # whose models have no graphs
            yield "graphs and their padding", self._like(uses_graphs=False)

    def _like(self, **changes: object) -> "Bundled":
        """It borrows this one's processes, so only this one is closed."""
        other = copy(self)
        vars(other).update(changes)
        return other

    def close(self) -> None:
        if self._pair:
            self._pair.close()
        if self._stores:
            self._stores.close()

    def _master(self, options: Options) -> Master:
        if not self.pd_processes:
            return Master(PrefillWorker(options), DecodeWorker(options))
        if not self._pair or not self._pair.is_open:
            self._pair = ProcessPair(self.device)
        return DistributedMaster(self._pair, options)
