"""The installed SGLang's radix cache, allocators, pools and HiCache, as adapters. docs/sglang.md says how to run them.

They call the cache directly, with no scheduler of SGLang's, and every copy ends before the next call.
"""

import os

from hybridcheck import CacheAdapter, V4Adapter

from .stand_ins import install_stand_ins

install_stand_ins()

from .deepseek_v4 import SGLangV4  # noqa: E402 (SGLang cannot be imported before that)
from .kv import SGLangFull, SGLangMamba  # noqa: E402

CORE = os.environ.get("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", "rust")


def v4() -> V4Adapter:
    return SGLangV4(CORE)


def mamba() -> CacheAdapter:
    return SGLangMamba(CORE)


def full() -> CacheAdapter:
    return SGLangFull(CORE)
