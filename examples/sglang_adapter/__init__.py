"""`--target sglang`: the installed SGLang's radix cache, allocators, pools and HiCache, through the adapter seam."""

import sys
from importlib.metadata import PackageNotFoundError, version

from msgspec.structs import replace

from hybridcheck.core.child_process import folder_of
from hybridcheck.core.errors import UsageError
from hybridcheck.execution.target import Target
from hybridcheck.session.driving import importing
from hybridcheck.targets.adapted import Adapted
from hybridcheck.targets.sglang.stand_ins import install_stand_ins

CORES = ("rust", "python")
UNTESTED = "SGLang's scheduler, PD, kernels and streams; every copy ends before the next call"


def open_sglang(core: str) -> Target:
    core = core or CORES[0]
    if core not in CORES:
        raise UsageError(f"SGLang has no tree core `{core}`; use sglang (the Rust core) or sglang:python")
    try:
        installed = version("sglang")
    except PackageNotFoundError:
        raise UsageError(f"{sys.executable} has no sglang; name an interpreter that has it with --python") from None
    with importing(f"SGLang {installed}", folder_of("sglang")):
        install_stand_ins()
        from hybridcheck.targets.sglang.deepseek_v4 import SGLangV4
        from hybridcheck.targets.sglang.kv import SGLangFull, SGLangMamba
    name = f"SGLang {installed} with its {core.capitalize()} tree core"
    target = Adapted([SGLangMamba(core), SGLangV4(core), SGLangFull(core)], name)
    target.capabilities = replace(
        target.capabilities,
        untested=UNTESTED,
        follows_until_eviction=(SGLangV4.family,),
        sources=(folder_of("sglang"),),
    )
    return target
