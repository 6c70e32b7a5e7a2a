"""How a fault is declared, and the target that has one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from msgspec.structs import replace

from hybridcheck.core.errors import AdapterFault
from hybridcheck.execution.runner import Session, run_plan
from hybridcheck.execution.trace import Plan, Trace
from hybridcheck.targets.bundled import Bundled

Original = Callable[..., Any]
STATE = "conv ssm"


class Plant:
    """Given to a fault for one run. `@plant(Class)` puts a function in place of the method with its name."""

    def __init__(self, patches: ExitStack, trace: Trace) -> None:
        self._patches, self._trace = patches, trace
        self.fired_steps: set[int] = set()

    def __call__(self, owner: object) -> Callable[[Original], None]:
        def override(replacement: Original) -> None:
            original = getattr(owner, replacement.__name__)

            def method(*arguments: Any, **keywords: Any) -> Any:
                return replacement(original, *arguments, **keywords)

            self._patches.enter_context(mock.patch.object(owner, replacement.__name__, method))

        return override

    def fires(self, condition: object = True) -> bool:
        """Notes the step at which the fault does its harm, against which `bisect` is scored."""
        if condition:
            self.fired_steps.add(self._trace.frames[-1].step if self._trace.frames else 0)
        return bool(condition)


@dataclass(frozen=True)
class Fault:
    name: str
    kind: str
    family: str
    source: str  # owner/repository#number or owner/repository@commit, on GitHub
    corrupts: tuple[str, ...]  # the components that it makes wrong, if any
    install: Callable[[Plant], None]

    def __reduce__(self) -> tuple[Callable[[str], "Fault"], tuple[str]]:
        """Another process has the same table, and cannot be sent a function."""
        return _declared, (self.name,)

    @property
    def url(self) -> str:
        return "https://github.com/" + self.source.replace("#", "/issues/").replace("@", "/commit/")

    @property
    def only_loses_hits(self) -> bool:
        """Every token and cell is then right, and every slot has its owner."""
        return self.kind in ("checkpoint_unreachable", "eviction_policy_hit_loss")

    @property
    def summary(self) -> str:
        return self.install.__doc__ or ""


FAULTS: dict[str, Fault] = {}


def _declared(name: str) -> Fault:
    return FAULTS[name]


def fault(kind: str, source: str, corrupts: str = "", family: str = "") -> Callable[[Callable[[Plant], None]], None]:
    """The function's name is the fault's, and its module's name is the family unless that is given."""

    def declare(install: Callable[[Plant], None]) -> None:
        name, module = install.__name__.replace("_", "-"), install.__module__.rpartition(".")[2]
        FAULTS[name] = Fault(name, kind, family or module, source, tuple(corrupts.split()), install)

    return declare


class Faulty(Bundled):
    """The bundled engine, with the fault in place during each run of its family."""

    def __init__(self, planted: Fault, *options: Any) -> None:
        super().__init__(*options)
        self.fault = planted
        self.fired_steps: set[int] = set()  # in the last run
        self._trace = Trace()
        description = f"{self.capabilities.description}, with the planted fault {planted.name}"
        self.capabilities = replace(self.capabilities, description=description, families=(planted.family,))

    @contextmanager
    def open(self, plan: Plan) -> Iterator[Session]:
        with ExitStack() as patches:
            try:
                self.fault.install(plant := Plant(patches, self._trace))
            except Exception as error:  # or the crash would count as the fault having been found
                raise AdapterFault(f"{self.fault.name} cannot be planted") from error
            self.fired_steps = plant.fired_steps
            yield patches.enter_context(super().open(plan))

    def run(self, plan: Plan) -> Trace:
        self._trace = trace = Trace()
        trace.failure = run_plan(plan, self.open, trace.frames.append, self.capabilities.sources)
        return trace
