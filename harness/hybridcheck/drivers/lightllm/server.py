"""LightLLM's own HTTP routes, request manager and detokenizer, in front of a node of ours, all in one process."""

import asyncio
import logging
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import msgspec
import numpy as np

from hybridcheck.session import Deployment, Order, Plan, Tree, UsageError, after, events
from hybridcheck.simulator import stdlib
from hybridcheck.simulator.patching import patch
from hybridcheck.simulator.world import Process, world
from hybridcheck_reference.config import LinearFullConfig
from hybridcheck_reference.weights import VOCAB_SIZE

from . import DRIVER, libraries, stand_ins

FRONT_ONLY = "partial_json_parser httpx aiohttp"  # for tool calls, media and the PD master
MAX_REQUESTS = 16
POLL_SECONDS = 0.002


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


def prepare(order: Order, tree: Tree) -> Callable[[], None]:
    config = msgspec.convert(order.config, LinearFullConfig)
    if order.mode == "pd" or config.host_pages or config.tp > 1 or config.dp > 1:
        raise UsageError("LightLLM is served as one rank with no other tier; drop --mode, host_pages, tp and dp")
    if missing := next((name for name in ("uvicorn", "fastapi") if not find_spec(name)), None):
        raise UsageError(f"serving LightLLM needs `{missing}`; install hybridcheck's `lightllm` extra")
    uvicorn, _ = import_module("uvicorn"), import_module("fastapi.responses")
    stand_ins.install(tree, libraries.UNUSED.replace("fastapi", FRONT_ONLY))
    from lightllm.server import api_http
    from lightllm.server.detokenization.manager import DeTokenizationManager
    from lightllm.utils.envs_utils import get_env_start_args

    from .node import Server

    requests = {str(index): events.Request("", np.empty(0, np.int64), 1) for index in range(MAX_REQUESTS)}
    no_probes = dict.fromkeys((*DRIVER.request_probes, *DRIVER.other_probes), "")
    deployment = Deployment[Any](Plan(config, "witness", "normal", (), requests, without_probes=no_probes))
    options = {"model_name": order.model_name, "disable_vision": True, "disable_audio": True}
    node = Server(deployment, "main", tree, options)
    for module in (module for name, module in sys.modules.items() if name.startswith("lightllm.server.")):
        patch(module, **dict.fromkeys(vars(module).keys() & {"get_tokenizer", "init_tokenizer"}, Tokenizer))
    # It spins while a request's queue of tokens is full, and only the HTTP side can empty that.
    after(DeTokenizationManager, "gen_token_out", lambda: world.sleep(0))
    detokenizer = Process(node.process.environ, node.process)
    world.spawn(lambda: DeTokenizationManager(get_env_start_args()).handle_loop(), detokenizer)

    async def run() -> None:
        server = uvicorn.Server(uvicorn.Config(api_http.app, "127.0.0.1", order.port, log_level="warning"))
        serving = asyncio.create_task(server.serve())
        while not serving.done():
            is_busy = server.started and api_http.g_objs.httpserver_manager.req_id_to_out_inf
            with stdlib.swapped():
                if is_busy:
                    node.route()
                    node.run_one_pass()
                detokenizer.wake_pollers()
                world.settle()
            await asyncio.sleep(0 if is_busy else POLL_SECONDS)

    def serve() -> None:
        logging.disable(logging.DEBUG)  # its log has each request's hits by tier
        api_http.app.router.on_shutdown.clear()  # it would wait, and then kill child processes
        with node.process, stdlib.swapped():
            asyncio.run(run())

    return serve
