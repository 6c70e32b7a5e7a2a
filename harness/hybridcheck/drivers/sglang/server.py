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
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Client, Listener, wait
from typing import Any

import msgspec

from hybridcheck.core.errors import UsageError
from hybridcheck.drivers.sglang import stand_ins
from hybridcheck.drivers.sglang.options import (
    RADIX_OPTION,
    REAL_GEOMETRY,
    known_options,
    server_options,
    tier_options,
)
from hybridcheck.drivers.sglang.source import Source, their
from hybridcheck.session.driving import importing
from hybridcheck.session.hooks import after
from hybridcheck.simulator.cpu_torch import patch
from hybridcheck.simulator.placeholders import Anything
from hybridcheck.targets.serving import Order, carry_out
from hybridcheck_reference.config import config_class
from hybridcheck_reference.events import Role

LOOPBACK = "127.0.0.1"
MAX_REQUESTS = 16
POLL_SECONDS = 0.002


class TransferEngine(Anything):
    """In place of Mooncake's. The bytes go over a Unix socket, and their receiver puts them in place."""

    def initialize(self, *arguments: object) -> int:
        listener = Listener(_address(self.get_rpc_port()))
        threading.Thread(target=self._receive, args=[listener], daemon=True).start()
        return 0

    def get_rpc_port(self) -> int:
        return int(their.get_server_args().port)

    def batch_register_memory(self, *arguments: object) -> int:
        return 0

    batch_unregister_memory = send_probe = batch_register_memory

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


def serve(order: Order) -> None:
    if order.mode == "pd" and not find_spec("sglang_router"):
        raise UsageError(f"PD over HTTP needs the package `sglang-router`; install it for {sys.executable}")
    source, config = Source(order.folder), msgspec.convert(order.config, config_class(order.family, "sglang"))
    for key, value in REAL_GEOMETRY.get(order.family, {}).items():
        if getattr(config, key) != value:
            raise UsageError(f"SGLang has {order.family} only with a {key} of {value}; drop that key")
    source.lifts_refusal = order.config["lift_decode_radix_refusal"]
    with importing(source.title, source.package):
        stand_ins.before_import()
        patch(import_module("mooncake.engine"), TransferEngine=TransferEngine)
        source.load()
        if config.has_storage:
            stand_ins.build_extensions(source)
        stand_ins.after_import(source, lambda copy, is_load: copy())
        launch = import_module("sglang.srt.entrypoints.http_server").launch_server
    os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = tempfile.mkdtemp()
    # Its processes inherit the stand-ins.
    multiprocessing.set_start_method("fork")
    patch(multiprocessing, set_start_method=Anything)
    # With work in a queue, a scheduler never sleeps, and two would take a small machine's cores.
    after(their.SchedulerRequestReceiver, "_pull_raw_reqs", lambda new, *_: time.sleep(0 if new else POLL_SECONDS))

    def run(role: Role, port: int, **more: object) -> None:
        stand_ins.use_own_store()
        launch(their.ServerArgs(**known_options(_options(config, role, order) | {"port": port} | more)))

    if order.mode == "normal":
        run("main", order.port)
        return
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
    return options | (tier_options(config, options["max_total_tokens"]) if has_tiers else {})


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


if __name__ == "__main__":
    carry_out(serve)
