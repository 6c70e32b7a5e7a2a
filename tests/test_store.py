"""What the conformance suite does not ask of the bundled store."""

import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from hybridcheck.schedule.files import load_cases
from hybridcheck.subjects.golden import check_golden
from hybridcheck.targets.bundled import BundledSession
from hybridcheck_engine.stack import Options
from hybridcheck_engine.store import BundledStore, HostPoolStore
from hybridcheck_engine.store.posix import PosixStage
from hybridcheck_engine.worker import Worker
from hybridcheck_reference.config import DeepseekV4Config, MlaConfig
from hybridcheck_reference.store import Shard, StoreSpec
from support import DEVICE, ROOT, check, wrap

KEY, OTHER = b"a" * 16, b"b" * 16
K, V = bytes(range(250)) * 160, bytes(range(100)) * 50
HOST_BUFFER = {"store_pipeline": "Cache|Posix", "cache_use_host_buffer": True}


@pytest.fixture
def spec(tmp_path):
    return StoreSpec(str(tmp_path), (len(K), len(V)), options=HOST_BUFFER)


def dump(spec, key=KEY):
    with closing(BundledStore(spec)) as store:
        store.dump([Shard(key, 0, [memoryview(K), memoryview(V)])])


def load(store, key=KEY):
    tensors = [bytearray(len(K)), bytearray(len(V))]
    store.load([Shard(key, 0, [*map(memoryview, tensors)])])
    return tensors


def test_a_shard_is_its_tensors_end_to_end_padded_to_4_kib(spec, tmp_path):
    dump(spec)
    [file] = tmp_path.iterdir()
    assert (file.read_bytes().startswith(K + V), file.stat().st_size) == (True, 45056)


def test_every_byte_of_a_file_is_covered_by_its_checksum(spec, tmp_path):
    for offset in (0, len(K), len(K + V), 45056 - 1):
        dump(spec)
        [file] = tmp_path.iterdir()
        content = bytearray(file.read_bytes())
        content[offset] ^= 1
        file.write_bytes(content)
        with closing(BundledStore(spec)) as store, pytest.raises(OSError, match="checksum"):
            load(store)


def test_a_file_under_another_blocks_name_is_refused(spec, tmp_path):
    dump(spec)
    with closing(BundledStore(spec)) as store:
        [file] = tmp_path.iterdir()
        file.rename(file.with_stem(store.block_id(OTHER).hex()))
        with pytest.raises(OSError, match="checksum"):
            load(store, OTHER)


@pytest.mark.parametrize(
    "change",
    [
        {"model": "other"},
        {"dtype": "float16"},
        {"layout": "page_first_direct"},
        {"page_size": 2},
        {"tensor_size_list": (len(V), len(K))},
        {"tp_rank": 1},
        {"pool": "swa"},
    ],
)
def test_identifiers_depend_on_all_that_gives_bytes_their_meaning(spec, change):
    dump(spec)
    assert [BundledStore(each).lookup([KEY]) for each in (spec, replace(spec, **change))] == [[True], [False]]


@pytest.mark.parametrize("option", [{"cache_sdma_direct": True}, {"use_gdr": True}, {"gpu_kv_buffer_addrs": [4096]}])
def test_device_options_are_refused_by_name_with_host_buffers(spec, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        BundledStore(replace(spec, options=HOST_BUFFER | option))
    assert BundledStore(replace(spec, options={"store_pipeline": "Cache|Posix"} | option)).lookup([KEY]) == [False]


def test_the_device_path_is_the_default_and_writes_the_same_file(spec):
    dump(spec)
    tensors = [torch.zeros(len(part) // 2, dtype=torch.bfloat16, device=DEVICE) for part in (K, V)]
    with closing(BundledStore(replace(spec, options={"store_pipeline": "Cache|Posix"}))) as store:
        assert not store.options.cache_use_host_buffer
        store.load([Shard(KEY, 0, tensors)])
        store.dump([Shard(OTHER, 0, tensors)])
    with closing(BundledStore(spec)) as store:
        assert load(store, OTHER) == [K, V]


def test_tensors_of_other_sizes_are_refused(spec):
    with closing(BundledStore(spec)) as store, pytest.raises(ValueError, match="tensor_size_list"):
        store.dump([Shard(KEY, 0, [memoryview(V), memoryview(K)])])


def test_as_many_copies_meet_as_there_are_workers_and_no_more(spec):
    barrier, threads = threading.Barrier(3), set()
    with closing(BundledStore(replace(spec, options=HOST_BUFFER | {"cache_h2h_worker_number": 3}))) as store:
        dispatcher = store.watch_copies(lambda: (threads.add(threading.current_thread()), barrier.wait(60)))
        tasks = [store.start_dump([Shard(bytes([i]) * 16, 0, [memoryview(K), memoryview(V)])]) for i in range(9)]
        for task in tasks:
            task.wait()
    assert (len(threads), dispatcher in threads) == (3, False)


@pytest.mark.parametrize(
    ("config", "stores"),
    [
        (MlaConfig, [("Cache|Posix", (64 * 3 * 7 * 4,))]),
        (lambda **keys: MlaConfig(hicache_mem_layout="page_first_kv_split", **keys), [("Cache|Posix", (3840, 1536))]),
        (DeepseekV4Config, [("Posix", None), ("Posix", None)]),
    ],
)
def test_only_mlas_primary_kv_gets_a_cache_stage_and_sizes_are_measured(tmp_path, config, stores):
    worker = Worker(Options(config(host_pages=2, hicache_storage_backend="file"), "witness", storage_folder=tmp_path))
    for store, (pipeline, sizes) in zip(worker.tiers.storage.stores.values(), stores, strict=True):
        assert (store.options.store_pipeline, store.options.io_direct) == (pipeline, False)
        assert sizes in (None, store.stage.tensor_size_list)
    assert HostPoolStore(StoreSpec(str(tmp_path), (8,), is_mla=True, pool="indexer")).options.store_pipeline == "Posix"


WRITER = """
import sys
from hybridcheck_engine.store import BundledStore
from hybridcheck_reference.store import Shard, StoreSpec

store = BundledStore(StoreSpec(sys.argv[1], (1 << 16,), 2))
print(flush=True), input()
for turn in range(300):
    key = bytes([turn % 3]) * 16
    store.dump([Shard(key, number, [memoryview(sys.argv[2].encode() * (1 << 16))]) for number in (0, 1)])
    shards = [bytearray(1 << 16), bytearray(1 << 16)]
    store.load([Shard(key, number, [memoryview(shard)]) for number, shard in enumerate(shards)])
    assert len(set(shards[0] + shards[1])) == 1
"""


def test_two_processes_can_share_one_folder(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / "new", name], **pipes) for name in "xy"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        os.write(writer.stdin.fileno(), b"\n")
    for writer in writers:
        writer.communicate()
    assert [writer.returncode for writer in writers] == [0, 0]
    assert [file.suffix for file in (tmp_path / "new").iterdir()] == [".block"] * 3


def with_a_full_disk(write, *arguments):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        write(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def in_a_process_that_is_killed(write, *arguments):
    if not (pid := os.fork()):
        pwritev = os.pwritev
        os.pwritev = lambda file, parts, at: (pwritev(file, parts[:1], at), os.kill(os.getpid(), signal.SIGKILL))
        try:
            write(*arguments)
        finally:
            os._exit(0)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL


FILE_MISHAPS = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "altered": lambda path: path.write_bytes(path.read_bytes()[::-1]),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("model", ["witness", "real"])
@pytest.mark.parametrize("mishap", [with_a_full_disk, in_a_process_that_is_killed, *FILE_MISHAPS])
def test_after_a_mishap_the_golden_tokens_are_recomputed(monkeypatch, model, mishap):
    def damage(original, session, bit):
        if mishap in FILE_MISHAPS:
            for path in session._files("*"):
                FILE_MISHAPS[mishap](path)
        session.engine.restart_storage()

    wrap(monkeypatch, BundledSession, "damage_storage", damage)
    if mishap not in FILE_MISHAPS:
        wrap(monkeypatch, PosixStage, "write", mishap)
    [file] = load_cases([ROOT / "cases/mla/damaged_storage.yaml"])
    result = check(file.case, model)
    assert (result.answers[1].hits.storage, [len(answer.tokens) for answer in result.answers]) == (0, [6, 6, 6])
    assert not list(check_golden(file, result))
    assert {finding.kind for finding in result.findings} <= {"hit"}  # the rules were told of no mishap
