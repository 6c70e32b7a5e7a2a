"""A target's name, parsed. No other module looks inside one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hybridcheck.core.errors import UsageError
from hybridcheck.targets import scopes

Place = Literal["here", "child", "remote"]


@dataclass(frozen=True)
class Server:
    """An engine's own HTTP server, for `serve`."""

    policy: str
    families: tuple[str, ...]
    defaults: dict[str, int]  # of the config


@dataclass(frozen=True)
class Kind:
    place: Place  # where it runs
    engine: str = ""  # the name of one that has a driver
    stands_alone: bool = False  # whether it needs no argument
    takes_checkout: bool = False  # whether the argument is the folder of its sources
    package_folder: str = ""  # where its repository keeps the package, if not at the top
    extra: str = ""  # of ours, that installs what it needs
    marker: str = ""  # a folder by which a checkout of it is known
    cache: tuple[str, ...] = ()  # the files whose branches guide a search, and in which mutants are planted
    unrelated: tuple[str, ...] = ()  # those that `check` leaves out of its scope
    findings: str = ""  # the folder of cases that show its known defects
    server: Server | None = None
    real_model_devices: tuple[str, ...] = ()  # where its own layers and kernels can be run, through its server

    def in_folder(self, top: Path) -> "Kind":
        """An unpacked wheel has the package at its top."""
        prefix = f"{self.package_folder}/"
        if not self.package_folder or not (top / self.marker.removeprefix(prefix)).is_dir():
            return self
        cache, unrelated = (
            tuple(entry.removeprefix(prefix) for entry in each) for each in (self.cache, self.unrelated)
        )
        marker = self.marker.removeprefix(prefix)
        return replace(self, package_folder=".", marker=marker, cache=cache, unrelated=unrelated)

    @property
    def package(self) -> str:
        """The folder of its Python package, in a checkout."""
        return self.marker.rpartition("/")[0]

    @property
    def traced(self) -> tuple[str, ...]:
        """Its cache's files, wherever it is installed."""
        entries = (entry.removeprefix(f"{self.package_folder}/") for entry in self.cache)
        return tuple(f"*/{entry}{end}" for entry in entries for end in ("", "/*"))


LIGHTLLM_SIZES = {"device_tokens": 8192, "linear_att_hash_page_size": 64, "linear_att_page_block_num": 4}
SGLANG_DEFAULTS = {"device_tokens": 8192, "disaggregation_decode_enable_radix_cache": False}
SGLANG_FAMILIES = ("linear_full", "deepseek_v4", "mla", "full", "window_full")
VLLM_FAMILIES = ("linear_full", "window_full", "linear_window_full", "deepseek_v4", "full")
SGLANG = Kind(
    "child",
    "SGLang",
    stands_alone=True,
    takes_checkout=True,
    package_folder="python",
    marker="python/sglang/srt",
    cache=scopes.SGLANG_CACHE,
    unrelated=scopes.SGLANG_UNRELATED,
    findings="sglang_scheduler",
    server=Server("sglang", SGLANG_FAMILIES, SGLANG_DEFAULTS),
    real_model_devices=("cuda",),
)
VLLM = Kind(
    "child",
    "vLLM",
    stands_alone=True,
    takes_checkout=True,
    marker="vllm/v1",
    cache=scopes.VLLM_CACHE,
    unrelated=scopes.VLLM_UNRELATED,
    findings="vllm",
    server=Server("vllm", VLLM_FAMILIES, {"device_tokens": 8192}),
    real_model_devices=("cuda",),
)

KINDS = {
    "bundled": Kind("here", stands_alone=True),
    "fault": Kind("here"),
    "lightllm": Kind(
        "child",
        "LightLLM",
        takes_checkout=True,
        extra="[lightllm]",
        marker="lightllm/server",
        cache=scopes.LIGHTLLM_CACHE,
        unrelated=scopes.LIGHTLLM_UNRELATED,
        findings="lightllm",
        server=Server("lightllm", ("linear_full",), LIGHTLLM_SIZES),
        real_model_devices=("cpu", "cuda"),
    ),
    "sglang": SGLANG,
    "sglang:scheduler": SGLANG,
    "vllm": VLLM,
    "vllm:scheduler": VLLM,
    "vllm:gpu-runner": VLLM,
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
        return f"{self.head}:{self.argument}" if self.argument else self.head

    @property
    def kind(self) -> Kind:
        kind = KINDS.get(self.head, FACTORY)
        return kind.in_folder(Path(self.argument).expanduser()) if kind.takes_checkout and self.argument else kind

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
        return Path(self.argument).expanduser() if self.kind.takes_checkout and self.argument else None


BUNDLED = TargetSpec("bundled")


def parse_target(name: str) -> TargetSpec:
    heads = (head for head in KINDS if f"{name}:".startswith(f"{head}:"))
    head = max(heads, key=len, default=name.partition(":")[0])
    argument = name[len(head) + 1 :]
    spec = TargetSpec(head, argument)
    if spec.kind is FACTORY and name.rpartition(":")[2].isdigit():
        raise UsageError(f"the target `{name}` is not known; for a live server, begin it with http://")
    if not head or not (argument or spec.kind.stands_alone) or (head == "bundled" and argument):
        raise UsageError(
            f"the target `{name}` is not known; use lightllm:PATH, sglang, vllm, module:factory, a URL or bundled"
        )
    return spec


def launched(command: str) -> TargetSpec:
    return TargetSpec("launch", command)


def recognise(top: Path) -> TargetSpec | None:
    """The engine that a folder is a checkout of."""
    heads = (
        head for head, kind in KINDS.items() if kind.takes_checkout and (top / kind.in_folder(top).marker).is_dir()
    )
    return next((TargetSpec(head, str(top)) for head in heads), None)
