"""vLLM's completions API."""

import json
import re
import secrets

from hybridcheck.servers.apis.base import TOP_K, Api, Facts
from hybridcheck.servers.replies import Ask, Reply, ServerError
from hybridcheck_reference.events import Tier


class Vllm(Api):
    name, title, owner, has_salt = "vllm", "vLLM", "vllm", True
    no_hits_hint = "start it with --enable-prefix-caching and --enable-prompt-tokens-details"
    _model = ""

    async def facts(self) -> Facts:
        model = await self.model_card()
        self._model = model["id"]
        metrics = await self.http.text_if_there("/metrics")
        labels = re.search(r"^vllm:cache_config_info\{(.*)\}", metrics, re.MULTILINE)
        options = dict(re.findall(r'(\w+)="([^"]*)"', labels[1] if labels else ""))
        capacity = options.get("kv_cache_size_tokens", "")
        is_dev_mode = await self.http.get_if_there("/is_sleeping") is not None  # which the reset route needs too
        # The page is left to be measured: with recurrent layers, hits do not fall on the block size in the labels.
        return Facts(
            self._model,
            model["max_model_len"],
            (await self.http.get_if_there("/version") or {}).get("version", ""),
            options,
            flushes=("device", "host") if is_dev_mode else (),
            filler_tokens=int(capacity) if capacity.isdigit() else None,
        )

    async def generate(self, ask: Ask, reply: Reply) -> None:
        self._model = self._model or (await self.model_card())["id"]
        body = {
            "model": self._model,
            "prompt": ask.prompt,
            "max_tokens": ask.num_tokens,
            "temperature": 0,
            # Left out, these come from the model's generation config.
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "ignore_eos": True,
            "logprobs": TOP_K,  # not `prompt_logprobs`, which passes the cache by
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "cache_salt": secrets.token_hex(8) if ask.is_cold else ask.salt,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async for event in self.http.events("/v1/completions", body):
            for choice in event["choices"]:
                steps = (choice.get("logprobs") or {}).get("top_logprobs", ())
                for token, top in zip(choice.get("token_ids") or (), steps, strict=True):
                    reply.add(token, {int(key.removeprefix("token_id:")): value for key, value in top.items()})
            if not event["choices"] and (usage := event.get("usage")):
                reply.cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
                reply.prompt_tokens, reply.is_complete = usage["prompt_tokens"], True

    async def flush(self, tier: Tier) -> None:
        query = "?reset_external=true" if tier == "host" else ""
        answer = await self.http.text(f"/reset_prefix_cache{query}", {})
        if answer and not json.loads(answer)["success"]:  # which still comes with a 200
            raise ServerError("refused", "the cache was not reset, since blocks are still held")
