"""SGLang's own HTTP server over the witness, with its real processes and threads. In PD, two behind its router."""

import ctypes
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Client, Listener, wait
from typing import Any

import msgspec

from hybridcheck.session import Order, Tree, UsageError, after, with_folder
from hybridcheck.simulator import mooncake
from hybridcheck.simulator.patching import do_nothing, patch
from hybridcheck_reference.config import config_class
from hybridcheck_reference.events import Role

from . import REAL_GEOMETRY, stand_ins
from .options import RADIX_OPTION, server_options, tier_options

LOOPBACK = "127.0.0.1"
MAX_REQUESTS = 16
POLL_SECONDS = 0.002


class TransferEngine(mooncake.TransferEngine):
    """Between processes. The bytes go over a Unix socket, and their receiver puts them in place."""

    port = 0  # of this process's server

    def initialize(self, *arguments: object) -> int:
        threading.Thread(target=self._receive, args=[Listener(_address(self.port))], daemon=True).start()
        return 0

    def get_rpc_port(self) -> int:
        return self.port

    def batch_transfer_sync_write(self, peer: str, sources: list[int], targets: list[int], sizes: list[int]) -> int:
        with Client(_address(int(peer.rpartition(":")[2]))) as connection:
            connection.send([*zip(targets, map(ctypes.string_at, sources, sizes), strict=True)])
            return int(connection.recv())

    def _receive(self, listener: Listener) -> None:
        while True:
            with listener.accept() as connection:
                for target, content in connection.recv():
                    ctypes.memmove(target, content, len(content))
                connection.send(0)


def _address(port: int) -> str:
    return f"{tempfile.gettempdir()}/{port}"


def prepare(order: Order, tree: Tree) -> Callable[[], None]:
    if order.mode == "pd" and not find_spec("sglang_router"):
        raise UsageError(f"PD over HTTP needs the package `sglang-router`; install it for {sys.executable}")
    config: Any = msgspec.convert(order.config, config_class(order.family, "sglang"))
    for key, value in REAL_GEOMETRY.get(order.family, {}).items():
        if getattr(config, key) != value:
            raise UsageError(f"SGLang has {order.family} only with a {key} of {value}; drop that key")
    if config.disaggregation_transfer_backend != "mooncake":
        raise UsageError("NIXL is simulated only inside one process; drop disaggregation_transfer_backend")
    stand_ins.install_device(tree)
    mooncake.install(TransferEngine)
    stand_ins.import_engine(tree)
    if config.has_storage:
        stand_ins.build_hashing()
    if config.lift_decode_radix_refusal:
        stand_ins.lift_decode_radix_refusal()
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.managers.scheduler_components.request_receiver import SchedulerRequestReceiver
    from sglang.srt.server_args import ServerArgs

    os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = tempfile.mkdtemp()
    # Its processes inherit the stand-ins.
    multiprocessing.set_start_method("fork")
    patch(multiprocessing, set_start_method=do_nothing)
    # With work in a queue, a scheduler never sleeps, and two would take a small machine's cores.
    after(SchedulerRequestReceiver, "_pull_raw_reqs", lambda result: time.sleep(0 if result else POLL_SECONDS))

    def run(role: Role, port: int, **more: object) -> None:
        os.environ[stand_ins.STORE_VARIABLE] = stand_ins.own_store()
        TransferEngine.port = port
        launch_server(ServerArgs(**_options(config, role, order) | {"port": port} | more))

    return partial(run, "main", order.port) if order.mode == "normal" else partial(_run_pair, run, order)


def _run_pair(run: Callable[..., None], order: Order) -> None:
    prefill, decode, bootstrap, metrics = _free_ports(4)
    works = [
        partial(run, "prefill", prefill, disaggregation_bootstrap_port=bootstrap),
        partial(run, "decode", decode, disaggregation_bootstrap_port=bootstrap),
        partial(_route, order.port, prefill, decode, bootstrap, metrics),
    ]
    processes = [multiprocessing.Process(target=work) for work in works]
    for process in processes:
        process.start()
    wait([process.sentinel for process in processes])
    os._exit(1)  # and `serve` ends the others


def _options(config: Any, role: Role, order: Order) -> dict[str, Any]:
    longest = config.max_req_total_len or config.device_tokens // 2
    options = server_options(config, role, longest, MAX_REQUESTS)
    options |= {"served_model_name": order.model_name, "skip_server_warmup": True, "enable_cache_report": True}
    options[RADIX_OPTION] = role == "decode" and getattr(config, RADIX_OPTION)
    has_tiers = role != "decode" or options[RADIX_OPTION]
    if has_tiers:
        options |= tier_options(
            config, options["max_total_tokens"], with_folder(config.hicache_storage_backend_extra_config)
        )
    return options | dict(config.engine_options)


def _route(port: int, prefill: int, decode: int, bootstrap: int, metrics: int) -> None:
    words = f"""--pd-disaggregation --prefill http://{LOOPBACK}:{prefill} {bootstrap} --decode http://{LOOPBACK}:{decode}
        --host {LOOPBACK} --port {port} --prometheus-host {LOOPBACK} --prometheus-port {metrics}"""
    for worker in (prefill, decode):  # or it answers /health before it has anywhere to send a request
        while socket.socket().connect_ex((LOOPBACK, worker)):
            time.sleep(0.1)
    subprocess.run([sys.executable, "-m", "sglang_router.launch_router", *words.split()], check=True)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]
