"""LightLLM's options. Its launcher, which would start other programs for some, does not run here."""

from typing import Any

from lightllm.server.api_cli import make_argument_parser

from hybridcheck.session import variations_of


def variations() -> dict[str, Any]:
    return variations_of(each for each in make_argument_parser()._actions if each.dest != "help")
