"""Plays a schedule on a server, with what it offers in place of each step."""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import Any

import msgspec
import xxhash

from hybridcheck.schedule.case import Action, Case, Step, Submit, segment_length
from hybridcheck.servers.replies import Ask, Prompt, Reply, ServerError
from hybridcheck.servers.server import Server
from hybridcheck_reference.events import Tier

FILLER_PROMPT_TOKENS = 2048


@dataclass
class Exchange:
    step: int
    ask: Ask
    namespace: str
    reply: Reply = field(default_factory=Reply)
    is_concurrent: bool = False
    follows_restore: bool = False
    was_cut: bool = False


def requests_hash(case: Case) -> str:
    requests = [(submit.id, submit.prompt, submit.max_new_tokens) for submit in case.submits().values()]
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(requests))


class Player:
    """Streams are named after the case too, and after `attempt`, so that no other run has left them in the cache."""

    def __init__(self, server: Server, case: Case, attempt: int) -> None:
        self.server, self.case = server, case
        self.exchanges: dict[str, Exchange] = {}
        self.errors: list[tuple[int, ServerError]] = []  # of steps other than requests
        self.fillers: list[Prompt] = []  # sent to evict
        self._nonce, self._salt = f"{requests_hash(case)} {attempt}", secrets.token_hex(8)
        self._tasks: dict[str, asyncio.Task[Reply]] = {}
        self._slot_files: dict[str, int] = {}
        self._has_restored = False

    async def play(self) -> None:
        try:
            for number, step in enumerate(self.case.steps, 1):
                try:
                    await self._take(number, step)
                except ServerError as error:
                    self.errors.append((number, await self.server.diagnose(error)))
                if self.server.is_broken:
                    break
            await self._drain()
        finally:
            for task in self._tasks.values():
                task.cancel()
        await self.server.api.find_tiers([exchange.reply for exchange in self.exchanges.values()])

    def whole_replies(self) -> dict[str, Reply]:
        """Of the requests that ran to their end, and always would."""
        exchanges = self.exchanges.items()
        return {name: each.reply for name, each in exchanges if each.reply.is_complete and not each.ask.will_be_cut}

    def follows_trouble(self, own: Exchange) -> bool:
        """After a refused flush or request, the cache does not hold what the case meant it to."""
        steps = [step for step, _ in self.errors] + [each.step for each in self.exchanges.values() if each.reply.error]
        return any(step < own.step for step in steps)

    async def _take(self, number: int, step: Step) -> None:
        match step:
            case Action(submit=Submit() as submit):
                await self._submit(number, submit)
            case Action(step=int(count)):
                await self._let_run(count)
            case Action(abort=str(name)) if self._tasks[name].cancel():
                self.exchanges[name].was_cut = True
            case Action(evict=str(tier)):
                await self._drain()
                await self._evict(tier)
            case Action(save_slot=str(name)) | Action(restore_slot=str(name)):
                await self._drain()
                slots = [exchange.reply.slot for exchange in self.exchanges.values() if exchange.reply.slot is not None]
                file = self._slot_files.setdefault(name, len(self._slot_files))
                await self.server.api.move_slot(
                    "save" if step.save_slot else "restore", slots[-1] if slots else 0, file
                )
                self._has_restored |= bool(step.restore_slot)
            case "drain":
                await self._drain()

    async def _submit(self, number: int, submit: Submit) -> None:
        prompt = await self._prompt(submit)
        will_be_cut = any(step != "drain" and step.abort == submit.id for step in self.case.steps)
        salt = xxhash.xxh3_128_hexdigest(f"{self._salt} {submit.namespace}".encode())  # vLLM refuses most text
        ask = Ask(prompt, submit.max_new_tokens, salt, will_be_cut=will_be_cut)
        exchange = Exchange(number, ask, submit.namespace, follows_restore=self._has_restored)
        for name, other in self.exchanges.items():
            if not self._tasks[name].done() and not other.was_cut:
                other.is_concurrent = exchange.is_concurrent = True
        self.exchanges[submit.id] = exchange
        self._tasks[submit.id] = asyncio.create_task(self.server.ask(exchange.ask, exchange.reply))

    async def _prompt(self, submit: Submit) -> Prompt:
        alphabet, prompt = self.server.alphabet, list[Any]()
        for segment in submit.prompt:
            count = segment_length(segment, self.case.submits())
            if isinstance(segment, tuple):
                part = alphabet.stream(f"{segment[0]} {self._nonce}", len(prompt), count)
            elif segment.stream:
                start = len(prompt) if segment.start is None else segment.start
                part = alphabet.stream(f"{segment.stream} {self._nonce}", start, count)
            elif segment.output:
                stand_in = alphabet.stream(f"{segment.output} {self._nonce}", len(prompt), count)
                part = await self._output(segment.output) or stand_in
            else:
                part = alphabet.spell([*(segment.tokens or ())]) if alphabet.words else segment.tokens or ()
            prompt += part
        return tuple(prompt)

    async def _output(self, name: str) -> Prompt:
        """Empty if the request may not have run to its end, or if its text would not come back as that many tokens."""
        if (exchange := self.exchanges[name]).ask.will_be_cut:
            return ()
        await asyncio.wait([self._tasks[name]])
        reply = exchange.reply
        if len(reply.tokens) != exchange.ask.num_tokens:
            return ()
        if not self.server.alphabet.words:
            return tuple(reply.tokens)
        word = self.server.alphabet.words[0]
        is_whole = await self.server.api.count_tokens("".join([word, *reply.texts, word])) == len(reply.texts) + 2
        return tuple(reply.texts) if is_whole else ()

    async def _let_run(self, count: int) -> None:
        """A scheduler step cannot be seen from outside, so this counts the newest request's tokens instead."""
        running = [name for name, task in self._tasks.items() if not (task.done() or self.exchanges[name].was_cut)]
        if not running:
            return
        exchange, task = self.exchanges[running[-1]], self._tasks[running[-1]]
        reply, goal = exchange.reply, len(exchange.reply.tokens) + count
        while self.server.api.streams(exchange.ask) and len(reply.tokens) < goal and not task.done():
            await reply.progress.wait()
            reply.progress.clear()

    async def _drain(self) -> None:
        for outcome in await asyncio.gather(*self._tasks.values(), return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    async def _evict(self, tier: Tier) -> None:
        server, facts = self.server, self.server.facts
        if server.may_flush and tier in facts.flushes:
            await server.flush(tier)
            return
        size = min(FILLER_PROMPT_TOKENS, facts.context_tokens - 8) if facts.filler_tokens else 64
        for _ in range((facts.filler_tokens or 0) * 5 // 4 // size + 1):
            prompts = [server.unrelated(size) for _ in range(facts.num_slots or 1)]
            self.fillers += prompts
            for reply in await asyncio.gather(*(server.ask(Ask(prompt, 1, self._salt)) for prompt in prompts)):
                if reply.error:
                    raise reply.error
