"""From targets' names to what is under test. The commands, `Bench` and the pytest plugin all come through here."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import repeat
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hybridcheck.commands.driver import trial
from hybridcheck.core.documents import check_writable
from hybridcheck.core.errors import CannotStart, OnlyTheBaseStarts, Undrivable, UsageError, redact
from hybridcheck.core.jobs import visible_gpus
from hybridcheck.execution.target import Target
from hybridcheck.schedule.connectors import known_connector
from hybridcheck.schedule.files import known_defects, load_cases
from hybridcheck.servers.options import ServerOptions
from hybridcheck.subjects.base import Subject
from hybridcheck.subjects.base_runs import BaseRuns
from hybridcheck.subjects.comparison import Comparison
from hybridcheck.subjects.golden import Unfinished
from hybridcheck.subjects.records import record_files
from hybridcheck.subjects.review import Purpose, Review, ShippedDefects, Survey
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.subjects.tentative import TentativeReview
from hybridcheck.targets import EngineOptions, open_target
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck.targets.project import driver_folder
from hybridcheck.targets.spec import TargetSpec
from hybridcheck_reference.config import ModelName

NO_BASE = "the working tree loads but its base does not, so name a later --base, or use `verify` and `fuzz`"


@dataclass(frozen=True)
class Setup:
    python: str | None = None
    engine: EngineOptions = field(default_factory=EngineOptions)
    uses_policy: bool = True
    server: ServerOptions = field(default_factory=ServerOptions)
    golden: Path | None = None  # a server's
    records: bool = False  # whether that is to be written
    show: Callable[[str], None] = lambda message: None
    child_options: Sequence[ChildOptions] = ()  # one for each target, if any
    purpose: Purpose | None = None
    base_runs: BaseRuns | None = None
    is_tentative: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)  # those of `--set`
    model: ModelName | None = None
    checkpoint: Path | None = None  # the user's own, for an engine's real model


@contextmanager
def open_subject(specs: Sequence[TargetSpec], setup: Setup) -> Iterator[Subject]:
    """One target or server, or two that are compared."""
    if setup.checkpoint and not all(spec.kind.engine for spec in specs):
        raise UsageError("only an engine's server can load a checkpoint; give --target lightllm:PATH, vllm or sglang")
    with ExitStack() as stack:
        if any(spec.is_server for spec in specs):
            try:
                subject = _open_servers(specs, setup, stack)
            except UsageError as error:
                raise UsageError(redact(str(error))) from None
            yield subject
            return
        if setup.model == "real" and all(spec.kind.engine for spec in specs):
            yield _open_real(specs, setup, stack)
            return
        targets = _open_targets(specs, setup, stack)
        doubts = _try_new_shapes(specs, targets, setup)
        first, *others = (SingleTarget(target, setup.uses_policy) for target in targets)
        if setup.purpose == "survey":
            yield Survey(first.target, setup.uses_policy)
        elif setup.purpose:
            allows_change, shipped = setup.purpose == "new policy", _shipped_defects(specs[-1], setup.overrides)
            review = TentativeReview if setup.is_tentative else Review
            yield review(first, others[0], allows_change, shipped, setup.overrides, doubts, setup.base_runs)
        else:
            yield Comparison(first, *others) if others else first


def _open_targets(specs: Sequence[TargetSpec], setup: Setup, stack: ExitStack) -> list[Target]:
    def start(index: int, driver: Path | None = None) -> Target:
        options = setup.child_options[index] if setup.child_options else ChildOptions()
        if driver:
            options = replace(options, driver=str(driver))
        return stack.enter_context(closing(open_target(specs[index], setup.python, setup.engine, options)))

    if setup.purpose not in ("refactor", "new policy"):
        return [*map(start, range(len(specs)))]
    try:
        tree = start(1)
    except (CannotStart, Undrivable) as error:
        try:
            start(0)
        except UsageError:
            raise error from None  # it is not the change that keeps it from starting
        raise OnlyTheBaseStarts(cause=error) from None
    try:
        try:
            return [start(0), tree]
        except Undrivable:  # the change may be the one that mends the driver
            return [start(0, driver_folder(specs[1])), tree]
    except UsageError as error:
        raise UsageError(f"{NO_BASE}. In the base, {error}") from None


def _try_new_shapes(specs: Sequence[TargetSpec], targets: list[Target], setup: Setup) -> list[str]:
    """Runs `driver test` on a tree of a shape that the driver has never run on, and raises if it fails.

    Where it passes on a base of the same shape, the change is what broke it: the run goes on, and cannot pass.
    """

    def failure(index: int) -> str | None:
        if not (shape := targets[index].capabilities.untried_shape):
            return None
        options = setup.child_options[index] if setup.child_options else ChildOptions()
        with closing(open_target(specs[index], setup.python, setup.engine, options)) as target:
            failed = next((each for each in trial(specs[index], target, setup.show) if not each.is_ok), None)
        if not failed:
            return None
        return f"this tree has {shape}, so `driver test` must pass first, and it does not: {failed.text}"

    if setup.purpose not in ("refactor", "new policy"):
        if reason := next(filter(None, map(failure, range(len(specs)))), None):
            raise Undrivable(reason)
        return []
    reason = failure(1)
    if reason and (len({each.capabilities.untried_shape for each in targets}) > 1 or failure(0)):
        raise Undrivable(reason)
    return [reason] if reason else []


def _shipped_defects(spec: TargetSpec, overrides: Mapping[str, Any] = {}) -> ShippedDefects:
    if not (name := spec.kind.findings):
        return ShippedDefects()
    records = [record for file in record_files(name, overrides) for record in file.findings]
    known = [entry for record in records for entry in record.entries()]
    cases = load_cases([known_defects() / name])
    if (connector := known_connector(overrides)) and connector.findings:
        cases += load_cases([known_defects() / connector.findings], overrides)
    return ShippedDefects(known, cases)


def check_device(device: str) -> None:
    if device not in ("cpu", "cuda"):
        raise UsageError(f"--device {device} is not supported; use cpu or cuda")
    if device == "cuda" and not visible_gpus():
        raise UsageError("--device cuda needs a GPU, and nvidia-smi lists none; use --device cpu")


def _open_real(specs: Sequence[TargetSpec], setup: Setup, stack: ExitStack) -> Subject:
    if not find_spec("safetensors"):
        raise UsageError("the real model needs safetensors; install that, or hybridcheck's `lightllm` extra")
    from hybridcheck.servers.real.checkout import Checkout
    from hybridcheck.servers.real.own_checkpoint import open_own_checkpoint
    from hybridcheck.servers.real.subjects import RealModel, RealPair

    device, checkouts = setup.engine.device, []
    if setup.engine != EngineOptions(device):
        raise UsageError("--ops, --pd-processes and --store are for the bundled engine; drop them")
    check_device(device)
    for spec, options in zip(specs, setup.child_options or repeat(ChildOptions()), strict=False):
        if device not in spec.kind.real_model_devices:
            raise UsageError(f"{spec.kind.engine}'s own layers need a GPU; add --device cuda, or drop --model")
        if spec.checkout and not (spec.checkout / spec.kind.in_folder(spec.checkout).marker).is_dir():
            raise UsageError(f"{spec.argument} has no {spec.kind.marker} folder; name the top of a checkout")
        checkouts.append(stack.enter_context(closing(Checkout(spec, setup.python, device, options, setup.checkpoint))))
    if setup.checkpoint:
        return open_own_checkpoint(checkouts, setup.purpose is not None, setup.show, stack)
    first, *others = (RealModel(checkout, setup.show) for checkout in checkouts)
    if not others:
        return first
    has_deleted_code = bool(setup.child_options and setup.child_options[0].marks)
    shipped = {entry.signature for entry in _shipped_defects(specs[-1]).known}
    return RealPair(first, others[0], setup.purpose is not None, has_deleted_code, shipped)


def _open_servers(specs: Sequence[TargetSpec], setup: Setup, stack: ExitStack) -> Subject:
    from hybridcheck.servers.deployment import load_deployment
    from hybridcheck.servers.golden import DEFAULT_PATH, read_golden
    from hybridcheck.servers.launch import Launch
    from hybridcheck.servers.recording import Recorder
    from hybridcheck.servers.server import Server
    from hybridcheck.servers.subjects import ServerComparison, SingleServer

    if not all(spec.is_server for spec in specs):
        raise UsageError("a live server has its own model, so it can be compared only with another server")
    if setup.golden and len(specs) > 1:
        raise UsageError("`compare` holds B to A, not to a golden; drop --golden, or use `verify`")
    path = setup.golden or DEFAULT_PATH
    if len(specs) == 1 and (path.exists() or (setup.golden and not setup.records)):
        try:
            read_golden(path)  # before a server that may take minutes to start
        except Unfinished:
            if not setup.records:
                raise
    if setup.records:
        check_writable(path)
    places = (Launch(load_deployment(spec.launch), setup.show) if spec.launch else str(spec) for spec in specs)
    first, *others = (stack.enter_context(closing(Server(place, setup.server, setup.show))) for place in places)
    if others:
        return ServerComparison(*map(SingleServer, (first, *others)))
    if setup.records:
        return Recorder(first, path)
    return SingleServer(first, path if setup.golden or path.exists() else None)
