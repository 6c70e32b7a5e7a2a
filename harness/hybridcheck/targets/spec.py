"""A target's name, parsed. No other module looks inside one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hybridcheck.core.errors import UsageError

Place = Literal["here", "child", "remote"]


@dataclass(frozen=True)
class Kind:
    place: Place  # where it runs
    factory: str = ""  # of ours, as module:function, which is given the argument
    stands_alone: bool = False  # whether it needs no argument
    takes_checkout: bool = False  # whether the argument is the folder of its sources
    package_folder: str = ""  # where its repository keeps the package, if not at the top
    extra: str = ""  # of ours, that installs what it needs


KINDS = {
    "bundled": Kind("here", stands_alone=True),
    "fault": Kind("here"),
    "lightllm": Kind("child", "hybridcheck.targets.lightllm:LightLLM", takes_checkout=True, extra="[lightllm]"),
    "sglang": Kind("child", "hybridcheck.targets.sglang:open_sglang", stands_alone=True, package_folder="python"),
    "http": Kind("remote"),
    "https": Kind("remote"),
    "launch": Kind("remote"),
}
FACTORY = Kind("child")  # any other name is the user's own module:factory


@dataclass(frozen=True)
class TargetSpec:
    head: str
    argument: str = ""

    def __str__(self) -> str:
        return f"{self.head}:{self.argument}".removesuffix(":" * (not self.argument))

    @property
    def kind(self) -> Kind:
        return KINDS.get(self.head, FACTORY)

    @property
    def is_server(self) -> bool:
        return self.kind.place == "remote"

    @property
    def fault(self) -> str:
        return self.argument if self.head == "fault" else ""

    @property
    def launch(self) -> str:
        """The command or the deployment file that starts it."""
        return self.argument if self.head == "launch" else ""

    @property
    def checkout(self) -> Path | None:
        return Path(self.argument).expanduser() if self.kind.takes_checkout else None


BUNDLED = TargetSpec("bundled")


def parse_target(name: str) -> TargetSpec:
    head, _, argument = name.partition(":")
    spec = TargetSpec(head, argument)
    if spec.kind is FACTORY and name.rpartition(":")[2].isdigit():
        raise UsageError(f"the target `{name}` is not known; for a live server, begin it with http://")
    if not head or not (argument or spec.kind.stands_alone) or (head == "bundled" and argument):
        raise UsageError(
            f"the target `{name}` is not known; use lightllm:PATH, sglang, module:factory, a URL or bundled"
        )
    return spec


def launched(command: str) -> TargetSpec:
    return TargetSpec("launch", command)
