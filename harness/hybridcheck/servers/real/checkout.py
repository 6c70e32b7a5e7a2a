"""An engine's sources, as its own server is started from them, and what that server's processes say of themselves."""

import fcntl
import linecache
import os
import shlex
import sys
from functools import cached_property
from pathlib import Path

import msgspec

from hybridcheck.core.child_process import environment_for
from hybridcheck.core.findings import Finding
from hybridcheck.core.jobs import visible_gpus
from hybridcheck.core.processes import Guard
from hybridcheck.execution.trace import Branches, Reached
from hybridcheck.execution.unmodified import ERRORS_FILE, LOCK_FILE, ORDER_FILE, REACHED_FILE, Launching, Raised
from hybridcheck.schedule.case import Mode
from hybridcheck.servers.deployment import FORMAT, Deployment, Process
from hybridcheck.servers.real import lightllm, sglang, vllm
from hybridcheck.servers.real.checkpoint import write_checkpoint
from hybridcheck.servers.real.engine import Engine, Model, Role
from hybridcheck.targets.child_options import VARIABLE, ChildOptions
from hybridcheck.targets.project import load_project
from hybridcheck.targets.spec import TargetSpec
from hybridcheck_reference.config import LinearFullConfig
from hybridcheck_reference.weights.qwen import qwen_shape

ENGINES: dict[str, Engine] = {each.ENGINE.name: each.ENGINE for each in (lightllm, sglang, vllm)}
FRAMES_SHOWN = 3
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true"}


class Checkout:
    """What all of its servers share: a folder with the checkpoint, its compiled files and their notes. Close it."""

    def __init__(
        self, spec: TargetSpec, python: str | None, device: str, options: ChildOptions, checkpoint: Path | None = None
    ) -> None:
        """Without a `checkpoint`, the model is the reference's Qwen3.5."""
        self.engine, self.device, self._guard = ENGINES[spec.kind.engine.lower()], device, Guard()
        self.title = f"{spec.kind.engine} at {spec.argument}" if spec.checkout else spec.kind.engine
        self._top, self.folder, self._python = (spec.checkout or Path()).resolve(), self._guard.folder, python
        self._names = (load_project(self._top).names or {}) | options.names
        target = f"{self.engine.name}:{self._top}" if spec.checkout else self.engine.name
        order = Launching(target, self.engine.module, device, self.engine.needs)
        (self.folder / ORDER_FILE).write_bytes(msgspec.json.encode(order))
        (self.folder / "options.json").write_bytes(msgspec.json.encode(options))
        self._environment = environment_for(self.folder, options.imports)
        # LightLLM's linear attention refuses float32, and NumPy has no bfloat16.
        dtype = None if checkpoint and device == "cuda" else "float16"
        self._model = Model(self.folder / "model", dtype, not checkpoint)
        if checkpoint:  # whose own path might have what a command takes for a placeholder
            self._model.folder.symlink_to(checkpoint.resolve())
        else:
            write_checkpoint(self._model.folder, qwen_shape(LinearFullConfig()), self.engine.nests_text_config)

    @cached_property
    def features(self) -> set[str]:
        """With "pd", if it has that mode."""
        wanted = {feature: self._spelled(text).encode() for feature, text in self.engine.features.items()}
        paths = (self._top / self.engine.name).rglob("*.py") if any(wanted.values()) else ()
        sources = b"".join(path.read_bytes() for path in paths)
        return {feature for feature, text in wanted.items() if text in sources}

    def roles(self, config: LinearFullConfig, mode: Mode) -> list[Role]:
        return self.engine.roles(config, mode, self.device, self._model)

    def deployment(self, config: LinearFullConfig, mode: Mode) -> Deployment:
        first, *others = map(self._process, self.roles(config, mode))
        processes, ready = (first, *others), self.engine.ready_route
        return Deployment(format=FORMAT, processes=processes, entry=first.name, ready=ready)

    def words(self, role: Role) -> list[str]:
        """What follows the engine's module in its command."""
        words = [*role.words]
        for name, value in role.flags.items():
            if value is not None:
                words.append(self._spelled(f"--{name}"))
                if value is not True:
                    words.append(str(value))
        return words

    def errors(self) -> list[Raised]:
        return [msgspec.json.decode(line, type=Raised) for line in self._lines(ERRORS_FILE)]

    def forget_errors(self) -> None:
        (self.folder / ERRORS_FILE).unlink(missing_ok=True)

    def gap(self) -> str | None:
        """What of ours, or of the machine's, has raised. Whatever then went wrong is not the engine's fault."""
        for error in self.errors():
            if error.is_ours and (error.frames or error.is_fatal):
                place = "".join(f" at {path}:{line}" for path, line, _ in error.frames[-1:])
                return f"it needs more than the simulator gives ({error.name}{place}: {error.message})"
        return None

    def crash(self, step: int) -> Finding | None:
        """What the engine's own code has raised. One that was passed on to another process is told where it began."""
        errors = [error for error in self.errors() if error.frames]
        last = next((error for error in errors if error.is_fatal), None)
        origins = (error for error in errors if not last or (error.name == last.name and error.message in last.message))
        return next((_crash_finding(error, step) for error in origins), None)

    def take_reached(self) -> Reached:
        """A mark is a number, and a file a path."""
        noted = {*map(msgspec.json.decode, self._lines(REACHED_FILE))}
        (self.folder / REACHED_FILE).unlink(missing_ok=True)
        marks = frozenset(each for each in noted if isinstance(each, int))
        return Reached(Branches(), marks, frozenset(noted - marks))

    def await_janitors(self) -> None:
        with (self.folder / LOCK_FILE).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)

    def close(self) -> None:
        self._guard.close()

    def _spelled(self, text: str) -> str:
        """A flag as the checkout has it."""
        return f"--{self._names.get(text[2:], text[2:])}" if text.startswith("--") else text

    def _process(self, role: Role) -> Process:
        python = self._python or sys.executable
        python = str(Path(python).absolute()) if os.sep in python else python
        words = [python, "-u", "-m", "hybridcheck.targets.unmodified", str(self.folder), "{dir}", *self.words(role)]
        environment = {key: value for key, value in self._environment.items() if os.environ.get(key) != value}
        environment |= {**OFFLINE, **self.engine.environment}
        environment |= {"TMPDIR": "{dir}", VARIABLE: str(self.folder / "options.json")}
        if self.device == "cpu":
            environment["OMP_NUM_THREADS"] = "1"
        else:
            gpus = visible_gpus()  # with too few, the nodes share them
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[index % len(gpus)] for index in role.gpus or [0])
        command, ready = shlex.join(words), self.engine.alive_route
        return Process(name=role.name, command=command, env=environment, ready=ready, host=role.host)

    def _lines(self, name: str) -> list[bytes]:
        return (self.folder / name).read_bytes().splitlines() if (self.folder / name).exists() else []


def _crash_finding(error: Raised, step: int) -> Finding:
    path, _, function = error.frames[-1]
    place = f"{Path(path).name}:{function}"
    frames = (f"{file}:{line} in {name}: {linecache.getline(file, line).strip()}" for file, line, name in error.frames)
    details = (error.message, *[*frames][-FRAMES_SHOWN:])
    return Finding("crash", f"crash.{error.name}.{place}", f"{error.name} in {place}", step, details)
