"""SGLang's native API, on a server or on the router of a PD pair."""

import secrets

from hybridcheck.servers.apis.base import TOP_K, Api, Facts
from hybridcheck.servers.http import stream_error
from hybridcheck.servers.replies import Ask, Reply
from hybridcheck_reference.events import Hits, Tier

UNSTABLE = ("internal_states", "startup_time", "random_seed", "launch_command", "version")


class SGLang(Api):
    name, title, owner, has_salt = "sglang", "SGLang", "sglang", True

    async def facts(self) -> Facts:
        model = await self.model_card()
        info = await self.http.get_if_there("/server_info") or await self.http.call("/get_server_info")
        is_pd = "decode" in info or info.get("disaggregation_mode", "null") != "null"
        if "router_manager" in info:  # sglang-router, which says nothing of its workers but their roles
            workers = (await self.http.get_if_there("/workers") or {}).get("workers", ())
            is_pd = any(worker["worker_type"] == "decode" for worker in workers)
            # Its flush reaches every worker, and empties a host tier too if there is one.
            return Facts(model["id"], 0, mode="pd" if is_pd else "normal", flushes=("device",))
        has_host = info.get("enable_hierarchical_cache")
        # One flush empties the device and the host, so only filler can move a prefix from one to the other.
        flushes: list[Tier] = ["host"] if has_host else ["device"]
        if info.get("hicache_storage_backend"):
            flushes.append("storage")
        return Facts(
            model["id"],
            min(filter(None, (model.get("max_model_len"), info.get("max_req_input_len"))), default=0),
            info.get("version", ""),
            {key: value for key, value in info.items() if key not in UNSTABLE},
            # With pages of one token, a recurrent model's hits still fall on its checkpoints, so they are measured.
            page_tokens=None if is_pd or info.get("page_size") == 1 else info.get("page_size"),
            chunk_tokens=max(0, info.get("chunked_prefill_size") or 0) or None,
            mode="pd" if is_pd else "normal",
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
                raise stream_error(reason.get("status_code"), f"the request was aborted: {reason.get('message')}")
            # The lists have only the new tokens, or else all so far and perhaps some that the count lacks as yet.
            chosen, tops = meta.get("output_token_logprobs", []), meta.get("output_top_logprobs", [])
            count = meta["completion_tokens"]
            new = slice(len(reply.tokens), count) if len(chosen) >= count else slice(count - len(reply.tokens))
            for own, top in zip(chosen[new], tops[new], strict=True):
                reply.add(own[1], {token: logprob for logprob, token, _ in (own, *top)})
            reply.cached, reply.prompt_tokens = meta["cached_tokens"], meta["prompt_tokens"]
            reply.is_complete = bool(reason)
            if details := meta.get("cached_tokens_details"):
                reply.tiers = Hits(*(details.get(tier) or 0 for tier in ("device", "host", "storage")))

    async def flush(self, tier: Tier) -> None:
        await self.http.text("/hicache/storage-backend/clear" if tier == "storage" else "/flush_cache?timeout=30", {})
