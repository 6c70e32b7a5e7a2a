"""A server's golden: what it answered to some cases, and which server that was."""

from pathlib import Path

from msgspec import Struct

from hybridcheck.documents import load_file
from hybridcheck.errors import UsageError
from hybridcheck.servers.alphabet import Alphabet
from hybridcheck.servers.player import Player
from hybridcheck.servers.replies import Reply
from hybridcheck.servers.server import Server

FORMAT = 1
DEFAULT_PATH = Path("server-golden.json")
TOP_KEPT = 5
OPTIONS_SHOWN = 8


class Recorded(Struct, forbid_unknown_fields=True):
    tokens: list[int]
    logprobs: list[list[tuple[int, float]]]
    hit: int | None  # None if it depended on timing or on what the server had seen before

    def reply(self) -> Reply:
        return Reply(self.tokens, [dict(step) for step in self.logprobs], cached=self.hit or 0)


class Origin(Struct, forbid_unknown_fields=True):
    api: str
    model: str
    version: str
    mode: str
    options: dict[str, str]


class ServerGolden(Struct, forbid_unknown_fields=True):
    format: int
    server: Origin
    alphabet: Alphabet
    tolerance: float
    cases: dict[str, dict[str, Recorded]]  # by the case's name and the hash of its requests


def origin_of(server: Server) -> Origin:
    facts = server.facts
    return Origin(server.api.name, facts.model, facts.version, facts.mode, dict(sorted(facts.options.items())))


def record(player: Player, met_old_prompts: bool) -> dict[str, Recorded]:
    """Of the requests that always run to their end."""
    exchanges = player.exchanges
    is_steady = not met_old_prompts and not any(
        each.is_concurrent or each.ask.will_be_cut for each in exchanges.values()
    )
    return {
        name: Recorded(
            exchange.reply.tokens,
            [
                sorted(((token, round(value, 6)) for token, value in step.items()), key=lambda pair: -pair[1])[
                    :TOP_KEPT
                ]
                for step in exchange.reply.logprobs
            ],
            exchange.reply.cached if is_steady else None,
        )
        for name, exchange in exchanges.items()
        if exchange.reply.is_complete and not exchange.ask.will_be_cut
    }


def adopt(path: Path, server: Server) -> tuple[ServerGolden, list[str]]:
    """Makes the server speak as the golden's did. Also returns how the two servers differ."""
    golden, now = load_file(path, ServerGolden, FORMAT), origin_of(server)
    then = golden.server
    if Path(then.model).name != Path(now.model).name:
        raise UsageError(f"{path} was recorded with {then.model}, and this server has {now.model}; record one for it")
    if server.facts.takes_only_text and not golden.alphabet.words:
        raise UsageError(f"{path} was recorded with token IDs, and this server takes only text; record it with --text")
    if golden.alphabet.words and not server.alphabet.words:
        server.run(server.words())
    server.alphabet = golden.alphabet
    before, after = ({"version": each.version, "mode": each.mode, **each.options} for each in (then, now))
    changes = [
        f"{key} {before[key]} -> {after[key]}"
        for key in before
        if before[key] != after.get(key, before[key]) and "port" not in key
    ]
    notes = [
        f"Since {path} was recorded: {', '.join(changes[:OPTIONS_SHOWN])}{', ...' * (len(changes) > OPTIONS_SHOWN)}."
    ]
    return golden, notes * bool(changes)
