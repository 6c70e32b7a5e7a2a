"""The HTTP between a pair's nodes, inside one process."""

import json
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from hybridcheck.session import current_node
from hybridcheck.simulator.patching import patch


def install() -> None:
    patch(import_module("requests").Session, request=_request)


def _request(session: object, method: str, url: str, **options: Any) -> Any:
    """All goes to the prefill node: to its bootstrap server, or else to have a request prefilled again."""
    prefill, parts, body = current_node().deployment.prefill, urlsplit(url), options.get("json") or {}
    reply = import_module("requests").Response()
    reply.status_code, reply._content = 200, b"{}"
    if parts.path == "/generate":
        prefill.submit_again(body)
        return reply

    async def read_json() -> Any:
        return json.loads(json.dumps(body))

    query = dict(parse_qsl(parts.query)) | {key: str(value) for key, value in (options.get("params") or {}).items()}
    route = next(each for each in prefill.bootstrap_server.app.router.routes() if each.resource.canonical == parts.path)
    try:
        route.handler(SimpleNamespace(method=method.upper(), query=query, json=read_json)).send(None)
    except StopIteration as done:
        reply.status_code, reply._content = done.value.status, done.value.body
    return reply
