"""Runs in SGLang's interpreter: its V4 cache, with a bit flipped wherever a request's name says."""

import numpy as np
import torch
from sglang_adapter import SGLangV4

from hybridcheck.drivers.sglang.files import POOL_NAMES

POOLS = {"window": (576, 256), "c4": (576, 64), "key": (128, 64), "c128": (576, 2)}  # a row's data bytes, and rows


def byte_of(component, part):
    """In the page's last row."""
    if component not in POOLS:
        return -1
    data_bytes, num_rows = POOLS[component]
    return data_bytes * num_rows - 1 + (part == "scales") * num_rows * (4 if component == "key" else 8)


class Corrupted(SGLangV4):
    def match(self, request, tokens, namespace):
        if " " in request:
            tier, component, part = request.split()
            getattr(self, f"corrupt_{tier}")(component, part)
        return super().match(request, tokens, namespace)

    def corrupt_device(self, component, part):
        self.memory.views[component][-1][1 if part == "scales" else 0][
            1:, -1 if component != "c128_ring" else 0, -1
        ] ^= 4

    def corrupt_host(self, component, part):
        [entry] = [e for e in self.cache.host_pool_group.entries if e.name == POOL_NAMES[component]]
        entry.host_pool.data_refs[-1].view(torch.uint8)[:, byte_of(component, part)] ^= 4

    def corrupt_storage(self, component, part):
        for path in self.storage_files(component):
            content = np.fromfile(path, np.uint8)
            content.reshape(len(self.memory.views[component]), -1)[-1, byte_of(component, part)] ^= 4
            content.tofile(path)


def target():
    return Corrupted("rust")
