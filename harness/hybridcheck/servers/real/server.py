"""A checkout's own server, started for one config."""

import asyncio
from collections.abc import Callable

from hybridcheck.schedule.case import Mode
from hybridcheck.servers import apis
from hybridcheck.servers.alphabet import Alphabet
from hybridcheck.servers.apis.base import Facts
from hybridcheck.servers.http import Http
from hybridcheck.servers.launch import Launch
from hybridcheck.servers.options import ServerOptions
from hybridcheck.servers.real.checkout import Checkout
from hybridcheck.servers.real.checkpoint import word_of
from hybridcheck.servers.replies import Ask, Reply, ServerError
from hybridcheck.servers.server import Server
from hybridcheck_reference.config import LinearFullConfig
from hybridcheck_reference.weights import VOCAB_SIZE

POLL_SECONDS = 0.1
PATIENCE_SECONDS, REST_SECONDS = 600, 120  # for a request, and for an idle server to say so. Neither gives a finding


class WatchedLaunch(Launch):
    """A server that has lost a thread or one of its processes may only hang."""

    grace_seconds = 0  # its janitors remove what it leaves
    starts_all_at_once = True  # the master is up long before the nodes look for it

    def __init__(self, checkout: Checkout, config: LinearFullConfig, mode: Mode, show: Callable[[str], None]) -> None:
        super().__init__(checkout.deployment(config, mode), show)
        self._checkout = checkout

    async def start(self) -> str:
        """What it caught and logged as it started says nothing of what follows."""
        self.stop()
        self._checkout.forget_errors()
        url = await super().start()
        self._checkout.forget_errors()
        return url

    def death(self) -> ServerError | None:
        fatal = next((error for error in self._checkout.errors() if error.is_fatal), None)
        return ServerError("server-died", f"it raised {fatal.name}") if fatal else super().death()

    def stop(self) -> None:
        super().stop()
        self._checkout.await_janitors()


class WatchedServer(Server):
    launch: WatchedLaunch

    def __init__(self, checkout: Checkout, config: LinearFullConfig, mode: Mode, show: Callable[[str], None]) -> None:
        self.checkout, options = checkout, ServerOptions(checkout.engine.name, mode, PATIENCE_SECONDS)
        super().__init__(WatchedLaunch(checkout, config, mode, show), options, show)

    async def is_alive(self) -> bool:
        return not self.launch.death()

    async def ask(self, ask: Ask, reply: Reply | None = None) -> Reply:
        """It would never be answered if the server died meanwhile."""
        asking = asyncio.create_task(super().ask(ask, reply := reply or Reply()))
        try:
            while not asking.done():
                await asyncio.wait([asking], timeout=POLL_SECONDS)
                if not asking.done() and (death := self.launch.death()):
                    self.is_broken, reply.error = True, death
                    reply.progress.set()
                    return reply
            return asking.result()
        finally:
            asking.cancel()

    async def rest(self) -> None:
        """A request may enter the caches only some steps after its answer has left."""
        if not (load := self.checkout.engine.load):
            return
        for name in (name for name in self.launch.logs if name != "master"):
            http = Http(self.launch.url_of(name), PATIENCE_SECONDS)
            try:
                async with asyncio.timeout(REST_SECONDS):
                    while (await http.call(load[0]))[load[1]]:
                        if death := self.launch.death():
                            raise death
                        await asyncio.sleep(POLL_SECONDS)
            except TimeoutError:
                raise ServerError("hung", f"{name} still has a load after {REST_SECONDS} s") from None
            finally:
                await http.close()


class RealServer(WatchedServer):
    """We have chosen its model and its options, so nothing of it is measured."""

    def __init__(self, checkout: Checkout, config: LinearFullConfig, mode: Mode, show: Callable[[str], None]) -> None:
        self.facts = Facts("the reference's Qwen3.5", config.max_request_tokens, mode=mode, vocab_size=VOCAB_SIZE)
        words = Alphabet(words=tuple(map(word_of, range(VOCAB_SIZE))))
        self.alphabet, self.witness = words if checkout.engine.takes_text else Alphabet.of_ids(VOCAB_SIZE), None
        super().__init__(checkout, config, mode, show)

    @property
    def is_isolated(self) -> bool:
        return True

    async def _meet(self) -> None:
        self._http = Http(await self.launch.start(), PATIENCE_SECONDS)
        self.api = apis.named(self.checkout.engine.name)(self._http, [*self.launch.logs.values()])
