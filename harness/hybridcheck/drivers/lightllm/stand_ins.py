"""Imports LightLLM over the simulator, and replaces the few functions of its own that reach outside a server."""

import dis
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from hybridcheck.session import Tree, current_node, replace_everywhere, spelling
from hybridcheck.simulator.patching import do_nothing, patch
from hybridcheck.simulator.placeholders import Anything, any_class, install_placeholders
from hybridcheck.simulator.shared_memory import SharedMemory
from hybridcheck.simulator.world import world
from hybridcheck_reference.weights import VOCAB_SIZE

from . import libraries
from .options import Ports, default_options
from .shape import shape_of

SKIPPED_STEPS = ("_init_quant", "_init_weights")  # of a model's set-up, before its managers are made
SKIPPED_BEFORE_STATES = ("_init_custom", "load_weights")  # and before attention states are
GRID_PROGRAMS = 2  # of a copy kernel. Two still show one that gets its stride over the grid wrong
LAYERS = {  # of which attention states need only the numbers
    "pre_layer_infer_class": do_nothing,
    "post_layer_infer_class": do_nothing,
    "transformer_layer_infer_class": lambda number, *_, **__: SimpleNamespace(layer_num_=number),
}

_models_cut_short = WeakSet[Any]()


class _HasManagers(BaseException):
    """The rest of a model's set-up is its layers, weights and graphs."""


def install(tree: Tree, unused: str = libraries.UNUSED) -> None:
    os.environ["LIGHTLLM_UNIQUE_SERVICE_NAME_ID"] = "hybridcheck"
    libraries.install(unused)
    install_placeholders("lightllm.server.metrics", "lightllm.utils.shm_port_args", make=any_class)
    patch(importlib.import_module("lightllm.utils.shm_port_args"), get_shm_port_args=Ports)
    os.environ["LIGHTLLM_START_ARGS"] = json.dumps(default_options())
    from lightllm.utils.device_utils import get_current_device_name

    replace_everywhere(get_current_device_name, torch.cuda.get_device_name)  # by which kernels look for their tuning
    _import_models(tree)
    _replace_functions()
    _stop_models_at_their_managers(shape_of(tree).has_states)
    for name, module in [*sys.modules.items()]:
        if name.startswith("lightllm."):
            _narrow_grids(module)


def lacks(error: BaseException, tree: Tree) -> bool:
    """Whether it missed an attribute only because most of the launcher, and of a model's set-up, is not run."""
    if not (isinstance(error, AttributeError) and error.name):
        return False
    if isinstance(error.obj, libraries.Options) or any(error.obj is each for each in _models_cut_short):
        return bool(tree.files_with(f".{error.name} ="))
    return error.name in _attributes_set_by(type(error.obj), [spelling(error.obj, step) for step in SKIPPED_STEPS])


def _import_models(tree: Tree) -> None:
    """Qwen3.5 and all that it builds on are real. The package's own import would bring forty others."""
    spec = importlib.util.find_spec("lightllm.models")
    assert spec and spec.loader
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    folders = [path.name for path in (tree.folder / "models").iterdir() if path.is_dir()]
    for folder in sorted({"qwen3_5", "qwen3_5_mtp"}.intersection(folders)):
        importlib.import_module(f"{spec.name}.{folder}.model")
    install_placeholders(
        *(name for each in folders if (name := f"{spec.name}.{each}") not in sys.modules), make=any_class
    )
    spec.loader.exec_module(package)


def _replace_functions() -> None:
    from lightllm.common.cpu_cache.creator import CpuCacheCreator
    from lightllm.distributed.communication_op import dist_group_manager
    from lightllm.server.router.manager import start_model_process
    from lightllm.server.router.model_infer.mode_backend.generic_post_process import sample
    from lightllm.utils.kv_cache_utils import calcu_cpu_cache_meta

    def sized(*arguments: object, **keywords: object) -> Any:
        sizes = calcu_cpu_cache_meta(*arguments, **keywords)
        sizes.page_num = current_node().config.host_pages
        return sizes

    replace_everywhere(calcu_cpu_cache_meta, sized, is_wrapped=True)
    replace_everywhere(dist_group_manager, Anything())
    replace_everywhere(sample, _greedy)
    replace_everywhere(start_model_process, lambda *given, **named: current_node().start_rank(*given, *named.values()))
    replace_everywhere(CpuCacheCreator.create_or_attach, _host_pages)


def _stop_models_at_their_managers(has_states: bool) -> None:
    from lightllm.common.basemodel.basemodel import TpPartBaseModel

    set_up = TpPartBaseModel.__init__
    skipped = SKIPPED_STEPS + SKIPPED_BEFORE_STATES if has_states else SKIPPED_STEPS
    backends = [name for name in _attributes_set_by(TpPartBaseModel, ["__init__", "init_runtime"]) if "backend" in name]

    def stop(*arguments: object, **keywords: object) -> None:
        raise _HasManagers

    def passed_on(model: Any, *arguments: object, **keywords: object) -> None:
        steps = dict.fromkeys(skipped, do_nothing) | {"_check_mem_size": stop} | LAYERS
        vars(model).update({spelling(model, name): step for name, step in steps.items()})
        with suppress(_HasManagers):
            set_up(model, *arguments, **keywords)
        if has_states:  # then the backend makes the pools, and calls this for the rest
            model.init_runtime = _until_managers(model.init_runtime)
        _models_cut_short.add(model)
        model.vocab_size = VOCAB_SIZE
        vars(model).update(dict.fromkeys(backends))

    for name in (*skipped, "_check_mem_size"):
        getattr(TpPartBaseModel, spelling(TpPartBaseModel, name))  # or the real set-up would go on
    TpPartBaseModel.__init__ = passed_on


def _until_managers(step: Callable[..., None]) -> Callable[..., None]:
    def passed_on(*arguments: object, **keywords: object) -> None:
        with suppress(_HasManagers):
            step(*arguments, **keywords)

    return passed_on


def _attributes_set_by(owner: type, methods: list[str]) -> set[str]:
    """By those methods in any of its bases, and by the others of its methods that they name."""
    attributes, pending, seen = set[str](), list(methods), set(methods)
    while pending:
        name = pending.pop()
        for method in (vars(base).get(name) for base in owner.__mro__):
            if inspect.isfunction(method):
                code = inspect.unwrap(method).__code__
                attributes.update(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR")
                pending += set(code.co_names) - seen
                seen.update(code.co_names)
    return attributes


def _narrow_grids(module: Any) -> None:
    for launcher in filter(inspect.isfunction, vars(module).values()):
        code = launcher.__code__
        if launcher.__defaults__ and code.co_varnames[code.co_argcount - 1] == "grid_num":
            launcher.__defaults__ = (*launcher.__defaults__[:-1], GRID_PROGRAMS)


def _greedy(logits: torch.Tensor, *arguments: object, **keywords: object) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = logits.numpy().argmax(1)
    return torch.from_numpy(tokens), torch.from_numpy(np.zeros(len(tokens), np.float32))


def _host_pages(creator: Any, *arguments: object, **keywords: object) -> torch.Tensor:
    """In place of System V memory."""
    spec, name = creator.tensor_spec, "host pages"
    size = torch.Size(spec.shape).numel() * spec.dtype.itemsize
    segment = SharedMemory(name, name not in world.process.segments, size)
    return torch.frombuffer(segment.buf, dtype=spec.dtype).view(spec.shape)
