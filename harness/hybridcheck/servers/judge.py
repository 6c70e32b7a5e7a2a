"""Holds each request of a run to a cold run of its prompt, and its hit to what can be expected."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from operator import eq

import numpy as np

from hybridcheck.checks.tokens import side_by_side
from hybridcheck.core.findings import Finding, first_of_each
from hybridcheck.schedule.case import Case, Expect
from hybridcheck.servers.noise import Noise, measure
from hybridcheck.servers.player import Exchange, Player
from hybridcheck.servers.replies import Ask, Prompt, Reply, ServerError
from hybridcheck.servers.verdicts import OUTCOMES, agreement, disagreement, error_finding
from hybridcheck.subjects.results import Answer, Result
from hybridcheck_reference.events import Hits
from hybridcheck_reference.model import Model

COMPARED = ("identical", "within noise", "near-tie", "diverged", "path not exercised")  # with a cold run
TIER_PATHS = {"device hit": "device", "host restore": "host", "disk restore": "storage"}


class Judge:
    """Cold runs come after the schedule, because on some servers they leave their prompt in the cache."""

    def __init__(self, player: Player, case: Case, noise: Noise) -> None:
        self.player, self.server, self.noise = player, player.server, noise
        self.result = Result(case=case, model="real", mode=self.server.facts.mode, answers=[])
        self._colds: dict[Prompt, Reply] = {}

    async def judge(self) -> Result:
        result, exchanges = self.result, self.player.exchanges
        for step, error in self.player.errors:
            self._note(f"step {step}", step, error)
        for name, exchange in exchanges.items():
            reply = exchange.reply
            hits = reply.tiers or Hits(reply.cached)
            result.answers.append(
                Answer(name, reply.tokens, hits, len(exchange.ask.prompt), bool(reply.tiers or not reply.cached))
            )
            if outcome := await self._outcome(name, exchange):
                result.outcomes[outcome] += 1
                result.examined["tokens"] += len(reply.tokens) if outcome in COMPARED else 0
            self._count_paths(exchange)
            if reply.is_complete and not exchange.ask.will_be_cut:
                self._check_hit(name, exchange, result.case.submits()[name].expect)
        result.findings = first_of_each(result.findings)
        return result

    async def _outcome(self, name: str, exchange: Exchange) -> str | None:
        reply = exchange.reply
        if reply.error:
            return await self._failed(name, exchange, reply.error)
        if not reply.tokens or self.server.is_broken:
            return None
        if self.server.witness and not self.server.alphabet.words:
            return self._against_reference(name, exchange, self.server.witness)
        if not self.noise.is_stable:
            return "cold runs unstable"
        if (cold := await self._reference(exchange)).error:
            return self._note(f"the cold run of request {name}", exchange.step, cold.error)
        if cold.cached and not reply.cached and not exchange.ask.will_be_cut:  # then it is the other way round
            exchange, cold = replace(exchange, reply=cold), reply
            name, reply = f"{name}, sent again,", exchange.reply
        outcome: str = agreement(cold, reply, self.noise.tolerance)
        if outcome == "diverged":
            return await self._second_look(name, exchange, cold)
        if outcome == "near-tie":
            if not self.server.options.passes_near_ties:
                flip = disagreement(name, exchange.step, "its cold run", cold, reply, self.noise.tolerance, "").message
                self.result.doubts.append(f"{flip}, which is no fault of the cache; --near-ties-pass lets that pass")
            return outcome
        if reply.cached and cold.cached:
            return "no cold run to compare"
        self.result.paths["hit against a cold run"] += reply.cached > 0
        is_missed = (
            not reply.cached
            and reply.is_complete
            and self._shared(exchange, is_sure=True) > 2 * (self.server.facts.page_tokens or 1)
        )
        return "path not exercised" if is_missed else outcome

    def _against_reference(self, name: str, exchange: Exchange, witness: Model) -> str:
        reply = exchange.reply
        expected = witness.generate(np.array(exchange.ask.prompt, np.int64), len(reply.tokens), reply.tokens)
        self.result.paths["hit against a cold run"] += reply.cached > 0  # the reference has no cache at all
        if expected == reply.tokens:
            return "identical"
        index = _common_length(expected, reply.tokens)
        message = f"request {name} diverges from the reference at output token {index}"
        details = (
            *side_by_side("reference", expected, reply.tokens, index),
            f"The server reports a hit of {reply.cached} tokens.",
        )
        self.result.findings.append(Finding("token", "token.reference", message, exchange.step, details))
        return "diverged"

    async def _second_look(self, name: str, exchange: Exchange, cold: Reply) -> str:
        """Before the cache is blamed, the cold run must repeat, and this very prompt must not be a noisy one."""
        reply, tolerance = exchange.reply, self.noise.tolerance
        again = await self._cold(exchange) if self.server.facts.has_cold_runs else cold
        if not again.error and agreement(cold, again, tolerance) == "diverged":
            self.result.findings.append(
                disagreement(name, exchange.step, "another cold run", again, cold, tolerance, "cold-runs-unstable")
            )
            return "cold runs unstable"
        if self.server.facts.has_cold_runs and len(exchange.ask.prompt) + 32 < self.server.facts.context_tokens:
            try:
                own = await measure(self.server, [exchange.ask.prompt])
            except ServerError as error:
                return self._note(f"a cold run of request {name}", exchange.step, error)
            if own.is_stable and agreement(cold, reply, own.tolerance) in ("identical", "within noise"):
                return "within noise"
        may_have_hit = reply.cached if reply.is_hit_known else self._shared(exchange, is_sure=False)
        cause = "no-hit" if not may_have_hit else "slot-restore" if exchange.follows_restore else "hit"
        self.result.findings.append(
            disagreement(name, exchange.step, "its cold run", cold, reply, tolerance, f"diverged.{cause}")
        )
        return "diverged"

    async def _failed(self, name: str, exchange: Exchange, error: ServerError) -> str:
        if error.status and error.trouble == "http-error":
            cold = await self._cold(exchange)
            if cold.error and cold.error.status == error.status and self.server.facts.has_cold_runs:
                self.result.doubts.append(f"request {name} fails even when it is cold: {error}")
                return "refused"
        return self._note(f"request {name}", exchange.step, error)

    def _note(self, subject: str, step: int, error: ServerError) -> str:
        if error.trouble == "refused":
            self.result.doubts.append(f"{subject} was refused: {error}")
        else:
            self.result.findings.append(error_finding(subject, step, error))
        return OUTCOMES.get(error.trouble, "failed")

    async def _reference(self, exchange: Exchange) -> Reply:
        """Where no run can be made cold, another request with this prompt that had no hit will do."""
        prompt, count = exchange.ask.prompt, exchange.ask.num_tokens
        if not self.server.facts.has_cold_runs:
            for other in self.player.exchanges.values():
                is_cold = other.reply.is_complete and not other.reply.cached and not other.ask.will_be_cut
                if other is not exchange and other.ask.prompt == prompt and is_cold:
                    return other.reply
        if prompt not in self._colds or len(self._colds[prompt].tokens) < count:
            self._colds[prompt] = await self._cold(exchange)
        return self._colds[prompt]

    async def _cold(self, exchange: Exchange) -> Reply:
        return await self.server.ask(Ask(exchange.ask.prompt, exchange.ask.num_tokens, is_cold=True))

    def _shared(self, own: Exchange, is_sure: bool) -> int:
        """The longest prefix in common with what another request computed: surely before it, or possibly."""
        longest = 0
        if not is_sure and not self.server.api.has_salt:  # a filler is random, and may begin as this prompt does
            longest = max((_common_length(own.ask.prompt, filler) for filler in self.player.fillers), default=0)
        for other in self.player.exchanges.values():
            if is_sure:
                is_before = other.step < own.step and other.reply.is_complete and not own.is_concurrent
            else:
                is_before = other.step < own.step or own.is_concurrent
            if other is not own and other.namespace == own.namespace and is_before:
                output = self.server.alphabet.output_of(other.reply)
                common = _common_length(own.ask.prompt, (*other.ask.prompt, *output))
                num_unseen = other.ask.num_tokens if other.was_cut and not is_sure else 0  # decoded after we hung up
                longest = max(longest, common + num_unseen)
        return longest

    def _check_hit(self, name: str, exchange: Exchange, expect: Expect | None) -> None:
        reply, step = exchange.reply, exchange.step
        if reply.cached > (limit := self._shared(exchange, is_sure=False)):
            if self.server.is_isolated:
                message = f"request {name} has a hit of {reply.cached} tokens, but only {limit} were ever computed"
                self.result.findings.append(Finding("hit", "hit.undue", message, step))
            elif expect:
                self.result.doubts.append(
                    f"the server already had request {name}'s prompt; restart it, or use --launch"
                )
            self.result.met_old_prompts = True
        if not expect or self.result.met_old_prompts or self.player.follows_trouble(exchange):
            return
        wanted = {tier: count for tier in ("device", "host", "storage") if (count := getattr(expect, tier)) is not None}
        self.result.examined["hits_owed"] += any(wanted.values())
        if reply.tiers or not reply.cached:
            unmet = [(tier, count, getattr(reply.tiers or Hits(), tier)) for tier, count in wanted.items()]
        elif len(wanted) == 3 or reply.cached <= sum(wanted.values()):
            unmet = [("all tiers", sum(wanted.values()), reply.cached)]
        else:
            self.result.doubts.append(
                f"request {name} expects hits by tier, and the server gives only a total; for LightLLM, pass --log"
            )
            return
        for tier, count, reused in unmet:
            if count != reused:
                message = f"request {name} reused {reused} tokens from {tier}, and the case expects {count}"
                self.result.findings.append(Finding("hit", f"hit.expect.{tier.split()[0]}", message, step))

    def _count_paths(self, exchange: Exchange) -> None:
        reply, paths = exchange.reply, self.result.paths
        paths["cold"] += reply.is_complete and not reply.cached
        paths["cache hit"] += reply.cached > 0
        paths["slot restore"] += reply.cached > 0 and exchange.follows_restore
        paths["concurrency"] += exchange.is_concurrent
        paths["abort"] += exchange.was_cut
        for path, tier in TIER_PATHS.items():
            paths[path] += getattr(reply.tiers, tier, 0) > 0


def _common_length(one: Iterable[object], other: Iterable[object]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))
