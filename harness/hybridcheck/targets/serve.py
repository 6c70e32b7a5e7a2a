"""The child's side of `child`: loads the target, then runs each plan that it is sent."""

import faulthandler
import os
import sys
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hybridcheck.core.errors import AdapterFault, UsageError
from hybridcheck.execution.adapter import Adapter
from hybridcheck.execution.runner import run_plan
from hybridcheck.execution.target import Target


def load(name: str) -> Target:
    module, _, rest = name.partition(":")
    if module == "lightllm":
        from hybridcheck.targets.lightllm import LightLLM

        return LightLLM(Path(rest).expanduser())
    if module == "sglang":
        from hybridcheck.targets.sglang import open_sglang

        return open_sglang(rest or "rust")
    try:
        made = getattr(import_module(module), rest)()
    except Exception as error:
        fix = "name a module that can be imported from here, and a factory in it that takes no arguments"
        raise UsageError(f"the target {name} cannot be loaded ({type(error).__name__}: {error}); {fix}") from None
    if isinstance(made, Adapter):
        from hybridcheck.targets.adapted import Adapted

        return Adapted([made], name)
    if not isinstance(made, Target):
        raise UsageError(f"{name} returned a {type(made).__name__}; return a CacheAdapter or a Target")
    return made


def serve(pipe: "Connection[Any, Any]", name: str) -> None:
    try:
        target = load(name)
        pipe.send(target.capabilities)
        while True:
            try:
                plan = pipe.recv()
            except EOFError:
                return target.close()
            pipe.send(run_plan(plan, target.open, pipe.send))
    except UsageError as error:
        pipe.send(error)
    except Exception:
        pipe.send(AdapterFault(traceback.format_exc()))


if __name__ == "__main__":
    faulthandler.enable(all_threads=False)
    serve(Connection(int(sys.argv[1])), sys.argv[2])
    os._exit(0)  # outside code may have left threads and exit hooks, and nothing here needs either
