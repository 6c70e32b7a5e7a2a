"""SGLang's native API, on a server or on the router of a PD pair."""

import secrets

from hybridcheck.servers.apis.base import TOP_K, Api, Facts
from hybridcheck.servers.replies import Ask, Reply, ServerError
from hybridcheck_reference.events import Hits, Tier

UNSTABLE = ("internal_states", "startup_time", "random_seed", "launch_command", "version")


class SGLang(Api):
    name, title, owner, has_salt = "sglang", "SGLang", "sglang", True

    async def facts(self) -> Facts:
        model = await self.model_card()
        info = await self.http.get_if_there("/server_info") or await self.http.call("/get_server_info")
        is_router = "decode" in info or info.get("disaggregation_mode", "null") != "null"
        has_host = info.get("enable_hierarchical_cache")
        # One flush empties the device and the host, so only filler can move a prefix from one to the other.
        flushes: list[Tier] = ["host"] if has_host else ["device"]
        if info.get("hicache_storage_backend"):
            flushes.append("storage")
        return Facts(
            model["id"],
            min(filter(None, (model["max_model_len"], info.get("max_req_input_len")))),
            info.get("version", ""),
            {key: value for key, value in info.items() if key not in UNSTABLE},
            page_tokens=None if is_router else info.get("page_size"),
            chunk_tokens=max(0, info.get("chunked_prefill_size") or 0) or None,
            mode="pd" if is_router else "normal",
            flushes=tuple(flushes),
            filler_tokens=info.get("max_total_num_tokens"),
        )

    @staticmethod
    def body(ask: Ask) -> dict[str, object]:
        return {
            "input_ids": list(ask.prompt),
            "sampling_params": {"temperature": 0, "max_new_tokens": ask.num_tokens, "ignore_eos": True},
            "return_logprob": True,
            "top_logprobs_num": TOP_K,
            "logprob_start_len": -1,  # any position would cap the hit there
            "extra_key": secrets.token_hex(8) if ask.is_cold else ask.salt,
            "stream": True,
        }

    async def generate(self, ask: Ask, reply: Reply) -> None:
        async for event in self.http.events("/generate", self.body(ask)):
            meta = event["meta_info"]
            reason = meta["finish_reason"] or {}
            if reason.get("type") == "abort":
                raise ServerError("http-error", "the server aborted the request")
            # An event has either all the tokens so far or only the new ones, and the new ones are last in both.
            if count := meta["completion_tokens"] - len(reply.tokens):
                for chosen, top in zip(
                    meta["output_token_logprobs"][-count:], meta["output_top_logprobs"][-count:], strict=True
                ):
                    reply.add(chosen[1], {token: logprob for logprob, token, _ in (chosen, *top)})
            reply.cached, reply.prompt_tokens = meta["cached_tokens"], meta["prompt_tokens"]
            reply.is_complete = bool(reason)
            if details := meta.get("cached_tokens_details"):
                reply.tiers = Hits(*(details.get(tier) or 0 for tier in ("device", "host", "storage")))

    async def flush(self, tier: Tier) -> None:
        await self.http.text("/hicache/storage-backend/clear" if tier == "storage" else "/flush_cache?timeout=30", {})
