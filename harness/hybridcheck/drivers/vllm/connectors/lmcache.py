"""LMCache's multi-process connector, and a server of its own for each node, with no socket between them."""

import argparse
import shlex
from collections.abc import Callable
from typing import Any
from unittest import mock

from hybridcheck.session import Connector, Undrivable, events
from hybridcheck.simulator.world import Process, world

from ..layout import WORD_BYTES, Layout
from . import lmcache_device

SERVER_ARGS = "lmcache.mp.autostart.server_args"
PORTS = {"main": 5555, "prefill": 5555, "decode": 5556}
ALIGNMENT_BYTES = 64


def before_start(connector: Connector) -> None:
    lmcache_device.install()
    from lmcache.v1.multiprocess.modules import lmcache_driven_transfer as transfer
    from lmcache.v1.multiprocess.transport.zmq_impl.mq import ClientPollingLoop
    from lmcache.v1.periodic_thread import PeriodicThreadRegistry

    options, port = connector.options, PORTS[connector.role]
    options.pop("lmcache.mp.server_urls", None)
    options |= {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port, "lmcache.mp.autostart": False}
    options.setdefault("lmcache.mp.save_decode_cache", not connector.config.offload_prompt_only)
    connector.retains = _retention(connector.config, options)
    connector.is_emptied_by_reset = False  # which leaves what a request has locked
    # A run that has crashed would leave the next one a loop whose thread is gone.
    connector.at_end.callback(setattr, ClientPollingLoop, "_instance", None)
    connector.at_end.callback(setattr, PeriodicThreadRegistry, "_instance", None)  # which would keep each run's server
    create = _refusing(transfer.create_cache_context)
    connector.at_end.enter_context(mock.patch.object(transfer, "create_cache_context", create))
    flags = [*_sizes(connector.config), *shlex.split(options.get(SERVER_ARGS, ""))]
    with Process(world.process.environ, world.process):
        _start_server([*flags, "--host=127.0.0.1", f"--port={port}", "--transport=zmq", "--disable-metrics"])


def _retention(config: Any, options: dict[str, Any]) -> events.Retains | None:
    """Every chunk of a prompt. Its hits for a window or a state follow from which blocks vLLM happens to hold."""
    if not config.family.resumes_anywhere or config.mtp_step or options.get("lmcache.mp.lazy_offload"):
        return None
    chunk = config.big_page_tokens
    capacity = Layout(config).host_chunks * chunk // 2  # since it begins to evict well before it is full
    return events.Retains(page_tokens=chunk, every_tokens=chunk, capacity_tokens=capacity)


def _sizes(config: Any) -> list[str]:
    """A host page is one of LMCache's chunks."""
    layout = Layout(config)
    block_bytes = layout.page_words * WORD_BYTES + ALIGNMENT_BYTES
    size = layout.host_chunks * config.blocks_per_chunk * config.tp * block_bytes
    return [
        f"--chunk-size={config.big_page_tokens}",
        f"--l1-size-gb={size / 2**30}",
        f"--l1-align-bytes={ALIGNMENT_BYTES}",
        "--no-l1-use-lazy",
        f"--eviction-policy={config.eviction_policy.upper()}",
        "--supported-transfer-mode=auto",
        "--disable-observability",
    ]


def _start_server(flags: list[str]) -> None:
    from lmcache.v1.multiprocess import server

    parser = argparse.ArgumentParser(exit_on_error=False)
    server.add_mp_server_args(parser)
    server.add_storage_manager_args(parser)
    server.add_observability_args(parser)
    server.add_coordinator_args(parser)
    try:
        arguments, unknown = parser.parse_known_args(flags)
    except argparse.ArgumentError as error:
        raise ValueError(f"its server does not take {SERVER_ARGS} ({error})") from None
    if unknown:
        raise ValueError(f"its server has no option {unknown[0]}")
    requests, engine = server.run_cache_server(
        server.parse_args_to_mp_server_config(arguments),
        server.parse_args_to_config(arguments),
        server.parse_args_to_observability_config(arguments),
        return_engine=True,
        start_prometheus_http_server=False,
    )
    world.at_end.callback(engine.close)
    world.at_end.callback(requests.close)


def _refusing(create: Callable[..., Any]) -> Callable[..., Any]:
    """The server only logs why it refuses a geometry, and its client would wait for an answer."""

    def passed_on(*arguments: object, **keywords: object) -> Any:
        try:
            return create(*arguments, **keywords)
        except ValueError as error:
            raise Undrivable(f"LMCache's server refuses this config: {error}", part="options") from None

    return passed_on
