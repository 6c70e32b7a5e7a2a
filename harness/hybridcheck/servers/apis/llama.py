"""llama.cpp's llama-server."""

from pathlib import PurePath

from hybridcheck.servers.apis.base import TOP_K, Api, Facts
from hybridcheck.servers.replies import Ask, Reply, ServerError

SHARED_CONTEXT_NOISE = (
    "That is wider than usual, because flash attention rounds by where a request lies among slots that share a "
    "context, which cold runs do not show. With -np 1 the check is tighter."
)


class LlamaServer(Api):
    name, title, owner = "llama-server", "llama-server", "llamacpp"

    async def facts(self) -> Facts:
        properties, model = await self.http.call("/props"), await self.model_card()
        context, num_slots = properties["default_generation_settings"]["n_ctx"], properties["total_slots"]
        return Facts(
            PurePath(model["id"]).name,
            context // num_slots,  # slots may share one context, and a request that finds it full fails
            properties.get("build_info", ""),
            {"n_ctx": context, "total_slots": num_slots},
            model["meta"]["n_vocab"],
            page_tokens=1,
            filler_tokens=0,  # an unrelated prompt takes the slot, and what was there goes to the host
            num_slots=num_slots,
            hidden_noise=SHARED_CONTEXT_NOISE if num_slots > 1 else "",
        )

    async def generate(self, ask: Ask, reply: Reply) -> None:
        body = {
            "prompt": ask.prompt,
            "n_predict": ask.num_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "n_probs": TOP_K,
            "return_tokens": True,
            "cache_prompt": not ask.is_cold,
            "stream": True,
        }
        async for event in self.http.events("/completion", body):
            if event["stop"]:
                # `tokens_cached` is not the hit, but the slot's size afterwards.
                reply.cached, reply.slot, reply.is_complete = event["timings"]["cache_n"], event["id_slot"], True
                reply.num_unsent = event["tokens_predicted"] - len(reply.tokens)
                continue
            for step in event.get("completion_probabilities", ()):
                reply.add(step["id"], {entry["id"]: entry["logprob"] for entry in (step, *step["top_logprobs"])})

    async def can_save_slots(self) -> bool:
        try:
            await self.move_slot("save", 0, 0)
        except ServerError as error:
            if not error.status:
                raise
            return False
        return True

    async def move_slot(self, action: str, slot: int, number: int) -> None:
        await self.http.call(f"/slots/{slot}?action={action}", {"filename": f"hybridcheck-{number}.bin"})
