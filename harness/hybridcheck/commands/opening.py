"""From targets' names to what is under test. The commands, `Bench` and the pytest plugin all come through here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from hybridcheck.core.documents import check_writable
from hybridcheck.core.errors import UsageError, redact
from hybridcheck.execution.target import Target
from hybridcheck.servers.options import ServerOptions
from hybridcheck.subjects.base import Subject
from hybridcheck.subjects.comparison import Comparison
from hybridcheck.subjects.golden import Unfinished
from hybridcheck.subjects.review import Purpose, Review, Survey
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import EngineOptions, open_target
from hybridcheck.targets.probe import Probe
from hybridcheck.targets.spec import TargetSpec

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
    probes: Sequence[Probe] = ()  # one for each target, if any
    purpose: Purpose | None = None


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
        targets = list[Target]()
        # The working tree goes before its base, which is then blamed only for what is its own.
        for spec, probe in reversed([*zip_longest(specs, setup.probes)]):
            try:
                targets.insert(0, stack.enter_context(closing(open_target(spec, setup.python, setup.engine, probe))))
            except UsageError as error:
                if not (setup.purpose and targets):
                    raise
                raise UsageError(f"{NO_BASE}. In the base, {error}") from None
        first, *others = (SingleTarget(target, setup.uses_policy) for target in targets)
        if setup.purpose == "survey":
            yield Survey(first.target, setup.uses_policy)
        elif setup.purpose:
            yield Review(first, others[0], allows_change=setup.purpose == "new policy")
        else:
            yield Comparison(first, *others) if others else first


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
