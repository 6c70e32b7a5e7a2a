"""The targets. Only these modules import an engine, and only when it is asked for."""

import sys
from typing import Literal

from hybridcheck.errors import UsageError
from hybridcheck.target import Target


def open_target(
    name: str,
    python: str | None = None,
    device: str = "cpu",
    ops: Literal["torch", "triton", "interpreted"] | None = None,
    pd_processes: bool = False,
) -> Target:
    """`bundled`, `lightllm:PATH`, `sglang` or `module:factory`. Close it after use."""
    if name == "bundled":
        from hybridcheck.targets.bundled import Bundled

        return Bundled(device, ops, pd_processes)
    if name != "sglang" and not all(name.partition(":")):
        raise UsageError(f"the target `{name}` is not known; use bundled, lightllm:PATH, sglang or module:factory")
    if (device, ops, pd_processes) != ("cpu", None, False):
        raise UsageError(f"--device, --ops and --pd-processes are for the bundled engine; drop them for {name}")
    from hybridcheck.targets.child import Child

    return Child(name, python or sys.executable)
