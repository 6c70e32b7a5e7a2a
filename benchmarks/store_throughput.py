"""Dump and load throughput of the bundled store, beside plain I/O and UCM's Posix store, in interleaved rounds.

    python benchmarks/store_throughput.py [--ucm-python EXE] [--direct]

Each contender is timed in a process of its own, so that none pays for a pipe.
"""

import argparse
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / name) for name in ("harness", "reference", "engine")]  # UCM's interpreter lacks them

from hybridcheck.stores.host import load_factory  # noqa: E402
from hybridcheck_reference.store import Shard, StoreSpec  # noqa: E402

NUM_BLOCKS, BLOCK_BYTES, NUM_ROUNDS = 256, 480 << 10, 9
CONTENDERS = {
    "plain": ("plain", {}),
    "bundled Posix": ("bundled", {"store_pipeline": "Posix"}),
    "bundled Cache|Posix": ("bundled", {"store_pipeline": "Cache|Posix"}),
    "UCM Posix": ("ucm", {}),
}


class Plain:
    """One thread: open, `os.pwrite` and rename, or open and `os.preadv`. No checksum."""

    def __init__(self, spec):
        self.folder, self.direct = spec.folder, os.O_DIRECT * spec.options["io_direct"]

    def dump(self, shards):
        for key, _, [tensor] in shards:
            path = f"{self.folder}/{key.hex()}"
            descriptor = os.open(f"{path}.tmp", os.O_WRONLY | os.O_CREAT | self.direct)
            os.pwrite(descriptor, tensor, 0)
            os.close(descriptor)
            os.rename(f"{path}.tmp", path)  # noqa: PTH104

    def load(self, shards):
        for key, _, tensors in shards:
            descriptor = os.open(f"{self.folder}/{key.hex()}", os.O_RDONLY | self.direct)
            os.preadv(descriptor, tensors, 0)
            os.close(descriptor)

    def close(self):
        pass


def one_round(name, is_direct):
    """Prints the GB/s of a dump, and of a load by a new instance."""
    store_name, options = CONTENDERS[name]
    factory = Plain if store_name == "plain" else load_factory(store_name)
    source, target = (memoryview(mmap.mmap(-1, NUM_BLOCKS * BLOCK_BYTES, mmap.MAP_PRIVATE)) for _ in range(2))
    source[:] = os.urandom(len(source))
    for _ in range(2):  # the first time, a virtual machine may have to fetch the page cache's memory
        rates = []
        target[:] = bytes(len(target))
        with tempfile.TemporaryDirectory() as folder:
            for verb, memory in (("dump", source), ("load", target)):
                store = factory(StoreSpec(folder, (BLOCK_BYTES,), options=options | {"io_direct": is_direct}))
                shards = [
                    Shard(i.to_bytes(16), 0, [memory[i * BLOCK_BYTES :][:BLOCK_BYTES]]) for i in range(NUM_BLOCKS)
                ]
                started = time.perf_counter()
                getattr(store, verb)(shards)
                rates.append(len(memory) / (time.perf_counter() - started) / 1e9)
                store.close()
    assert source.tobytes() == target.tobytes()
    print("\nrates", *rates, flush=True)
    os._exit(0)  # UCM takes seconds to end its threads


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ucm-python")
    parser.add_argument("--direct", action="store_true")
    parser.add_argument("--round", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.round:
        one_round(arguments.round, arguments.direct)
    pythons = dict.fromkeys(CONTENDERS, sys.executable) | {"UCM Posix": arguments.ucm_python}
    rates = {name: [] for name, python in pythons.items() if python}
    run = partial(
        subprocess.run, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | {"UCM_LOG_TO_FILE": "false"}
    )
    for _ in range(NUM_ROUNDS):
        for name, seen in rates.items():
            flags = ["--direct"] if arguments.direct else []
            output = run([pythons[name], __file__, "--round", name, *flags]).stdout
            seen.append([float(rate) for rate in output.rpartition("\nrates")[2].split()[:2]])
    print(f"{NUM_BLOCKS} blocks of {BLOCK_BYTES >> 10} KiB; GB/s, median (range) of {NUM_ROUNDS}; times plain")
    plain = [statistics.median(column) for column in zip(*rates["plain"], strict=True)]
    for name, seen in rates.items():
        cells = (
            f"{verb} {statistics.median(c):5.2f} ({min(c):.2f}-{max(c):.2f}) {statistics.median(c) / base:.2f}x"
            for verb, c, base in zip(("dump", "load"), zip(*seen, strict=True), plain, strict=True)
        )
        print(f"{name:<22}{'    '.join(cells)}")


if __name__ == "__main__":
    main()
