"""LightLLM's native API, on a server or on a PD master."""

import asyncio
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hybridcheck.servers.apis.base import Api, Facts
from hybridcheck.servers.http import Http
from hybridcheck.servers.replies import Ask, Reply, ServerError
from hybridcheck_reference.events import Hits, Tier

REQUEST_LINE = re.compile(r"X-Request-Id:(\S+) .*lightllm_req_id:(\d+)")
RENAMED_LINE = re.compile(r"gen sub req id (\d+) for main req id (\d+)")
HITS_LINE = re.compile(
    r"lightllm_req_id:(\d+) .*gpu_prompt_cache_len:(\d+) .*cpu_prompt_cache_len:(\d+) .*disk_prompt_cache_len:(\d+)"
)
LOG_TRIES, LOG_PAUSE_SECONDS = 20, 0.05


class LightLLM(Api):
    name, title, owner = "lightllm", "LightLLM", "lightllm"

    def __init__(self, http: Http, logs: Sequence[Path]) -> None:
        super().__init__(http, logs)
        self._is_master = False
        self._offsets = dict.fromkeys(logs, 0)
        self._numbers: dict[str, str] = {}  # LightLLM's for each of our ids
        self._renamed: dict[str, str] = {}  # a PD master gives its workers another
        self._hits: dict[str, list[Hits]] = {}

    async def facts(self) -> Facts:
        options, model = await self.http.call("/get_server_info"), await self.model_card()
        if options["run_mode"] in ("prefill", "decode"):
            raise ServerError("refused", f"this is a {options['run_mode']} node, and requests go to the PD master")
        self._is_master = options["run_mode"] == "pd_master"
        # Its options have a hash page whatever the model, and a master's are not its workers', so that is measured.
        return Facts(
            model["id"],
            model["max_model_len"],
            options=options,
            chunk_tokens=None if self._is_master else options.get("chunked_prefill_size"),
            mode="pd" if self._is_master else "normal",
            takes_only_text=self._is_master,
            # A master refuses `disable_prompt_cache`, and the CPU tier ignores it.
            has_cold_runs=not self._is_master and not options.get("enable_cpu_cache"),
            flushes=("device",) if options.get("enable_rl") and not self._is_master else (),
            filler_tokens=options.get("max_total_token_num"),
        )

    def streams(self, ask: Ask) -> bool:
        """A stream does not give the hit."""
        return ask.will_be_cut

    async def generate(self, ask: Ask, reply: Reply) -> None:
        parameters = {
            "do_sample": False,
            "max_new_tokens": ask.num_tokens,
            "ignore_eos": True,
            "return_details": True,
            "add_special_tokens": False,
            # Left out, these come from the model's generation config.
            "temperature": 1.0,
            "top_p": 1.0,
            "top_k": 1,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "disable_prompt_cache": ask.is_cold and not self._is_master,
        }
        is_text = isinstance(ask.prompt[0], str)
        body = {"inputs": "".join(map(str, ask.prompt)) if is_text else ask.prompt, "parameters": parameters}
        reply.request_id = f"hybridcheck-{secrets.token_hex(8)}"
        headers = {"X-Request-Id": reply.request_id}
        if self.streams(ask):
            async for event in self.http.events("/generate_stream", body, headers):
                _add(reply, event["token"])
                reply.is_complete = event["finished"]
            return
        answer = await self.http.call("/generate", body, headers)
        for token in answer["tokens"]:
            _add(reply, token)
        reply.cached, reply.prompt_tokens = answer["tokens"][0]["prompt_cache_len"], answer["prompt_tokens"]
        reply.is_complete = True

    async def flush(self, tier: Tier) -> None:
        await self.http.text("/flush_cache", {})

    async def count_tokens(self, text: str) -> int | None:
        answer = await self.http.call("/tokens", {"text": text, "parameters": {"add_special_tokens": False}})
        return int(answer["ntokens"])

    async def find_tiers(self, replies: Sequence[Reply]) -> None:
        """A line is logged after its reply has gone. In PD both workers log one, and prefill's has the total."""
        for _ in range(LOG_TRIES if self.logs else 0):
            self._read_logs()
            for reply in replies:
                number = self._numbers.get(reply.request_id, "")
                lines = self._hits.get(self._renamed.get(number, number), ())
                fitting = (hits for hits in lines if hits.device + hits.host + hits.storage == reply.cached)
                reply.tiers = min(fitting, key=lambda hits: hits.device, default=None)
            if all(reply.tiers or not reply.cached for reply in replies):
                return
            await asyncio.sleep(LOG_PAUSE_SECONDS)

    def _read_logs(self) -> None:
        for path in self.logs:
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                lines = file.read().rpartition(b"\n")[0]
            self._offsets[path] += len(lines)
            text = lines.decode(errors="replace")
            self._numbers.update(REQUEST_LINE.findall(text))
            self._renamed.update((main, sub) for sub, main in RENAMED_LINE.findall(text))
            for number, *counts in HITS_LINE.findall(text):
                self._hits.setdefault(number, []).append(Hits(*map(int, counts)))


def _add(reply: Reply, token: dict[str, Any]) -> None:
    """It gives only the chosen token's logprob."""
    if token["id"] is None:
        raise ServerError("http-error", "the server aborted the request")
    reply.texts.append(token["text"])
    reply.add(token["id"], {token["id"]: token["logprob"]})
