"""`vllm serve` over the witness, with its real processes and threads."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import msgspec

from hybridcheck.session import Order, Tree, UsageError, with_folder
from hybridcheck_reference.config import config_class
from hybridcheck_reference.weights import VOCAB_SIZE

from . import stand_ins
from .layout import Layout
from .options import engine_arguments, offloading_options

MAX_REQUESTS = 16


def prepare(order: Order, tree: Tree) -> Callable[[], None]:
    if order.mode == "pd":
        raise UsageError("NIXL is simulated only inside one process, so PD cannot be served; drop --mode")
    config = msgspec.convert(order.config, config_class(order.family, "vllm"))
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # for the route that resets the cache
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # so that the engine inherits the stand-ins
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    stand_ins.install_device()
    stand_ins.import_engine()
    longest = config.max_req_total_len or config.device_tokens // 2
    layout = Layout(config)
    host_options = layout.config.kv_connector_extra_config if config.connector else offloading_options(layout)
    options = engine_arguments(layout, "main", longest, MAX_REQUESTS, with_folder(host_options))
    _write_tokenizer(folder := options.pop("model"))
    options |= {"served_model_name": order.model_name, "enable_prompt_tokens_details": True} | config.engine_options
    sys.argv[1:] = ["serve", folder, "--host", "127.0.0.1", "--port", str(order.port), *_flags(options)]
    main: Callable[[], None] = import_module("vllm.entrypoints.cli.main").main
    return main


def _flags(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def _write_tokenizer(folder: str) -> None:
    """The server spells out each token that it gives a logprob for."""
    tokenizers, words = import_module("tokenizers"), {f"t{token}": token for token in range(VOCAB_SIZE)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="t0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    import_module("transformers").PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
