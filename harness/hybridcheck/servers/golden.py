"""A server's golden: what it answered to some cases, and which server that was."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from hybridcheck.core.documents import MAX_RECORDED_BYTES, write_atomically
from hybridcheck.core.errors import UsageError
from hybridcheck.schedule.case import Length, Mode
from hybridcheck.servers.alphabet import Alphabet
from hybridcheck.servers.noise import MARGIN, MOST_NOISE
from hybridcheck.servers.player import Player
from hybridcheck.servers.replies import Logprobs, Reply
from hybridcheck.servers.server import Server
from hybridcheck.subjects.golden import format_golden, load_golden

FORMAT = 1
DEFAULT_PATH = Path("server-golden.json")
TOP_KEPT = 5
OPTIONS_SHOWN = 8

TokenId = Annotated[int, Meta(ge=0, lt=1 << 32)]


class Recorded(Struct, forbid_unknown_fields=True):
    tokens: list[TokenId]
    logprobs: list[list[tuple[TokenId, float]]]
    hit: Length | None  # None if it depended on timing or on what the server had seen before

    def __post_init__(self) -> None:
        has_each = all(token in dict(step) for token, step in zip(self.tokens, self.logprobs, strict=False))
        if len(self.tokens) != len(self.logprobs) or not has_each:
            raise ValueError("the logprobs are not those of the tokens; delete the file and record it again")

    def reply(self) -> Reply:
        return Reply(self.tokens, [dict(step) for step in self.logprobs], cached=self.hit or 0)


class Origin(Struct, forbid_unknown_fields=True):
    api: str
    model: str
    version: str
    mode: Mode
    options: dict[str, str]


class ServerGolden(Struct, forbid_unknown_fields=True):
    format: int
    server: Origin
    alphabet: Alphabet
    tolerance: Annotated[float, Meta(gt=0, le=MARGIN * MOST_NOISE)]
    cases: dict[str, dict[str, Recorded]]  # by the case's name and the hash of its requests


def read_golden(path: Path) -> ServerGolden:
    return load_golden(path, ServerGolden, FORMAT)


def write_golden(path: Path, golden: ServerGolden) -> None:
    if len(text := format_golden(golden)) > MAX_RECORDED_BYTES:
        raise UsageError(
            f"{path} would pass the limit of {MAX_RECORDED_BYTES >> 20} MiB; record fewer cases in each golden"
        )
    write_atomically(path, text)


def origin_of(server: Server) -> Origin:
    facts = server.facts
    return Origin(server.api.name, facts.model, facts.version, facts.mode, dict(sorted(facts.options.items())))


def record(player: Player, met_old_prompts: bool) -> dict[str, Recorded]:
    """Of the requests that always run to their end."""
    races = any(exchange.is_concurrent or exchange.ask.will_be_cut for exchange in player.exchanges.values())
    recorded = {}
    for name, reply in player.whole_replies().items():
        logprobs = [_top(token, step) for token, step in zip(reply.tokens, reply.logprobs, strict=True)]
        recorded[name] = Recorded(reply.tokens, logprobs, None if races or met_old_prompts else reply.cached)
    return recorded


def _top(chosen: int, logprobs: Logprobs) -> list[tuple[int, float]]:
    """The chosen token need not be among the likeliest, since end tokens are passed over."""
    others = sorted(logprobs.keys() - {chosen}, key=lambda token: (-logprobs[token], token))
    return [(token, round(logprobs[token], 6)) for token in [chosen, *others][:TOP_KEPT]]


def adopt(path: Path, server: Server) -> tuple[ServerGolden, list[str]]:
    """Makes the server speak as the golden's did. Also returns how the two servers differ."""
    golden, now = read_golden(path), origin_of(server)
    then = golden.server
    if Path(then.model).name != Path(now.model).name:
        raise UsageError(f"{path} was recorded with {then.model}, and this server has {now.model}; record one for it")
    if server.facts.takes_only_text and not golden.alphabet.words:
        raise UsageError(f"{path} was recorded with token IDs, and this server takes only text; record it with --text")
    if golden.alphabet.words and not server.alphabet.words:
        server.run(server.words())  # which refuses a server that cannot be sent text
    server.alphabet = golden.alphabet
    before, after = (
        {"api": each.api, "version": each.version, "mode": each.mode, **each.options} for each in (then, now)
    )
    shared = [key for key in before if key in after and "port" not in key.split("_")]
    changes = [f"{key} {before[key]} -> {after[key]}" for key in shared if before[key] != after[key]]
    if len(changes) > OPTIONS_SHOWN:
        changes[OPTIONS_SHOWN:] = [f"and {len(changes) - OPTIONS_SHOWN} more"]
    return golden, [f"Since {path} was recorded: {', '.join(changes)}."] if changes else []
