"""A platform for vLLM on a machine with no GPU, and the C++ operators that its CUDA wheel lacks."""

import gc
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

from hybridcheck.drivers.vllm.source import Source, their
from hybridcheck.simulator.cpu_torch import patch

WORKER = "hybridcheck.drivers.vllm.runner.WitnessWorker"


def _answer(value: object) -> Any:
    return classmethod(lambda *_, **__: value)


def choose_platform(source: Source) -> None:
    """Before anything asks for it."""
    platforms = import_module("vllm.platforms")
    if not source.names.has("runners"):
        interface = import_module("vllm.platforms.interface")
        members = dict.fromkeys(("device_type", "device_name"), "cpu") | {
            "_enum": interface.PlatformEnum.OOT,
            "dispatch_key": "CPU",
            "support_hybrid_kv_cache": _answer(True),
            "get_device_total_memory": _answer(1 << 30),
            "import_kernels": _answer(None),
        }
        vars(platforms)["_current_platform"] = type("Plain", (interface.Platform,), members)()
        return

    def configure(cls: type, config: Any) -> None:
        """The real one wants triton-cpu, and turns async scheduling off."""
        config.parallel_config.worker_cls = WORKER
        config.compilation_config.cudagraph_capture_sizes = []

    source.names.load(their, ["CpuPlatform"])
    platform = their.CpuPlatform
    answers = {
        "check_and_update_config": classmethod(configure),
        "uses_standalone_cpu_model_runner": _answer(source.depth != "GPU runner"),
        "update_block_size_for_backend": _answer(None),  # the witness's layers pad their own pages
        "import_kernels": _answer(None),
        "register_triton_kernel_overrides": _answer(None),
    }
    for name, answer in answers.items():
        setattr(platform, source.names.spelled("CpuPlatform", name), answer)
    vars(platforms)["_current_platform"] = platform()
    import_module("vllm.v1.worker.cpu.shm")  # its own stand-ins for streams, events and pinned memory


def after_import(source: Source) -> None:
    # They refuse drafts for want of a runner that scheduler depth never builds.
    for name in ("_validate_model_runner", "_validate_v2_model_runner"):
        setattr(their.VllmConfig, name, lambda self: None)
    # Each engine would collect several times as it starts, and then keep all of the last one for good.
    gc.freeze()
    patch(gc, collect=lambda *_: 0, freeze=lambda: None)
    if source.names.has("runners"):
        source.set("_cpu_ops.py", **OPERATORS)
        source.set("kv_transfer_state.py", _sync_engine_id_across_tp=lambda config: None)  # there is one rank
    if source.depth == "GPU runner":
        source.set("worker/mamba_utils.py", _TEMPORAL_TILES=1)  # 16 programs for each state are slow to interpret


def _spans(rows: Any, starts: Any) -> Iterator[tuple[int, int, int, int]]:
    """Each request's place in the batch, its row, and where its tokens lie."""
    edges = starts.tolist()
    return ((index, row, edges[index], edges[index + 1]) for index, row in enumerate(rows.tolist()))


def _arrays(*tensors: Any) -> list[Any]:
    return [tensor.numpy() for tensor in tensors]


def prepare_prefill_inputs_cpu(inputs: Any, _: Any, rows: Any, starts: Any, *state: Any) -> None:
    inputs, tokens, prefill_lengths, computed = _arrays(inputs, *state)
    for _, row, first, end in _spans(rows, starts):
        if computed[row] < prefill_lengths[row]:
            inputs[first:end] = tokens[row, computed[row] :][: end - first]


def prepare_pos_seq_lens_cpu(rows: Any, starts: Any, *tensors: Any) -> None:
    computed, positions, lengths = _arrays(*tensors)
    lengths[:] = 0
    for index, row, first, end in _spans(rows, starts):
        lengths[index] = computed[row] + end - first
        positions[first:end] = range(computed[row], lengths[index])


def combine_sampled_and_draft_tokens_cpu(inputs: Any, rows: Any, sampled: Any, starts: Any, *more: Any) -> Any:
    inputs, sampled, lengths, prefill_lengths = _arrays(inputs, sampled, *more[:2])
    for index, row, _, end in _spans(rows, starts):
        if lengths[index] > prefill_lengths[row]:
            inputs[end - 1] = sampled[row, 0]
    return starts[1:].long() - 1


def post_update_cpu(rows: Any, computed: Any, last: Any, _: Any, *more: Any) -> None:
    computed, last, sampled, num_sampled, num_rejected, starts, tokens, lengths = _arrays(computed, last, *more)
    for index, row, first, end in _spans(rows, starts):
        computed[row] += end - first - num_rejected[index]
        if num_sampled[index]:
            last[row] = tokens[row, lengths[row]] = sampled[index, 0]
            lengths[row] += 1


def gather_block_table_cpu(table: Any, gathered: Any, rows: Any, widths: Any, _: int) -> None:
    table, gathered, widths = _arrays(table, gathered, widths)
    for index, row in enumerate(rows.tolist()):
        gathered[index, : widths[row]] = table[row, : widths[row]]


def compute_slot_mapping_cpu(table: Any, slots: Any, rows: Any, starts: Any, positions: Any, *more: int) -> None:
    (table, slots, positions), (size, is_enabled, padding) = _arrays(table, slots, positions), more
    slots[:] = padding
    for _, row, first, end in _spans(rows, starts) if is_enabled else ():
        columns, offsets = divmod(positions[first:end], size)
        slots[first:end] = table[row, columns] * size + offsets


def gumbel_sample_cpu(logits: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    return logits.argmax(-1)


OPERATORS = {name: function for name, function in globals().items() if name.endswith("_cpu")}
