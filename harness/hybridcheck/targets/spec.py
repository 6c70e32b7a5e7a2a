"""A target's name, parsed. No other module looks inside one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hybridcheck.core.errors import UsageError

Place = Literal["here", "child", "remote"]


@dataclass(frozen=True)
class Server:
    """An engine's own HTTP server, for `serve`."""

    module: str  # of ours, that starts it
    policy: str
    families: tuple[str, ...]
    defaults: dict[str, int]  # of the config


@dataclass(frozen=True)
class Kind:
    place: Place  # where it runs
    factory: str = ""  # of ours, as module:function, which is given the argument
    stands_alone: bool = False  # whether it needs no argument
    takes_checkout: bool = False  # whether the argument is the folder of its sources
    package_folder: str = ""  # where its repository keeps the package, if not at the top
    extra: str = ""  # of ours, that installs what it needs
    marker: str = ""  # a folder by which a checkout of it is known
    scope: tuple[str, ...] = ()  # its cache, scheduler and PD code, whether or not it can run here
    findings: str = ""  # the folder of cases that show its known defects
    needs: tuple[str, str] | None = None  # a package, and the target that `check` runs where that is not installed
    server: Server | None = None
    deeper: tuple[str, tuple[str, ...]] | None = None  # a slower target, and the files that only it runs

    def in_folder(self, top: Path) -> "Kind":
        """An unpacked wheel has the package at its top."""
        prefix = f"{self.package_folder}/"
        if not self.package_folder or not (top / self.marker.removeprefix(prefix)).is_dir():
            return self
        scope = tuple(entry.removeprefix(prefix) for entry in self.scope)
        return replace(self, package_folder=".", marker=self.marker.removeprefix(prefix), scope=scope)

    @property
    def traced(self) -> tuple[str, ...]:
        """The scope, wherever it is installed."""
        entries = (entry.removeprefix(f"{self.package_folder}/") for entry in self.scope)
        return tuple(f"*/{entry}{end}" for entry in entries for end in ("", "/*"))


def _under(folder: str, names: str) -> tuple[str, ...]:
    return tuple(f"{folder}/{name}" for name in names.split())


LIGHTLLM_SCOPE = (
    *_under(
        "lightllm/server", "router multi_level_kv_cache httpserver_for_pd_master httpserver/pd_loop.py pd_io_struct.py"
    ),
    *_under(
        "lightllm/server/core/objs", "req.py shm_req_manager.py shm_objs_io_buffer.py token_chunck_hash_list.py pd_*"
    ),
    *_under("lightllm/common", "*cache* kv_trans_kernel req_manager* basemodel/attention/linear"),
    *_under("lightllm/common/basemodel/triton_kernel", "*copy* *kv_cache* kv_move.py mtp_utils.py gen_mtp*"),
    "lightllm/utils/kv_cache_utils.py",
)
LIGHTLLM_SIZES = {"device_tokens": 8192, "linear_att_hash_page_size": 64, "linear_att_page_block_num": 4}
SGLANG_DEFAULTS = {"device_tokens": 8192, "disaggregation_decode_enable_radix_cache": False}
SGLANG_FAMILIES = ("linear_full", "deepseek_v4", "mla", "full", "window_full")
SGLANG_SCOPE = (
    *_under("python/sglang/srt", "mem_cache disaggregation model_executor/pool_configurator.py"),
    *_under("python/sglang/srt/managers", "cache_controller.py req.py schedule*"),
    "python/sglang/srt/layers/attention/hybrid_linear_attn_backend.py",  # which plans the snapshots
)
VLLM_FAMILIES = ("linear_full", "window_full", "linear_window_full", "deepseek_v4", "full")
VLLM_GPU_SCOPE = (
    *_under("vllm/v1/worker/gpu", "model_runner.py block_table.py input_batch.py states.py model_states/mamba*"),
    "vllm/v1/worker/mamba_utils.py",
)
VLLM_SCOPE = (
    *_under("vllm/v1", "core kv_cache_interface.py request.py kv_offload attention/backends/gdn_attn.py"),
    *_under("vllm/v1/worker/cpu", "standalone_model_runner.py block_table.py model_states/mamba*"),
    *_under("vllm/distributed/kv_transfer/kv_connector/v1", "offloading offloading_connector.py nixl/*scheduler.py"),
)
VLLM = Kind(
    "child",
    "hybridcheck.targets.vllm:at_cpu_runner",
    stands_alone=True,
    takes_checkout=True,
    marker="vllm/v1",
    scope=(*VLLM_SCOPE, *VLLM_GPU_SCOPE),
    findings="vllm",
    deeper=("vllm:gpu-runner", VLLM_GPU_SCOPE),
    server=Server("hybridcheck.targets.vllm.server", "vllm", VLLM_FAMILIES, {"device_tokens": 8192}),
)

KINDS = {
    "bundled": Kind("here", stands_alone=True),
    "fault": Kind("here"),
    "lightllm": Kind(
        "child",
        "hybridcheck.targets.lightllm:LightLLM",
        takes_checkout=True,
        extra="[lightllm]",
        marker="lightllm/server",
        scope=LIGHTLLM_SCOPE,
        findings="lightllm",
        server=Server("hybridcheck.targets.lightllm.server", "lightllm", ("linear_full",), LIGHTLLM_SIZES),
    ),
    "sglang": Kind(
        "child",
        "hybridcheck.targets.sglang:open_sglang",
        stands_alone=True,
        package_folder="python",
        marker="python/sglang/srt",
        scope=SGLANG_SCOPE,
        findings="sglang",
    ),
    "sglang:scheduler": Kind(
        "child",
        "hybridcheck.targets.sglang_scheduler:open_scheduler",
        stands_alone=True,
        takes_checkout=True,
        package_folder="python",
        marker="python/sglang/srt",
        scope=SGLANG_SCOPE,
        findings="sglang_scheduler",
        needs=("greenlet", "sglang:python"),
        server=Server("hybridcheck.targets.sglang_scheduler.server", "sglang", SGLANG_FAMILIES, SGLANG_DEFAULTS),
    ),
    "vllm": VLLM,
    "vllm:scheduler": replace(VLLM, factory="hybridcheck.targets.vllm:at_scheduler", server=None, deeper=None),
    "vllm:gpu-runner": replace(VLLM, factory="hybridcheck.targets.vllm:at_gpu_runner", server=None, deeper=None),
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
            f"the target `{name}` is not known; use lightllm:PATH, sglang:scheduler, vllm, module:factory, a URL or "
            "bundled"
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
