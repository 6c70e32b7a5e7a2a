"""HTTP with a deadline on every call, errors that say what kind of trouble it is, and a key that never shows."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx

from hybridcheck.core.errors import KEY_VARIABLE, UsageError, redact
from hybridcheck.servers.options import is_loopback
from hybridcheck.servers.replies import ServerError, Trouble

# LightLLM's 417 is for any failure of its own. 429 and 503 say that it is busy, and nothing of its cache.
FAILURES, BUSY = (417,), (429, 503)
QUOTED_CHARACTERS = 300


class Http:
    def __init__(self, url: str, timeout_seconds: float) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise UsageError(f"the target is not a URL ({error}); write it like http://127.0.0.1:8000") from None
        if address.userinfo or address.query:
            raise UsageError(
                f"a URL shows in reports, so it may have no password or query; put a key in {KEY_VARIABLE}"
            )
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{KEY_VARIABLE} has characters that a header cannot carry; set it to the key alone")
        self.url, self.timeout_seconds = url.rstrip("/").removesuffix("/v1"), timeout_seconds
        self._client = httpx.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=None,
            limits=httpx.Limits(max_keepalive_connections=0),  # an idle connection that the server closes is no crash
            trust_env=not is_loopback(address.host),
            verify=address.scheme == "https",  # loading certificates is slow, and plain HTTP has no use for them
        )

    async def text(self, path: str, body: object = None, headers: dict[str, str] | None = None) -> str:
        """A POST if there is a body."""
        async with self._open(path, body, headers) as response:
            await response.aread()
        return response.text

    async def call(self, path: str, body: object = None, headers: dict[str, str] | None = None) -> Any:
        return json.loads(await self.text(path, body, headers))

    async def text_if_there(self, path: str) -> str:
        """Empty if the server has no such route."""
        try:
            return await self.text(path)
        except ServerError as error:
            if not error.status or error.status in (401, 403):
                raise
            return ""

    async def get_if_there(self, path: str) -> Any:
        return json.loads(await self.text_if_there(path) or "null")

    async def events(self, path: str, body: object, headers: dict[str, str] | None = None) -> AsyncIterator[Any]:
        async with self._open(path, body, headers) as response:
            rest = ""
            # Not `aiter_lines`, which also breaks at characters that a token's text may have, such as U+2028.
            async for chunk in response.aiter_text():
                *lines, rest = (rest + chunk).split("\n")
                for line in lines:
                    name, _, data = line.partition(":")
                    if name in ("data", "error") and data.strip() != "[DONE]":
                        event = json.loads(data)
                        if name == "error" or "error" in event:
                            error = event.get("error", event)
                            raise stream_error(error.get("code") if isinstance(error, dict) else None, data)
                        yield event

    async def close(self) -> None:
        await self._client.aclose()

    @asynccontextmanager
    async def _open(self, path: str, body: object, headers: dict[str, str] | None) -> AsyncIterator[httpx.Response]:
        try:
            async with (
                asyncio.timeout(self.timeout_seconds),
                self._client.stream("GET" if body is None else "POST", path, json=body, headers=headers) as response,
            ):
                if (status := response.status_code) != 200:
                    await response.aread()
                    raise ServerError(_trouble(status), f"HTTP {status} from {path}: {_quote(response.text)}", status)
                yield response
        except TimeoutError:
            raise ServerError("hung", f"{path} did not end within {self.timeout_seconds:g} s") from None
        except (httpx.ConnectError, httpx.UnsupportedProtocol) as error:
            raise ServerError("server-died", f"nothing answers at {self.url} ({redact(str(error))})") from None
        except httpx.HTTPError as error:
            raise ServerError("stream-cut", f"the reply from {path} broke off ({type(error).__name__})") from None


def stream_error(code: object, text: str) -> ServerError:
    """A stream has begun with 200, so its status comes in an event."""
    status = code if isinstance(code, int) and 400 <= code < 600 else 0
    shown = f" ({status})" if status else ""
    message = f"the stream reports an error{shown}: {_quote(text)}"
    return ServerError(_trouble(status) if status else "http-error", message, status, is_in_stream=True)


def _trouble(status: int) -> Trouble:
    return "http-error" if (status >= 500 or status in FAILURES) and status not in BUSY else "refused"


def _quote(text: str) -> str:
    return " ".join(redact(text).split())[:QUOTED_CHARACTERS]
