"""Gives an engine's own parser the flags of its real model, or of an export. Run it with that engine's interpreter."""

import argparse
import json
import sys
from importlib import import_module

from hybridcheck.targets.serve import load


def vllm_parser():
    parser = import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
    import_module("vllm.entrypoints.cli.serve").ServeSubcommand().subparser_init(parser.add_subparsers())
    return parser


def only_parse(engine, words):
    """For flags that come with no model."""
    if engine == "vllm":
        return vllm_parser().parse_args(["serve", "model", *words])
    import_module("sglang.srt.server_args").ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    return parser.parse_args(["--model-path", "model", *words])


def vllm(words):
    given = vllm_parser().parse_args(words)
    # Its whole ModelConfig would import the model's layers in another process, which has no simulator.
    [architecture] = import_module("vllm.transformers_utils.config").get_config(given.model_tag, False).architectures
    assert architecture in import_module("vllm.model_executor.models").ModelRegistry.get_supported_archs()
    return architecture, given.enable_prefix_caching and given.kv_transfer_config.kv_connector


def sglang(words):
    given = import_module("sglang.srt.server_args").prepare_server_args(words)
    model = import_module("sglang.srt.configs.model_config").ModelConfig(given.model_path)
    return model.hf_config.architectures[0], given.enable_hierarchical_cache


if __name__ == "__main__":
    load(sys.argv[1])
    if sys.argv[2] == "--only-parse":
        print(json.dumps({name: str(value) for name, value in vars(only_parse(sys.argv[1], sys.argv[3:])).items()}))
    else:
        print(*globals()[sys.argv[1]](sys.argv[2:]))
