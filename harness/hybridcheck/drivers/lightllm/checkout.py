"""Importing a checkout, with the few functions of its own that are replaced."""

import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast
from weakref import WeakSet

import numpy as np
import torch

from hybridcheck.core.errors import CannotStart, UsageError
from hybridcheck.drivers.lightllm import stand_ins
from hybridcheck.drivers.lightllm.options import Launcher
from hybridcheck.drivers.lightllm.pools import MODEL_CONFIG
from hybridcheck.session.hooks import after, attributes_set_by, before, modules_of, replace_everywhere
from hybridcheck.session.names import CORE, Names, spelling
from hybridcheck.simulator.concurrency import SharedMemory
from hybridcheck.simulator.placeholders import Anything, any_class, install_placeholders
from hybridcheck.simulator.threads import Process, world
from hybridcheck.targets.child_options import given
from hybridcheck.targets.project import load_project
from hybridcheck_reference.weights import VOCAB_SIZE

OPTIONS = "api_cli.py"
MODELS = ["TpPartBaseModel", "Qwen3_5TpPartModel", "Qwen3_5MTPModel"]
SKIPPED_STEPS = ("_init_quant", "_init_weights")  # of a model's set-up, before its managers are made
REPLACED = {"sample", "start_model_process", "start_up_kv_status_process", "create_or_attach"}


class _HasManagers(BaseException):
    """The rest of a model's set-up is its layers, weights and graphs."""


def _callback(name: str) -> Callable[..., Any]:
    """For a hook on a class or a module, which all processes share."""
    return lambda *arguments, **keywords: world.task.process.callbacks[name](*arguments, **keywords)


class Checkout:
    def __init__(self, path: Path) -> None:
        self.path, self.their = path.resolve(), SimpleNamespace()
        self.sources = (self.path / "lightllm",)
        if not (self.path / "lightllm/server").is_dir():
            raise UsageError(f"{path} has no lightllm/server folder; name the top of a LightLLM checkout")
        self.model_dir = tempfile.mkdtemp()
        Path(self.model_dir, "config.json").write_text(json.dumps(MODEL_CONFIG))
        self.parts = {"host", "storage", "mtp", "pd"}
        self.renamed: dict[str, str] = {}
        self.replaced: tuple[tuple[str, str], ...] = ()
        self._models_cut_short = WeakSet[Any]()
        self.failure: Exception | None = None  # of its own import, which is a finding in every run
        try:
            self._open(path)
        except ModuleNotFoundError as error:
            if not (error.name or "").startswith("lightllm"):
                fix = f"install it, or hybridcheck's `lightllm` extra, for {sys.executable}"
                raise CannotStart(f"importing LightLLM needs the package `{error.name}`; {fix}", cause=error) from None
            self.failure = error
        except CannotStart as error:  # a file does not parse
            self.failure = cast(SyntaxError, error.__context__)
        except UsageError:
            raise
        except Exception as error:
            self.failure = error
        self.failure_trace = self.failure.__traceback__ if self.failure else None

    def options(self, values: dict[str, Any]) -> dict[str, Any]:
        return {self.names.spelled(OPTIONS, name): value for name, value in values.items()}

    def would_have_set(self, model: object, name: str) -> bool:
        """Whether the model may lack that attribute only because some of its set-up is not run."""
        if model in self._models_cut_short:
            return self.names.sources.mentions(f".{name} =")
        return name in attributes_set_by(type(model), [spelling(model, step) for step in SKIPPED_STEPS])

    def _open(self, path: Path) -> None:
        renames = load_project(path).names or {}
        self.names = names = Names(Path(__file__).parent, self.path / "lightllm", renames, given().names)
        self.renamed, self.replaced = names.renamed, tuple(names.places(REPLACED))
        self.parts &= names.parts
        if not ("LinearAttPagedTreeNode" in names.found or "LinearAttPagedRadixCache" in names.found):
            raise UsageError(f"{path} has no radix cache for hybrid attention; use a commit from June 2026 on")
        if not names.has(CORE):
            raise names.error()

        stand_ins.patch_libraries()
        sys.path.insert(0, str(self.path))
        os.environ["LIGHTLLM_UNIQUE_SERVICE_NAME_ID"] = "hybridcheck"
        names.load(self.their, [OPTIONS])
        self.defaults = vars(self.their.make_argument_parser().parse_args([]))
        self.defaults |= self.options({"model_dir": self.model_dir, "data_type": "float32"})
        os.environ["LIGHTLLM_START_ARGS"] = json.dumps(self.defaults)
        names.load(self.their, ["device_utils.py"])
        replace_everywhere(
            "lightllm", self.their, {"get_current_device_name": lambda *_, **__: "CPU"}
        )  # kernels ask as they are defined
        self._import_models()
        self.launcher = Launcher(names.sources.files_with(f"args.{names.spelled(OPTIONS, 'batch_max_tokens')} ="))
        names.load(self.their, ["RouterManager", *names.found])
        self._replace_functions()
        self._hook_classes()
        stand_ins.narrow_grids(modules := modules_of("lightllm"))
        held = {id(value): value for module in modules for value in vars(module).values()}.values()
        singletons = (value for value in held if type(value).__module__.startswith("lightllm.server.router."))
        Process.singletons = [each for each in singletons if not isinstance(each, Enum | type)]

    def _import_models(self) -> None:
        """Qwen3.5 and all that it builds on are real. The package's own import would bring forty others."""
        spec = importlib.util.find_spec("lightllm.models")
        assert spec and spec.loader
        package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        self.names.load(self.their, MODELS)
        real = {name for name in sys.modules if name.startswith(f"{spec.name}.")}
        folders = (path for path in (self.path / "lightllm/models").iterdir() if path.is_dir())
        others = [name for path in folders if (name := f"{spec.name}.{path.name}") not in real]
        install_placeholders(*others, make=any_class)
        spec.loader.exec_module(package)

    def _replace_functions(self) -> None:
        their = self.their

        def sized(*arguments: object, **keywords: object) -> Any:
            sizes = measure(*arguments, **keywords)
            sizes.page_num = world.task.process.callbacks["host_pages"]
            return sizes

        measure: Any = getattr(their, "calcu_cpu_cache_meta", None)
        replacements = {
            "calcu_cpu_cache_meta": sized,
            "dist_group_manager": Anything(),
            "get_shm_port_args": Anything,
            "sample": _greedy,
            "start_model_process": _callback("start_rank"),
            "start_up_kv_status_process": _callback("watch_reports"),
        }
        replace_everywhere("lightllm", their, replacements)
        setattr(self.names.module("req.py"), self.names.spelled("req.py", "ADDED_OUTPUT_LEN"), 0)  # see `node`

    def _hook_classes(self) -> None:
        their, set_up = self.their, self.their.TpPartBaseModel.__init__

        def stop(*arguments: object, **keywords: object) -> None:
            raise _HasManagers

        def make_managers(model: Any, *arguments: object, **keywords: object) -> None:
            steps = dict.fromkeys(SKIPPED_STEPS, Anything) | {"_check_mem_size": stop}
            vars(model).update({spelling(model, name): step for name, step in steps.items()})
            try:
                set_up(model, *arguments, **keywords)
            except _HasManagers:
                self._models_cut_short.add(model)
                model.vocab_size = VOCAB_SIZE
                vars(model).update(dict.fromkeys(attention_backends))

        members = self.names.found["TpPartBaseModel"][0].scope.members
        attention_backends = [name for name in members if "backend" in name and not name.startswith("_")]
        their.TpPartBaseModel.__init__ = make_managers
        after(their.InferReq, "_linear_match_radix_cache", _callback("matched"))
        if self.names.has("host"):
            setattr(their.CpuCacheCreator, spelling(their.CpuCacheCreator, "create_or_attach"), _host_pages)
        if self.names.has("pd"):
            before(their.NixlKVTransporter, "write_blocks_paged", _callback("writing"))


def _greedy(logits: torch.Tensor, *arguments: object, **keywords: object) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = logits.numpy().argmax(1)
    return torch.from_numpy(tokens), torch.from_numpy(np.zeros(len(tokens), np.float32))


def _host_pages(creator: Any, *arguments: object, **keywords: object) -> torch.Tensor:
    """In place of System V memory."""
    spec, name = creator.tensor_spec, "host pages"
    segment = SharedMemory(
        name, name not in world.task.process.segments, torch.Size(spec.shape).numel() * spec.dtype.itemsize
    )
    return torch.frombuffer(segment.buf, dtype=spec.dtype).view(spec.shape)
