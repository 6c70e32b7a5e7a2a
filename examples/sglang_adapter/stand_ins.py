"""All that is replaced so that SGLang's cache runs without a GPU. None of it decides what is cached or where."""

import os
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

from hybridcheck.drivers.sglang.copies import transfer_kv_direct
from hybridcheck.drivers.sglang.extension import build_now
from hybridcheck.simulator.cuda import ignore_placement
from hybridcheck.simulator.placeholders import install_placeholders


def install_stand_ins() -> None:
    os.environ.setdefault("SGLANG_RUST_BUILD_MODE", "never")
    import_module("transformers")  # first, or it would take the placeholder for the real thing
    if not find_spec("torchvision"):  # which SGLang imports for image models
        install_placeholders("torchvision", make=mock.MagicMock)
    ignore_placement()

    host = "sglang.srt.mem_cache"
    mock.patch(f"{host}.memory_pool_host.transfer_kv_direct", transfer_kv_direct, create=True).start()
    build_now(import_module(f"{host}.cpp_utils.native_hash")._load_native_hash_module)
