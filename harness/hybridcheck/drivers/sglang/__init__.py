"""SGLang's own scheduler, model runner, caches and PD queues, with the witness as the model.

This runs only in a child process, because its stand-ins patch torch and the standard library for good.
"""

import sys
from importlib.util import find_spec

from hybridcheck.core.errors import UsageError
from hybridcheck.execution.target import Target


def open_scheduler(folder: str) -> Target:
    if not find_spec("greenlet"):
        raise UsageError(f"stepping SGLang's threads needs the package `greenlet`; install it for {sys.executable}")
    from hybridcheck.drivers.sglang.target import SGLang

    return SGLang(folder)
