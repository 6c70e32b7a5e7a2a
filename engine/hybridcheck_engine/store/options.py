"""The bundled store's options. Names are UCM's where UCM has one."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

DEVICE_ONLY = ("cache_sdma_direct", "use_gdr", "gpu_kv_buffer_addrs")


class StoreOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    store_pipeline: Literal["Posix", "Cache|Posix"] = "Posix"
    io_direct: bool = False
    cache_use_host_buffer: bool = False
    cache_h2h_worker_number: Annotated[int, Meta(ge=1, le=256)] = 4
    cache_buffer_blocks: Annotated[int, Meta(ge=0, le=1 << 16)] = 8
    # Upstream these choose a transport on the device path. They change no byte, and here there is only one transport.
    cache_sdma_direct: bool = False
    use_gdr: bool = False
    gpu_kv_buffer_addrs: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.cache_use_host_buffer and (names := [name for name in DEVICE_ONLY if getattr(self, name)]):
            raise ValueError(f"cache_use_host_buffer moves no device memory, so it cannot go with {', '.join(names)}")


def parse_options(options: Mapping[str, Any]) -> StoreOptions:
    try:
        return msgspec.convert(dict(options), StoreOptions)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
