"""From targets' names to what is under test. The commands, `Bench` and the pytest plugin all come through here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from hybridcheck.core.documents import check_writable
from hybridcheck.core.errors import CannotStart, Undrivable, UsageError, redact
from hybridcheck.execution.target import Target
from hybridcheck.schedule.files import known_defects, load_cases
from hybridcheck.servers.options import ServerOptions
from hybridcheck.subjects.base import Subject
from hybridcheck.subjects.comparison import Comparison
from hybridcheck.subjects.golden import Unfinished
from hybridcheck.subjects.known import load_known
from hybridcheck.subjects.review import Purpose, Review, ShippedDefects, Survey
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import EngineOptions, open_target
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck.targets.project import driver_folder
from hybridcheck.targets.spec import TargetSpec

NO_BASE = "the working tree loads but its base does not, so name a later --base, or use `verify` and `fuzz`"


class OnlyTheBaseStarts(UsageError):
    def __init__(self, *arguments: object, cause: CannotStart | Undrivable | None = None) -> None:
        super().__init__(*arguments)
        self.cause = cause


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
    set_keys: Sequence[str] = ()  # those of `--set`


@contextmanager
def open_subject(specs: Sequence[TargetSpec], setup: Setup) -> Iterator[Subject]:
    """One target or server, or two that are compared."""
    with ExitStack() as stack:
        if any(spec.is_server for spec in specs):
            try:
                subject = _open_servers(specs, setup, stack)
            except UsageError as error:
                raise UsageError(redact(str(error))) from None
            yield subject
            return
        targets = _open_targets(specs, setup, stack)
        first, *others = (SingleTarget(target, setup.uses_policy) for target in targets)
        if setup.purpose == "survey":
            yield Survey(first.target, setup.uses_policy)
        elif setup.purpose:
            yield Review(first, others[0], setup.purpose == "new policy", _shipped_defects(specs[-1]), setup.set_keys)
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


def _shipped_defects(spec: TargetSpec) -> ShippedDefects:
    if not (name := spec.kind.findings):
        return ShippedDefects()
    known = load_known(known_defects().with_name("examples") / f"{name}_known.yaml")
    return ShippedDefects(known, load_cases([known_defects() / name]))


def _open_servers(specs: Sequence[TargetSpec], setup: Setup, stack: ExitStack) -> Subject:
    from hybridcheck.servers.golden import DEFAULT_PATH, read_golden
    from hybridcheck.servers.recording import Recorder
    from hybridcheck.servers.server import Server
    from hybridcheck.servers.subjects import ServerComparison, SingleServer

    if not all(spec.is_server for spec in specs):
        raise UsageError("a live server has its own model, so it can be compared only with another server")
    if setup.golden and len(specs) > 1:
        raise UsageError("`compare` holds B to A, not to a golden; drop --golden, or use `verify`")
    path = setup.golden or DEFAULT_PATH
    if len(specs) == 1 and (path.exists() or (setup.golden and not setup.records)):
        with suppress(*[Unfinished] * setup.records):
            read_golden(path)  # before a server that may take minutes to start
    if setup.records:
        check_writable(path)
    first, *others = (stack.enter_context(closing(Server(spec, setup.server, setup.show))) for spec in specs)
    if others:
        return ServerComparison(first, *others)
    if setup.records:
        return Recorder(first, path)
    return SingleServer(first, path if setup.golden or path.exists() else None)
