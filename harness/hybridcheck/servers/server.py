"""One server: reaching or starting it, learning what it is, and asking it things."""

import asyncio
import math
import re
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from hybridcheck.core.errors import KEY_VARIABLE, TargetGone, UsageError, redact
from hybridcheck.core.signals import TERMINATIONS, on_stop
from hybridcheck.servers import apis
from hybridcheck.servers.alphabet import WORDS, Alphabet
from hybridcheck.servers.apis.base import Facts
from hybridcheck.servers.http import Http
from hybridcheck.servers.launch import Launch
from hybridcheck.servers.options import ServerOptions
from hybridcheck.servers.replies import Ask, Prompt, Reply, ServerError
from hybridcheck.servers.witness import served_witness
from hybridcheck_reference.events import Tier
from hybridcheck_reference.weights import VOCAB_SIZE

T = TypeVar("T")
QUICK_START_SECONDS = 3  # a server that starts faster than this is started anew for every run
MAX_FILLER_TOKENS = 1 << 18
ASSUMED_CONTEXT_TOKENS = 2048
FLUSH_TRIES, FLUSH_PAUSE_SECONDS = 50, 0.1
SECRET = re.compile(r"api.?key|secret|password|auth|credential|(hf|access|admin).?token|extra_config", re.IGNORECASE)
MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError)


class Server:
    """Close it after use."""

    def __init__(self, place: Launch | str, options: ServerOptions, show: Callable[[str], None]) -> None:
        """`place` is what starts it, or its URL."""
        self.options, self.show = options, show
        self.api_type = apis.named(options.api) if options.api else None
        for path in options.logs:
            if not path.is_file():
                raise UsageError(f"--log {path} is not a file; name the log that the server is writing")
        self.launch = place if isinstance(place, Launch) else None
        self.may_flush = options.may_flush or self.launch is not None
        self.is_clean = self.launch is not None  # whether it has served nothing yet
        self.is_broken = False
        self.notes: list[str] = []  # for the report
        self._name, self._runner = str(place), asyncio.Runner()
        self._http: Http | None = None
        try:
            self.run(self._meet())
        except BaseException:
            self.close()
            raise

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """A signal cancels the work, as asyncio has Ctrl-C do. An exception from its handler would tear a task."""
        loop, is_terminated = self._runner.get_loop(), False

        def cancel_all() -> None:
            for task in asyncio.all_tasks(loop):
                task.cancel()

        def terminate(_: int) -> None:
            nonlocal is_terminated
            is_terminated = True
            loop.call_soon_threadsafe(cancel_all)

        try:
            with on_stop(terminate, TERMINATIONS):
                return self._runner.run(work)
        finally:
            if is_terminated:
                raise KeyboardInterrupt from None

    @property
    def description(self) -> str:
        where = "started here" if self.launch else f"at {self.api.http.url}"
        model = "the witness" if self.witness else self.facts.model
        return f"{' '.join(filter(None, (self.api.title, self.facts.version)))} with {model}, {where}"

    @property
    def is_isolated(self) -> bool:
        """Whether a run meets nothing of earlier ones."""
        return self.api.has_salt or (self.launch is not None and self.launch.start_seconds < QUICK_START_SECONDS)

    def can_evict(self, tier: str) -> bool:
        can_fill = self.facts.filler_tokens is not None and self.facts.filler_tokens <= MAX_FILLER_TOKENS
        return (self.may_flush and tier in self.facts.flushes) or (tier == "device" and can_fill)

    async def prepare(self) -> None:
        """For the next run. Only a server that was started here is ever restarted."""
        if self.launch and (self.is_broken or (self.is_isolated and not self.api.has_salt and not self.is_clean)):
            try:
                await self._connect()
            except UsageError as error:
                raise TargetGone(f"the server did not start again ({error})") from None
        elif self.is_broken and not await self.is_alive():
            raise TargetGone("the server no longer answers; with --launch it would have been restarted")
        self.is_broken = False

    async def ask(self, ask: Ask, reply: Reply | None = None) -> Reply:
        """Trouble goes in the reply."""
        reply, self.is_clean = reply or Reply(), False
        try:
            try:
                await self.api.generate(ask, reply)
            except MALFORMED as error:
                raise _bad_reply(error) from None
            if not reply.is_complete or len(reply.tokens) + reply.num_unsent != ask.num_tokens:
                raise ServerError("stream-cut", f"the reply ended after {len(reply.tokens)} of {ask.num_tokens} tokens")
        except ServerError as error:
            reply.is_complete, reply.error = False, await self.diagnose(error)
        finally:
            reply.progress.set()
        return reply

    async def flush(self, tier: Tier) -> None:
        """A server refuses while a copy or a disconnected request still holds memory, which soon passes."""
        for _ in range(FLUSH_TRIES - 1):
            try:
                return await self.api.flush(tier)
            except ServerError as error:
                if error.trouble != "refused" or error.status in (401, 403, 404):
                    raise
            await asyncio.sleep(FLUSH_PAUSE_SECONDS)
        return await self.api.flush(tier)

    async def diagnose(self, error: ServerError) -> ServerError:
        """A request that fails is often just the first to notice a death."""
        if error.trouble == "refused":
            return error
        is_alive = error.trouble == "hung" or await self.is_alive()
        self.is_broken = self.is_broken or error.trouble == "hung" or not is_alive
        if self.launch and not is_alive:
            await asyncio.sleep(0.2)  # a process closes its sockets before it can be waited for
        if self.launch and (death := self.launch.death()):
            self.is_broken = True
            return death
        return error if is_alive else ServerError("server-died", f"the server has stopped answering ({error})")

    async def is_alive(self) -> bool:
        try:
            await self.api.http.text("/health")
        except ServerError as error:
            return error.trouble == "refused" and error.status != 503
        return True

    def unrelated(self, count: int) -> Prompt:
        return self.alphabet.stream(secrets.token_hex(8), 0, count)

    async def words(self) -> Alphabet:
        """Those that are one token each, alone and in a row."""
        candidates = [f" {word}" for word in WORDS.split()]
        words = tuple([word for word in candidates if await self._guarded(self.api.count_tokens(word * 2)) == 2])
        if len(words) < 16 or await self._guarded(self.api.count_tokens("".join(words))) != len(words):
            raise UsageError(
                f"no text was found that {self.api.title} turns into known tokens; "
                "text needs LightLLM and a tokenizer with English words"
            )
        return Alphabet(words=words)

    def close(self) -> None:
        try:
            if self._http:
                with suppress(asyncio.CancelledError):  # by a SIGTERM that came just as the last work ended
                    self.run(self._http.close())
            self._runner.close()
        finally:
            if self.launch:
                self.launch.stop()

    async def _connect(self) -> Facts:
        if self._http:
            await self._http.close()
        self._http = Http(await self.launch.start() if self.launch else self._name, self.options.timeout_seconds)
        if not self.api_type:
            stated = self.launch and self.launch.deployment.api
            self.api_type = apis.named(stated) if stated else await self._guarded(apis.detect(self._http))
        own_logs = self.launch.logs.values() if self.launch else ()
        self.api = self.api_type(self._http, [*own_logs, *self.options.logs])
        self.is_clean = self.launch is not None
        return await self._guarded(self.api.facts())

    async def _meet(self) -> None:
        self.facts = facts = await self._connect()
        facts.mode = self.options.mode or (self.launch and self.launch.deployment.mode) or facts.mode
        stated = self.options.context_tokens or (self.launch.deployment.context_tokens if self.launch else None)
        if not (stated or facts.context_tokens):
            fix = "--context-tokens gives it"
            self.notes.append(
                f"The server does not say its context length, so {ASSUMED_CONTEXT_TOKENS} is taken; {fix}."
            )
        facts.context_tokens = min(filter(None, (stated, facts.context_tokens)), default=ASSUMED_CONTEXT_TOKENS)
        try:
            self.witness = served_witness(facts.model)
        except MALFORMED:
            raise UsageError("the server's witness is another release's; start it with this one's `serve`") from None
        if self.witness:
            facts.vocab_size = VOCAB_SIZE
        facts.model, facts.version = redact(facts.model), redact(facts.version)
        facts.options = {key: redact(str(value)) for key, value in facts.options.items() if not SECRET.search(key)}
        if facts.takes_only_text or self.options.uses_text:
            self.alphabet = await self.words()
        else:
            # Asking for an ID beyond the vocabulary can end a server, so the bound is the highest that it has named.
            reply = await self._probe(Ask(tuple(range(20, 28)), 16, "probe"))
            facts.vocab_size = facts.vocab_size or max(token for step in reply.logprobs for token in step) + 1
            self.alphabet = Alphabet.of_ids(max(32, facts.vocab_size))
        facts.page_tokens = facts.page_tokens or await self._measure_page()
        self.can_save_slots = self.may_flush and await self._guarded(self.api.can_save_slots())

    async def _measure_page(self) -> int:
        """The largest number that divides the hits of prompts that are sent twice, at lengths with no pattern."""
        self.show("measuring the hit granularity")
        longest, page = min(self.facts.context_tokens - 8, 4200), 0
        for share in (1, 0.83, 0.61, 0.47, 0.29, 0.17):
            ask = Ask(self.unrelated(int(longest * share)), 1, "probe")
            await self._probe(ask)
            page = math.gcd(page, (await self._probe(ask)).cached)
        return page or 1

    async def _probe(self, ask: Ask) -> Reply:
        if (reply := await self.ask(ask)).error:
            raise _unusable(reply.error)
        return reply

    async def _guarded(self, work: Awaitable[T]) -> T:
        try:
            return await work
        except ServerError as error:
            raise _unusable(error) from None
        except MALFORMED as error:
            raise _unusable(_bad_reply(error)) from None


def _bad_reply(error: Exception) -> ServerError:
    return ServerError("bad-reply", redact(f"a reply is not as its API describes ({error!r:.200})"))


def _unusable(error: ServerError) -> UsageError:
    is_locked = error.status in (401, 403)
    fix = f"set {KEY_VARIABLE} to its key" if is_locked else "check the address, --api and the server's log"
    return UsageError(f"the server cannot be used: {error}; {fix}")
