"""Plays a case with the reference's own prompts, and holds each token and its logprob to the reference."""

import numpy as np

from hybridcheck.checks.oracle import Oracle
from hybridcheck.checks.tokens import side_by_side
from hybridcheck.core.findings import Finding, harm_to
from hybridcheck.schedule.case import Submit
from hybridcheck.servers.judge import Judge
from hybridcheck.servers.noise import Noise
from hybridcheck.servers.player import Exchange, Player
from hybridcheck.servers.real.checkpoint import word_of
from hybridcheck.servers.real.server import RealServer
from hybridcheck.servers.replies import Prompt

# Of a logprob, with float16 weights and activations. docs/checks.md gives the measurement behind it.
FLOAT16_BOUND = 0.04


class RealPlayer(Player):
    server: RealServer

    def __init__(self, server: RealServer, oracle: Oracle) -> None:
        super().__init__(server, oracle.case, 0)
        self.oracle = oracle

    async def _prompt(self, submit: Submit) -> Prompt:
        tokens = self.oracle.requests[submit.id].prompt.tolist()
        return tuple(map(word_of, tokens)) if self.server.alphabet.words else tuple(tokens)

    async def _drain(self) -> None:
        await super()._drain()
        if not self.server.is_broken:
            await self.server.rest()


class RealJudge(Judge):
    def __init__(self, player: RealPlayer) -> None:
        super().__init__(player, player.case, Noise())
        self._oracle, self.worst_error, self.num_near_ties = player.oracle, 0.0, 0

    async def _outcome(self, name: str, exchange: Exchange) -> str | None:
        if exchange.reply.tokens and (divergence := self._divergence(name, exchange)):
            return divergence
        if exchange.reply.error:
            return self._note(f"request {name}", exchange.step, exchange.reply.error)
        return "within noise" if exchange.reply.tokens else None

    def _divergence(self, name: str, exchange: Exchange) -> str | None:
        model, first, tokens = self._oracle.model, len(exchange.ask.prompt), exchange.reply.tokens
        logits = model.logits(self._oracle.run(name, tokens).final[first - 1 : -1])[:, 0]
        expected, logprobs = logits.argmax(1).tolist(), logits - np.logaddexp.reduce(logits, 1, keepdims=True)
        for index, token in enumerate(tokens):
            lead = logprobs[index, expected[index]] - logprobs[index, token]
            given, own = exchange.reply.logprobs[index][token], logprobs[index, token]
            if lead > 2 * FLOAT16_BOUND:
                details = side_by_side("reference", expected[: index + 1], tokens, index)
                details += (f"The reference's token leads by {lead:.2g}, so this is not a near-tie.",)
                message = f"request {name} diverges at output token {index} (position {first + index})"
                return self._diverged(name, exchange, Finding("token", "token.reference", message, 0, details))
            if not abs(given - own) <= FLOAT16_BOUND:  # a NaN is not within it
                message = f"request {name} has the right output token {index}, with a wrong logprob"
                details = (
                    f"The reference has {own:.3f} and the server {given:.3f}, and the bound is {FLOAT16_BOUND}.",
                )
                return self._diverged(name, exchange, Finding("state", "state.logprob", message, 0, details))
            self.worst_error = max(self.worst_error, abs(given - own))
            if token != expected[index]:
                self.num_near_ties += 1
                self.result.tainted.add(name)  # so that it is not held to the golden
        return None

    def _diverged(self, name: str, exchange: Exchange, finding: Finding) -> str:
        details = (*finding.details, f"The server reports a hit of {exchange.reply.cached} tokens.")
        own = Finding(finding.kind, finding.signature, finding.message, exchange.step, details, harm_to(name))
        self.result.findings.append(own)
        self.result.tainted.add(name)
        return "diverged"
