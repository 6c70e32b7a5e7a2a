"""`serve`: an engine's own HTTP server on loopback, with the witness as its model."""

import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

import msgspec

from hybridcheck.core.child_process import environment_for
from hybridcheck.core.documents import Invalid, convert
from hybridcheck.core.errors import UsageError, suggest
from hybridcheck.core.processes import SHORT_GRACE_SECONDS, Guard, ending, signal_group
from hybridcheck.execution.order import Order
from hybridcheck.schedule.case import Mode
from hybridcheck.schedule.connectors import known_connector
from hybridcheck.servers.deployment import LOOPBACK
from hybridcheck.servers.witness import served_name
from hybridcheck.targets.spec import KINDS, TargetSpec
from hybridcheck_reference.config import config_class


def serve(
    spec: TargetSpec, python: str | None, port: int, family: str, mode: Mode, settings: Mapping[str, Any]
) -> None:
    """Returns when it is told to stop."""
    if not (server := spec.kind.server):
        known = " or ".join(head for head, kind in KINDS.items() if kind.server)
        raise UsageError(f"the target {spec} has no HTTP server of its own; use {known}")
    if family not in server.families:
        raise UsageError(f"{spec} cannot serve --family {family}; {suggest(family, server.families)}")
    try:
        config = convert({**server.defaults, **settings}, config_class(family, server.policy))
    except Invalid as invalid:
        raise UsageError(f"--set cannot be used: {invalid}") from None
    if known_connector(settings) or settings.get("connector_hooks"):
        raise UsageError("a server runs no hooks, and without them a connector would use its default ports and folders")
    if config.mtp_step:
        raise UsageError("drafts are scripted by a case, and a server is sent none; drop mtp_step")
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        raise UsageError(f"--port {port} cannot be used ({error.strerror}); choose another") from None
    order = Order(str(spec), port, mode, family, msgspec.to_builtins(config), served_name(config))
    with closing(Guard()) as guard:
        command = [
            python or sys.executable,
            "-u",
            "-m",
            "hybridcheck.targets.serving",
            msgspec.json.encode(order).decode(),
        ]
        try:
            process = guard.start(command, env=environment_for(guard.folder))
        except OSError as error:
            raise UsageError(f"--python {python} cannot be run ({error.strerror}); name an interpreter") from None
        with suppress(KeyboardInterrupt):
            raise UsageError(f"the server ended with {ending(process.wait())}; its output is above")
        signal_group(process, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(SHORT_GRACE_SECONDS)
