"""Finding and importing vLLM, installed or in a folder. `their` has what we use of it, under our names."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

from hybridcheck.core.errors import UsageError
from hybridcheck.session.driving import importing
from hybridcheck.session.names import Names, released_version
from hybridcheck.targets.child_options import given
from hybridcheck.targets.project import load_project

Depth = Literal["scheduler", "CPU runner", "GPU runner"]

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps Triton although it has no driver
}

their: Any = SimpleNamespace()


class Source:
    def __init__(self, folder: str, depth: Depth) -> None:
        top = Path(folder).expanduser().resolve()
        if folder:
            if not (top / "vllm/v1").is_dir():
                raise UsageError(f"{folder} has no vllm/v1 folder; name the top of a checkout or an unpacked wheel")
            sys.path.insert(0, str(top))
        if not (spec := find_spec("vllm")) or not spec.origin:
            raise UsageError(f"{sys.executable} has no vllm; name an interpreter that has it with --python")
        self.package = Path(spec.origin).resolve().parent
        root, renames = self.package.parent, load_project(top).names or {}
        version = released_version(self.package)
        self.names = Names(Path(__file__).parent, self.package, renames, given().names, root, top, version)
        self.title = " ".join(filter(None, ["vLLM", version, folder and f"at {folder}"]))
        if self.names.missing:
            raise self.names.error()
        if depth == "GPU runner" and not self.names.has("runners"):
            raise UsageError(f"the runners of {self.title} are too old to be run on a CPU; use --target vllm")
        if depth == "GPU runner" and not find_spec("triton"):
            raise UsageError(f"vLLM's GPU runner needs the package `triton`; install it for {sys.executable}")
        self.depth: Depth = depth if self.names.has("runners") else "scheduler"

    def load(self, log_level: str = "CRITICAL") -> None:
        os.environ.update(ENVIRONMENT)
        os.environ.setdefault("VLLM_LOGGING_LEVEL", log_level)
        if self.depth != "GPU runner":
            sys.modules["triton"] = None  # type: ignore[assignment]
        with importing(self.title, self.package):
            stand_ins = import_module("hybridcheck.drivers.vllm.stand_ins")
            stand_ins.choose_platform(self)
            unused = () if self.depth == "GPU runner" else self.names.keys_of("runners.gpu")
            self.names.load(their, [key for key in self.names.found if key not in unused])
            stand_ins.after_import(self)

    def set(self, key: str, **values: object) -> None:
        """Variables at the top of one of its modules."""
        vars(self.names.module(key)).update({self.names.spelled(key, name): value for name, value in values.items()})
