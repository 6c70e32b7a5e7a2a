"""Servers under `verify`, `fuzz`, `golden`, `compare` and `bisect`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hybridcheck.core.errors import UsageError
from hybridcheck.core.findings import Finding, first_of_each
from hybridcheck.execution.target import Capabilities
from hybridcheck.schedule.case import Case, Mode, Verbatim
from hybridcheck.schedule.files import CaseFile
from hybridcheck.schedule.generate import Generator
from hybridcheck.schedule.shrink import simpler
from hybridcheck.servers.golden import ServerGolden, adopt, record
from hybridcheck.servers.judge import TIER_PATHS, Judge
from hybridcheck.servers.needs import unmet_needs
from hybridcheck.servers.noise import Noise, calibrate
from hybridcheck.servers.player import Player, requests_hash
from hybridcheck.servers.replies import Reply, ServerError
from hybridcheck.servers.server import Server
from hybridcheck.servers.strategies import ServerGenerator
from hybridcheck.servers.variants import SERVER_CONDITIONS, in_turn
from hybridcheck.servers.verdicts import agreement, disagreement
from hybridcheck.subjects.base import Subject, attribute
from hybridcheck.subjects.results import Report, Result
from hybridcheck_reference.config import ModelName
from hybridcheck_reference.families import SERVER

NOT_SHOWN = dict.fromkeys(("cells", "slots", "pd_pages"), "a server does not show them")


class Played(NamedTuple):
    player: Player
    result: Result


class ServerSubject(Subject):
    """What one server and two have in common. A case's family and config are a server's own business, and ignored."""

    required_paths = ("cold", "cache hit")
    conditions = SERVER_CONDITIONS

    def __init__(self, servers: list[Server], description: str) -> None:
        self.servers, self.server = servers, servers[-1]
        modes = (self.server.facts.mode,)
        self.capabilities = Capabilities(
            description, (SERVER.name,), ("real",), modes, frozenset(), not_shown=NOT_SHOWN
        )
        self._attempts: Counter[str] = Counter()

    def is_held_to(self, case: Case) -> bool:
        return True

    def lacks(self, case: Case) -> list[str]:
        return sorted({need for server in self.servers for need in unmet_needs(case, server)})

    def own_cases(self) -> Path:
        return Path(__file__).with_name("suite")

    def generator(self, family: str, overrides: Mapping[str, Any]) -> Generator:
        disruptions = ["abort"]
        disruptions += [tier for tier in ("device", "host") if all(server.can_evict(tier) for server in self.servers)]
        if all(server.can_save_slots for server in self.servers):
            disruptions += ["save", "restore"] * 2  # twice as likely, since it takes both to restore anything
        facts = min((server.facts for server in self.servers), key=lambda facts: facts.context_tokens)
        has_salt = all(server.api.has_salt for server in self.servers)
        return ServerGenerator(facts, tuple(disruptions), frozenset(["namespace"] if has_salt else []))

    def possible_paths(self, family: str, modes: tuple[Mode, ...]) -> list[str]:
        paths = ["cold", "cache hit", "hit against a cold run", "concurrency", "abort"]
        return [*paths, "slot restore"] if self.server.can_save_slots else paths

    def simpler(self, case: Case) -> Iterator[Case]:
        """Requests that overlap race each other, so they do so only if the finding needs it."""
        if case != in_turn(case):
            yield in_turn(case)
        yield from (other for other in simpler(case) if other == in_turn(other) or case != in_turn(case))

    def _next_attempt(self, case: Case) -> int:
        """0, unless a server would still have the last attempt's prompts."""
        if all(server.is_isolated for server in self.servers):
            return 0
        self._attempts[requests_hash(case)] += 1
        return self._attempts[requests_hash(case)] - 1


class SingleServer(ServerSubject):
    def __init__(self, server: Server, golden: Path | None = None) -> None:
        super().__init__([server], server.description)
        self._golden: ServerGolden | None = None
        self._golden_path, self._notes = golden, list[str]()
        if golden:
            self._golden, self._notes = adopt(golden, server)
        self._noise: Noise | None = None

    @property
    def noise(self) -> Noise:
        if not self._noise:
            self.server.show("calibrating the noise of cold runs")
            try:
                self._noise = self.server.run(calibrate(self.server))
            except ServerError as error:
                raise UsageError(f"the server cannot be used: a plain cold run failed ({error}); see its log") from None
        return self._noise

    def prepare(self) -> None:
        _ = self.noise

    @property
    def is_unstable(self) -> bool:
        return self._noise is not None and not self._noise.is_stable

    def check(
        self, case: Case, model: ModelName, modes: tuple[Mode, ...], file: CaseFile | None = None
    ) -> Iterator[Result]:
        played = self.play(case, self._next_attempt(case))
        if file:
            self.meet_golden(file, played)
        yield played.result

    def play(self, case: Case, attempt: int) -> Played:
        noise = self.noise

        async def run() -> Played:
            await self.server.prepare()
            player = Player(self.server, case, attempt)
            await player.play()
            return Played(player, await Judge(player, case, noise).judge())

        return self.server.run(run())

    def meet_golden(self, file: CaseFile, played: Played) -> None:
        player, result = played
        if not self._golden:
            return
        recorded = self._golden.cases.get(golden_key(file))
        if recorded is None or player.whole_replies().keys() - recorded.keys():
            result.doubts.append(f"{self._golden_path} has no recording of this case as it is now; record it again")
        if recorded is None:
            return
        expected = {name: each.reply() for name, each in recorded.items()}
        is_alike = self._golden.server.mode == result.mode and not result.met_old_prompts
        hits = {name: each.hit for name, each in recorded.items() if each.hit is not None and is_alike}
        tolerance = self.noise.tolerance_beside(self._golden.tolerance)
        result.findings += self.differences(played, "the golden", expected, hits, tolerance)

    def differences(
        self,
        played: Played,
        source: str,
        expected: Mapping[str, Reply],
        hits: Mapping[str, int],
        tolerance: float,
    ) -> Iterator[Finding]:
        """Of this run from another server's. Token IDs must be equal, so here a near-tie is a finding."""
        player, result = played
        changed: set[str] = set()  # a prompt that has one of these outputs in it is no longer the same prompt
        submits = result.case.submits()
        for name, exchange in player.exchanges.items():
            parents = {segment.output for segment in submits[name].prompt if isinstance(segment, Verbatim)}
            if name not in expected or not exchange.reply.is_complete or parents & changed:
                changed.add(name)
                continue
            reply = exchange.reply
            num_equal = sum(a == b for a, b in zip(expected[name].tokens, reply.tokens, strict=False))
            result.matches.update({"requests": 1, "identical requests": reply.tokens == expected[name].tokens})
            result.matches.update({"token IDs": len(expected[name].tokens), "identical token IDs": num_equal})
            if reply.tokens != expected[name].tokens:
                changed.add(name)
                if num_equal == min(len(reply.tokens), len(expected[name].tokens)):
                    result.doubts.append(
                        f"request {name} has {len(reply.tokens)} tokens, and {len(expected[name].tokens)} in {source}"
                    )
            outcome = agreement(expected[name], reply, tolerance)
            if outcome == "diverged" or (outcome == "near-tie" and not self.server.options.passes_near_ties):
                yield disagreement(name, exchange.step, source, expected[name], reply, tolerance, f"differs.{outcome}")
            result.examined["tokens"] = max(result.examined["tokens"], result.matches["token IDs"])
            required = 0 if player.follows_trouble(exchange) else hits.get(name, 0)
            result.examined["hits_owed"] += required > 0
            if reply.cached < required:
                message = f"request {name} has a hit of {reply.cached} tokens, and had {hits[name]} in {source}"
                yield Finding("hit", "differs.lost-hit", message, exchange.step)

    def conclude(self, report: Report) -> None:
        report.notes += self.server.notes + self._notes
        if not report.examined["hits_owed"]:
            report.gaps["hits_owed"] = "only `expect`, a golden or `compare` requires hits of a server"
        if report.num_tokens and not report.examined["tokens"]:
            report.gaps["tokens"] = "there was no cold run or golden to compare them with"
        report.possible_paths.update(path for path in TIER_PATHS if report.paths[path])
        if self.server.witness and not self.server.alphabet.words:
            report.notes.append("Its model is the witness, so each token was held exactly to the reference.")
        elif self._noise:
            note = f"Noise of cold runs: {self._noise}. Logprobs may move by {self._noise.tolerance:.2g}."
            report.notes.append(f"{note} {self.server.facts.hidden_noise}".strip())
            if not self._noise.is_stable:
                report.doubts.append("cold runs are unstable, so no logprob or token was judged against them")
        if report.num_requests and not report.paths["cache hit"] and report.verdict != "fail":
            report.doubts.append(
                f"no request had a hit, so the cache was not exercised; {self.server.api.no_hits_hint}"
            )
        elif report.outcomes["no cold run to compare"]:
            report.notes.append(
                "This server cannot be made to pass its cache by. A golden or `compare` checks all of its hits."
            )


class ServerComparison(ServerSubject):
    """B against A. Each is held to its own cold runs too."""

    def __init__(self, first: SingleServer, second: SingleServer) -> None:
        self._a, self._b, a, b = first, second, first.server, second.server
        super().__init__([a, b], f"A is {first.capabilities.description}; B is {second.capabilities.description}")
        if a.alphabet.words or b.alphabet.words:
            a.alphabet = b.alphabet = a.run(a.words())
        else:
            a.alphabet = b.alphabet = min(a.alphabet, b.alphabet, key=lambda alphabet: alphabet.high)

    def prepare(self) -> None:
        self._a.prepare()
        self._b.prepare()

    def check(
        self, case: Case, model: ModelName, modes: tuple[Mode, ...], file: CaseFile | None = None
    ) -> Iterator[Result]:
        attempt = self._next_attempt(case)
        (player, before), played = self._a.play(case, attempt), self._b.play(case, attempt)
        attribute(before, result := played.result)
        result.base_reached = before.reached
        recorded = record(player, before.met_old_prompts or result.met_old_prompts)
        expected = {name: player.exchanges[name].reply for name in recorded}
        hits = {
            name: each.hit for name, each in recorded.items() if each.hit is not None and before.mode == result.mode
        }
        tolerance = self._b.noise.tolerance_beside(self._a.noise.tolerance)
        result.findings[:0] = first_of_each(self._b.differences(played, "server A", expected, hits, tolerance))
        yield result

    def conclude(self, report: Report) -> None:
        self._b.conclude(report)
        if self._a.is_unstable:
            report.doubts.append("A's cold runs are unstable, so it is no baseline for logprobs")


def golden_key(file: CaseFile) -> str:
    return f"{file.name} {requests_hash(file.case)}"
