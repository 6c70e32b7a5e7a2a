"""`vllm serve` over the witness and the CPU runner, with its real processes."""

import json
import os
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import msgspec

from hybridcheck.core.errors import UsageError
from hybridcheck.drivers.vllm.layout import Layout
from hybridcheck.drivers.vllm.options import engine_options, known
from hybridcheck.drivers.vllm.source import Source, their
from hybridcheck.targets.serving import Order, carry_out
from hybridcheck_reference.config import config_class
from hybridcheck_reference.weights import VOCAB_SIZE

MAX_REQUESTS = 16


def serve(order: Order) -> None:
    if order.mode == "pd":
        raise UsageError("PD over HTTP needs NIXL's workers, which do not run here; drop --mode")
    source, config = (
        Source(order.folder, "CPU runner"),
        msgspec.convert(order.config, config_class(order.family, "vllm")),
    )
    if source.depth == "scheduler":
        raise UsageError(f"the runners of {source.title} are too old to be run on a CPU; serve 0.35 or later")
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # for the route that resets the cache
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # so that the engine inherits the stand-ins
    source.load("WARNING")
    from hybridcheck.drivers.vllm.model import Witness

    Witness.next_layout = layout = Layout(config)
    options = engine_options(layout, "main", config.max_req_total_len or config.device_tokens // 2, MAX_REQUESTS, True)
    _write_tokenizer(folder := options.pop("model"))
    options = known(their.EngineArgs, **options)
    options |= {"served_model_name": order.model_name, "enable_prompt_tokens_details": True}
    sys.argv[1:] = ["serve", folder, "--host", "127.0.0.1", "--port", str(order.port), *_flags(options)]
    import_module("vllm.entrypoints.cli.main").main()


def _flags(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{'no-' * (not value)}{flag}"
        else:
            yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def _write_tokenizer(folder: str) -> None:
    """The server spells out each token that it gives a logprob for."""
    tokenizers, words = import_module("tokenizers"), {f"t{token}": token for token in range(VOCAB_SIZE)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="t0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    import_module("transformers").PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


if __name__ == "__main__":
    carry_out(serve)
