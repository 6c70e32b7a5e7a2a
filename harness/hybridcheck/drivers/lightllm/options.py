"""A server's options: those that the case gives, and those that LightLLM's launcher would work out from them."""

import __future__

import ast
import json
import os
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Any

from hybridcheck.session import Plan, Tree, Undrivable, model_folder, spelling
from hybridcheck.simulator.placeholders import Anything
from hybridcheck_reference.config import LinearFullConfig
from hybridcheck_reference.events import Role

from .pools import MODEL_CONFIG

NO_BIG_PAGES = 10_000_000  # what the launcher forces on a decode node
PORTS = ("router_port", "detokenization_port", "multi_level_kv_cache_port", "http_server_port")
PD_BUFFERS = 4  # few, so that one that is never given back is soon missed
UNREAD_HINTS = __future__.annotations.compiler_flag
ARITHMETIC = {each.__name__: each for each in (bool, float, int, len, max, min, round)}


class Ports:
    """In place of those that the launcher would find free."""

    def __getattr__(self, name: str) -> Any:
        return json.loads(os.environ["LIGHTLLM_START_ARGS"]).get(name)


class Launcher:
    """Only its arithmetic is run, with that of its file's other functions.

    A statement that needs any other name, or refuses our tiny sizes, is passed over.
    """

    def __init__(self, tree: Tree) -> None:
        files = tree.files_with(f"args.{spelling(default_options(), 'batch_max_tokens')} =")
        functions = [
            node for path in files for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.FunctionDef)
        ]
        launch = max(functions, key=lambda function: len(_assigned(function)), default=None)
        self._unset = dict.fromkeys(_assigned(launch) if launch else ())
        self._statements = []
        if launch:
            for statement in (*functions, *launch.body):
                with suppress(SyntaxError):  # as for one that returns
                    if isinstance(statement, ast.FunctionDef | ast.Assign | ast.If | ast.Expr):
                        module = ast.Module([statement], [])
                        self._statements.append(compile(module, "<launcher>", "exec", UNREAD_HINTS))

    def complete(self, ours: dict[str, Any]) -> dict[str, Any]:
        given = {spelling(default_options(), name): value for name, value in ours.items()}
        args = SimpleNamespace(**self._unset | default_options() | given)
        variables = {"__builtins__": ARITHMETIC, "args": args, "logger": Anything()}
        for statement in self._statements:
            with suppress(Exception):
                exec(statement, variables)
        return vars(args) | given


launcher_of = cache(Launcher)


@cache
def default_options() -> dict[str, Any]:
    from lightllm.server.api_cli import make_argument_parser

    options = make_argument_parser().parse_args([])
    options.model_dir, options.data_type = model_folder(MODEL_CONFIG), "float32"
    return dict(vars(options))


def _assigned(function: ast.FunctionDef) -> list[str]:
    stores = (
        node for node in ast.walk(function) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    )
    return [node.attr for node in stores if isinstance(node.value, ast.Name) and node.value.id == "args"]


def options_for(config: LinearFullConfig, role: Role, plan: Plan) -> dict[str, Any]:
    own = {name: getattr(config, name) for name in config.__struct_fields__ if "linear_att" in name}
    own |= {name: port for port, name in enumerate(PORTS, 1 + len(PORTS) if role == "decode" else 1)}
    model_dir = model_folder(MODEL_CONFIG)
    has_host = config.host_pages > 0 and role != "decode"
    if unknown := sorted(config.engine_options.keys() - default_options().keys()):
        raise Undrivable(f"LightLLM has no option `{unknown[0]}`", part="options")
    own |= {
        "run_mode": "normal" if role == "main" else role,
        "tp": max(config.dp, config.tp_of(role)),
        "dp": config.dp,
        "linear_att_page_block_num": NO_BIG_PAGES if role == "decode" else config.linear_att_page_block_num,
        "page_size": config.page_size,
        "chunked_prefill_size": config.chunked_prefill_size,
        "batch_max_tokens": config.prefill_batch_tokens,
        "max_total_token_num": config.pool_tokens,
        "max_req_total_len": config.max_request_tokens,
        "running_max_req_size": min(config.running_max_req_size, len(plan.requests)) * config.dp,
        "router_token_ratio": 2.0,  # never busy, and no margin for each chunk: see `Server.route`
        "router_max_wait_tokens": -1,
        "eos_id": [-1],
        "penalty_counter_mode": "cpu_counter",
        "enable_multimodal": False,
        "enable_cpu_cache": has_host,
        "cpu_cache_token_page_size": config.big_page_tokens,
        "cpu_kv_cache_shm_id": 0,
        "enable_disk_cache": has_host and config.enable_disk_cache,
        "disk_cache_dir": model_dir,
        # Vanilla MTP has a layer of KV for each draft, and the witness has one.
        "mtp_mode": {0: None, 1: "vanilla_with_att"}.get(config.mtp_step, "eagle_with_att"),
        "mtp_step": config.mtp_step,
        "mtp_draft_model_dir": [model_dir] if config.mtp_step else None,
        "cache_placement_strategy": "legacy",  # later versions may otherwise keep a prompt in only one tier
        "pd_trans_mode": "nixl",
        "pd_node_id": 1 + (role == "decode"),
        "pd_kv_page_size": config.pd_kv_page_size,
        "pd_kv_page_num": PD_BUFFERS,
    }
    return own | config.engine_options
