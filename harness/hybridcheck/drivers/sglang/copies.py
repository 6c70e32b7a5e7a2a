"""HiCache's copy kernels, by the names that SGLang calls them. A page-first host pool has a slot's layers together."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hybridcheck.session import TargetFault, current_node
from hybridcheck.simulator import streams
from hybridcheck.simulator.transfers import Kind


class Rows(NamedTuple):
    """Items of one size, at equal distances."""

    address: int
    stride: int
    size: int
    indices: Any

    def view(self) -> Any:
        count = int(self.indices.max(initial=0)) + 1
        memory = (ctypes.c_uint8 * ((count - 1) * self.stride + self.size)).from_address(self.address)
        return np.ndarray((count, self.size), np.uint8, memoryview(memory), strides=(self.stride, 1))


def transfer_kv_all_layer_mla_lf_pf(
    src_layers: Tensor,
    dst: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    item_size: int,
    dst_layout_dim: int,
    num_layers: int,
    src_row_stride: int = 0,
    **tuning: object,
) -> None:
    pairs = []
    for layer, address in enumerate(src_layers.tolist()[:num_layers]):
        source = Rows(address, src_row_stride or item_size, item_size, _indices(src_indices))
        pairs.append((source, _rows(dst, layer * item_size, dst_layout_dim, item_size, dst_indices)))
    _copy("to host", pairs)


def transfer_kv_per_layer_mla_pf_lf(
    src: Tensor,
    dst: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    layer_id: int,
    item_size: int,
    src_layout_dim: int,
    dst_row_stride: int = 0,
    **tuning: object,
) -> None:
    source = _rows(src, layer_id * item_size, src_layout_dim, item_size, src_indices)
    _copy("to device", [(source, _rows(dst, 0, dst_row_stride or item_size, item_size, dst_indices))])


def transfer_kv_all_layer_lf_pf(
    src_k_layers: Tensor, dst_k: Tensor, src_v_layers: Tensor, dst_v: Tensor, **others: Any
) -> None:
    transfer_kv_all_layer_mla_lf_pf(src_k_layers, dst_k, **others)
    transfer_kv_all_layer_mla_lf_pf(src_v_layers, dst_v, **others)


def transfer_kv_per_layer_pf_lf(src_k: Tensor, dst_k: Tensor, src_v: Tensor, dst_v: Tensor, **others: Any) -> None:
    transfer_kv_per_layer_mla_pf_lf(src_k, dst_k, **others)
    transfer_kv_per_layer_mla_pf_lf(src_v, dst_v, **others)


def transfer_kv_all_layer_mla(
    src_layers: Tensor,
    dst_layers: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    item_size: int,
    num_layers: int,
    **tuning: object,
) -> None:
    sources = (Rows(each, item_size, item_size, _indices(src_indices)) for each in src_layers.tolist()[:num_layers])
    targets = (Rows(each, item_size, item_size, _indices(dst_indices)) for each in dst_layers.tolist()[:num_layers])
    _copy("to host", [*zip(sources, targets, strict=True)])


def transfer_kv_per_layer_mla(
    src: Tensor, dst: Tensor, src_indices: Tensor, dst_indices: Tensor, item_size: int, **tuning: object
) -> None:
    transfer_kv_per_layer_mla_pf_lf(src, dst, src_indices, dst_indices, 0, item_size, item_size)


def transfer_kv_all_layer(
    src_k_layers: Tensor, dst_k_layers: Tensor, src_v_layers: Tensor, dst_v_layers: Tensor, **others: Any
) -> None:
    transfer_kv_all_layer_mla(src_k_layers, dst_k_layers, **others)
    transfer_kv_all_layer_mla(src_v_layers, dst_v_layers, **others)


def transfer_kv_per_layer(src_k: Tensor, dst_k: Tensor, src_v: Tensor, dst_v: Tensor, **others: Any) -> None:
    transfer_kv_per_layer_mla(src_k, dst_k, **others)
    transfer_kv_per_layer_mla(src_v, dst_v, **others)


def transfer_kv_all_layer_lf_ph(page_size: int, head_num: int, **arguments: Any) -> None:
    _require_one_head(head_num)
    transfer_kv_all_layer_lf_pf(**arguments)


def transfer_kv_per_layer_ph_lf(page_size: int, head_num: int, **arguments: Any) -> None:
    _require_one_head(head_num)
    transfer_kv_per_layer_pf_lf(**arguments)


def transfer_kv_mamba_lf_pf(src_ptrs: Tensor, **others: Any) -> None:
    _order_with_staging()
    transfer_kv_all_layer_mla_lf_pf(src_ptrs, **others)


def transfer_kv_mamba_pf_lf(**arguments: Any) -> None:
    _order_with_staging()
    transfer_kv_per_layer_mla_pf_lf(**arguments)


def transfer_kv_direct(
    src_layers: list[Tensor], dst_layers: list[Tensor], src_indices: Tensor, dst_indices: Tensor, page_size: int
) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def transfer_kv_all_layer_direct_lf_pf(
    src_ptrs: list[Tensor], dst_ptrs: list[Tensor], src_indices: Tensor, dst_indices: Tensor, page_size: int
) -> None:
    """The `direct` backend's host pool is [page, layer, token, ...]."""
    pairs, num_layers = [], len(src_ptrs) // len(dst_ptrs)
    for index, layer in enumerate(src_ptrs):
        host = _direct(dst_ptrs[index // num_layers], index % num_layers, dst_indices, page_size)
        pairs.append((_rows(layer, 0, host.size, host.size, src_indices), host))
    _copy("to host", pairs)


def transfer_kv_per_layer_direct_pf_lf(
    src_ptrs: list[Tensor],
    dst_ptrs: list[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    sources = [_direct(host, layer_id, src_indices, page_size) for host in src_ptrs]
    pairs = zip(sources, dst_ptrs, strict=True)
    _copy("to device", [(host, _rows(layer, 0, host.size, host.size, dst_indices)) for host, layer in pairs])


KERNELS = {name: function for name, function in globals().items() if name.startswith("transfer_")}


def _order_with_staging() -> None:
    """A unified pool's states pass through a temporary tensor, which is filled or read on the same stream at once."""
    if (node := current_node()) and node.config.enable_unified_memory:
        streams.begin_kernel()


def _require_one_head(num_heads: int) -> None:
    """As each rank of the witness has. `page_head` then has the bytes of `page_first`."""
    if num_heads != 1:
        raise NotImplementedError("a host page of several heads is not simulated")


def _indices(tensor: Tensor) -> Any:
    return np.array(tensor.numpy(), np.int64)


def _rows(buffer: Tensor, offset: int, stride: int, size: int, indices: Tensor) -> Rows:
    own, storage = _indices(indices), buffer.untyped_storage()
    rows = Rows(buffer.data_ptr() + offset, stride, size, own)
    if len(own) and (own.min() < 0 or rows.address + own.max() * stride + size > storage.data_ptr() + storage.nbytes()):
        raise TargetFault("copy-out-of-range", "a copy between the device and the host reaches outside its pool")
    return rows


def _direct(host: Tensor, layer: int, slots: Tensor, page_size: int) -> Rows:
    size = host[0, 0].nbytes // page_size
    return _rows(host, 0, size, size, (slots // page_size * host.shape[1] + layer) * page_size + slots % page_size)


def _copy(kind: Kind, pairs: Sequence[tuple[Rows, Rows]]) -> None:
    def read() -> streams.Write:
        contents = [source.view()[source.indices] for source, _ in pairs]

        def write() -> None:
            for (_, target), content in zip(pairs, contents, strict=True):
                target.view()[target.indices] = content

        return write

    streams.copy(kind, read)
