"""LightLLM's own HTTP routes, request manager and detokenizer, in front of a node of ours, all in one process."""

import asyncio
import concurrent.futures
import logging
import os
import queue
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import msgspec

from hybridcheck.core.errors import UsageError
from hybridcheck.drivers.lightllm import stand_ins
from hybridcheck.drivers.lightllm.checkout import Checkout
from hybridcheck.drivers.lightllm.node import Node
from hybridcheck.execution.trace import Plan
from hybridcheck.session.hooks import after, modules_of
from hybridcheck.session.wants import cause_of
from hybridcheck.simulator.cpu_torch import patch
from hybridcheck.simulator.placeholders import Anything
from hybridcheck.simulator.threads import Process, world
from hybridcheck.targets.serving import Order, carry_out
from hybridcheck_reference.config import LinearFullConfig
from hybridcheck_reference.weights import VOCAB_SIZE

FRONT_ONLY = "partial_json_parser httpx aiohttp"  # for tool calls, media and the PD master
MAX_REQUESTS = 16
POLL_SECONDS = 0.002
# What the stand-ins for threads replace, and the HTTP side needs as it was.
SHARED = {
    asyncio: ("sleep", "create_task", "gather"),
    concurrent.futures: ("ThreadPoolExecutor",),
    os: ("kill",),
    queue: ("Queue", "SimpleQueue"),
    signal: ("signal",),
    socket.socket: ("bind", "connect"),
    threading: ("Thread", "Event"),
    time: ("sleep", "time", "monotonic"),
}


class Tokenizer:
    """A token is written as its number."""

    vocab_size, all_special_ids, eos_token_id = VOCAB_SIZE, (), None

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def get_vocab(self) -> dict[str, int]:
        return {f" {token}": token for token in range(VOCAB_SIZE)}

    def encode(self, text: str, *arguments: object, **keywords: object) -> list[int]:
        return [int(word) for word in text.split()]

    def decode(self, tokens: list[int], **keywords: object) -> str:
        return "".join(f" {token}" for token in tokens)


class Front(Anything):
    """The request manager's sockets: one to the router, and one on which the detokenizer says that it has news."""

    inbox: deque[Any]
    news: asyncio.Event

    def socket(self, *arguments: object) -> "Front":
        return self

    def send_pyobj(self, message: object, **keywords: object) -> None:
        self.inbox.append(message)

    async def recv_pyobj(self) -> None:
        await self.news.wait()
        self.news.clear()


def _library() -> dict[tuple[Any, str], Any]:
    return {(owner, name): getattr(owner, name) for owner, names in SHARED.items() for name in names}


@contextmanager
def _using(library: dict[tuple[Any, str], Any]) -> Iterator[None]:
    def put(values: dict[tuple[Any, str], Any]) -> None:
        for (owner, name), value in values.items():
            setattr(owner, name, value)

    earlier = _library()
    put(library)
    try:
        yield
    finally:
        put(earlier)


def serve(order: Order) -> None:
    config = msgspec.convert(order.config, LinearFullConfig)
    if order.mode == "pd" or config.host_pages or config.tp > 1 or config.dp > 1:
        raise UsageError("LightLLM is served as one rank with no other tier; drop --mode, host_pages, tp and dp")
    try:
        uvicorn, _ = import_module("uvicorn"), import_module("fastapi.responses")
    except ModuleNotFoundError as error:
        raise UsageError(f"serving LightLLM needs `{error.name}`; install hybridcheck's `lightllm` extra") from None
    stand_ins.UNUSED = stand_ins.UNUSED.replace("fastapi", FRONT_ONLY)
    real, checkout = _library(), Checkout(Path(order.folder).expanduser())
    if checkout.failure:
        raise UsageError(f"{order.folder} cannot be imported ({cause_of(checkout.failure, 'lightllm')})")
    plan = Plan(config, "witness", "normal", (), dict.fromkeys(map(str, range(MAX_REQUESTS))))  # type: ignore[arg-type]
    texts = deque[Any]()  # from the router to the detokenizer
    options = {"model_name": order.model_name, "disable_vision": True, "disable_audio": True}
    node = Node(checkout, plan, "main", {}, options)
    node.process.callbacks["send"], Front.inbox, Front.news = texts.append, node.inbox, asyncio.Event()
    node.start(cast(Any, Anything()))

    patch(import_module("zmq"), asyncio=import_module("zmq.asyncio"))
    patch(import_module("zmq.asyncio"), Context=Front)
    detokenizer = Process(node.process.environ, node.process)
    detokenizer.callbacks |= {"inbox": texts, "send": lambda _: Front.news.set()}
    with node.process:
        routes, decoding = (import_module(f"lightllm.server.{name}") for name in ("api_http", "detokenization.manager"))
        for module in modules_of("lightllm.server"):
            patch(module, **dict.fromkeys(vars(module).keys() & {"get_tokenizer", "init_tokenizer"}, Tokenizer))
        args, stepped = checkout.their.get_env_start_args(), _library()
        # It spins while a request's queue of tokens is full, and only the HTTP side can empty that.
        after(decoding.DeTokenizationManager, "gen_token_out", lambda *_: world.sleep(0))
        world.spawn(lambda: decoding.DeTokenizationManager(args).handle_loop(), detokenizer)

        async def run() -> None:
            server = uvicorn.Server(uvicorn.Config(routes.app, "127.0.0.1", order.port, log_level="warning"))
            serving = asyncio.create_task(server.serve())
            while not serving.done():
                is_busy = server.started and routes.g_objs.httpserver_manager.req_id_to_out_inf
                with _using(stepped):
                    if is_busy:
                        node.route()
                        node.run_one_pass()
                    detokenizer.stir()
                    world.settle()
                await asyncio.sleep(0 if is_busy else POLL_SECONDS)

        logging.disable(logging.DEBUG)  # its log has each request's hits by tier
        routes.app.router.on_shutdown.clear()  # it would wait, and then kill child processes
        with _using(real):
            asyncio.run(run())


if __name__ == "__main__":
    carry_out(serve)
