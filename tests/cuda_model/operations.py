"""torch's operations: where each result lives, which of them wait for the device, and which CUDA refuses."""

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from cuda_model.memory import CudaError, is_on_device, tag, tensors
from cuda_model.streams import record, touch_on_host, wait

DEVICE_FIELDS = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
MOVES = {"to", "cpu", "cuda", "as_tensor", "asarray"}
FROM_PYTHON = {"tensor", "as_tensor", "asarray", "new_tensor"}
WAITS = {"item", "tolist", "__int__", "__float__", "__bool__", "__index__", "nonzero", "equal", "unique", "__repr__"}
READS_NO_DATA = {
    *("__len__", "dim", "size", "stride", "numel", "data_ptr", "element_size", "is_contiguous"),
    *("view", "transpose", "tensor_split", "split_with_sizes", "narrow", "unflatten", "as_tensor", "untyped_storage"),
}


class Operations(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, name = dict(keywords or {}), getattr(function, "__name__", "")
        if name == "__get__":
            field = getattr(function.__self__, "__name__", "")
            is_faked = field in DEVICE_FIELDS and is_on_device(arguments[0])
            return DEVICE_FIELDS[field] if is_faked else function(*arguments)
        if function is torch.device:
            return function(*arguments, **keywords)
        given = list(tensors([arguments, keywords]))
        if name in MOVES and given and given[0] is arguments[0]:
            return _move(name, function, arguments, keywords)

        on_host = [tensor for tensor in given if not is_on_device(tensor)]
        uses_device = len(on_host) < len(given)
        if uses_device:
            _check(name, arguments, on_host)
        elif name not in READS_NO_DATA and not (name == "__getitem__" and len(given) == 1):
            is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            for tensor in given:
                touch_on_host(tensor, name, is_in_place and tensor is given[0])

        place = "pinned" if keywords.pop("pin_memory", False) else None
        if _is_cuda(keywords.get("device")):
            place, keywords["device"] = "device", "cpu"
        elif uses_device and keywords.get("device") is None:
            place = "device"
        result = function(*arguments, **keywords)
        if place == "device" and name in FROM_PYTHON:
            wait(name)
            return tag(result.clone(), place)
        if place and (name != "copy_" or is_on_device(arguments[0])):
            tag(result, place)
        if place == "device" and name not in READS_NO_DATA:
            record(function, arguments, keywords, result)
        return result


def _is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def _move(name, function, arguments, keywords):
    source, *rest = arguments
    devices = [item for item in (*rest, keywords.pop("device", None)) if isinstance(item, str | torch.device)]
    rest = [item for item in rest if not isinstance(item, str | torch.device)]
    was_there = is_on_device(source)
    goes_there = {"cpu": False, "cuda": True}.get(name, _is_cuda(devices[0]) if devices else was_there)
    result = source if name in ("cpu", "cuda") or not (rest or keywords) else function(source, *rest, **keywords)
    if goes_there != was_there:
        wait(name)
        return tag(result.clone(), "device" if goes_there else "pageable")
    if was_there and result is not source:
        record(function, (source, *rest), keywords, tag(result, "device"))
    return result


def _check(name, arguments, on_host):
    """For an operation that has a tensor on the device."""
    if name in ("numpy", "__array__"):
        raise CudaError("a tensor on the device cannot be converted to NumPy")
    if name in ("__getitem__", "__setitem__"):
        _check_indexing(name, on_host, *arguments)
    elif name == "copy_" and on_host:
        wait(name)
    elif any(tensor.dim() for tensor in on_host) or any(isinstance(item, np.ndarray) for item in arguments):
        raise CudaError(f"{name} has operands on two devices")
    if name in WAITS:
        wait(name)
    if name == "scaled_dot_product_attention":
        _check_attention(*arguments[:3])


def _check_indexing(name, on_host, indexed, index, value=None):
    indexes = list(tensors(index))
    has_lists = any(isinstance(part, list | np.ndarray) for part in (index if isinstance(index, tuple) else (index,)))
    if not is_on_device(indexed) and any(map(is_on_device, indexes)):
        raise CudaError("a host tensor is indexed by a device tensor")
    is_apart = isinstance(value, torch.Tensor) and is_on_device(value) != is_on_device(indexed)
    if isinstance(value, np.ndarray) or (is_apart and value.dim() and (indexes or has_lists)):
        raise CudaError("an indexed assignment takes its values from another device")
    if on_host or has_lists or any(each.dtype == torch.bool or not each.dim() for each in indexes):
        wait(name)


def _check_attention(query, key, value):
    """With equal head counts CUDA picks the memory-efficient kernel, which loads 16 bytes at a time."""
    is_fused = query.shape[1] == key.shape[1] and not (query.shape[3] % 4 or value.shape[3] % 4)
    if is_fused and any(x.data_ptr() % 16 or x.stride(1) % 4 or x.stride(2) % 4 for x in (query, key, value)):
        raise CudaError("memory-efficient attention is given rows that are not aligned to 16 bytes")
