"""The options of SGLang's scheduler, caches and PD queues."""

from argparse import ArgumentParser
from typing import Any

from sglang.srt.server_args import ServerArgs

from hybridcheck.session import variations_of

NAMESPACES = ("schedule", "memory", "disagg", "exec.mamba")


def variations() -> dict[str, Any]:
    ServerArgs.add_cli_args(parser := ArgumentParser())
    return variations_of(each for each in parser._actions if ServerArgs._NS_BY_FIELD.get(each.dest) in NAMESPACES)
