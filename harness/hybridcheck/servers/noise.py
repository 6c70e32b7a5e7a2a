"""How far a server's logprobs move when nothing is wrong, from its cold runs alone."""

import asyncio
from dataclasses import dataclass

from hybridcheck.servers.replies import Ask, Difference, Prompt, Reply, difference
from hybridcheck.servers.server import Server

# A few dozen samples understate the worst of thousands. On llama-server healthy runs reach about twice the calibration.
MARGIN = 5
HIDDEN_NOISE = 4  # times what cold runs show, on a server that is known to have some
LEAST_TOLERANCE = 1e-4
MOST_NOISE = 0.5  # beyond this, a cache fault could not be told from the server's own drift
NUM_TOKENS = 16
MOST_TOKENS = 1200  # in a prompt and its output
PREFILLED = (1, 6, 11)


@dataclass
class Noise:
    """The largest distances seen between two cold runs of one prompt."""

    repeated: float = 0.0
    batched: float = 0.0
    prefilled: float = 0.0  # a position decoded in one run, and part of the prompt in the other
    is_understated: bool = False

    @property
    def level(self) -> float:
        return max(self.repeated, self.batched, self.prefilled) * (HIDDEN_NOISE if self.is_understated else 1)

    @property
    def is_stable(self) -> bool:
        return self.level <= MOST_NOISE

    @property
    def tolerance(self) -> float:
        return max(LEAST_TOLERANCE, MARGIN * self.level)

    def tolerance_beside(self, baseline: float) -> float:
        """Against another server. One that is far noisier than the baseline may be so because of the fault itself."""
        return max(baseline, self.tolerance) if self.level <= MARGIN * baseline else baseline

    def __str__(self) -> str:
        return (
            f"{self.repeated:.2g} repeated, {self.batched:.2g} batched, {self.prefilled:.2g} decoded against prefilled"
        )


async def calibrate(server: Server) -> Noise:
    facts = server.facts
    # Where the cache cannot be passed by, only a prompt shorter than a page is sure to be cold.
    most = MOST_TOKENS if facts.has_cold_runs else max(2 * NUM_TOKENS, facts.page_tokens or 0)
    longest = min(facts.context_tokens, most) - NUM_TOKENS - 1
    lengths = {share: max(2, int(longest * share)) for share in (0.03, 0.1, 0.3, 0.6, 1)}
    prompts = [server.alphabet.stream(f"noise {share}", 0, length) for share, length in lengths.items()]
    return await measure(server, prompts)


async def measure(server: Server, prompts: list[Prompt]) -> Noise:
    async def cold(prompt: Prompt, count: int = NUM_TOKENS) -> Reply:
        reply = await server.ask(Ask(prompt, count, is_cold=True))
        if reply.error:
            raise reply.error
        return reply

    def largest(differences: list[Difference]) -> float:
        return max((each.distance for each in differences), default=0.0)

    firsts = [await cold(prompt) for prompt in prompts]
    repeated = [difference(first, await cold(prompt)) for first, prompt in zip(firsts, prompts, strict=True)]
    batch = await asyncio.gather(*map(cold, prompts))
    prefilled = []
    for first, prompt in zip(firsts, prompts, strict=True):
        output = server.alphabet.output_of(first)
        if len(output) != NUM_TOKENS:
            continue
        for count in PREFILLED:
            reply = await cold(longer := (*prompt, *output[:count]), NUM_TOKENS - count)
            if reply.prompt_tokens in (None, len(longer)):
                prefilled.append(difference(first, reply, count))
    return Noise(
        largest(repeated),
        largest([*map(difference, firsts, batch)]),
        largest(prefilled),
        bool(server.facts.hidden_noise),
    )
