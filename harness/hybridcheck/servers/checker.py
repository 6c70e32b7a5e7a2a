"""Servers under `verify`, `fuzz`, `golden`, `compare` and `bisect`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hypothesis.strategies import SearchStrategy
from msgspec.structs import replace

from hybridcheck.core.errors import UsageError
from hybridcheck.core.findings import Finding
from hybridcheck.execution.target import Capabilities
from hybridcheck.schedule.case import Case, Mode, Verbatim
from hybridcheck.schedule.files import CaseFile
from hybridcheck.schedule.shrink import shrink
from hybridcheck.servers.golden import ServerGolden, adopt, record
from hybridcheck.servers.judge import TIER_PATHS, Judge
from hybridcheck.servers.needs import unmet_needs
from hybridcheck.servers.noise import Noise, calibrate
from hybridcheck.servers.player import Player, requests_hash
from hybridcheck.servers.replies import Reply, ServerError
from hybridcheck.servers.server import Server
from hybridcheck.servers.strategies import server_cases
from hybridcheck.servers.variants import in_turn, server_variants
from hybridcheck.servers.verdicts import agreement, disagreement, first_of_each
from hybridcheck.subjects.results import Report, Result
from hybridcheck.subjects.single import SingleTarget
from hybridcheck_reference.config import ModelName


class SingleServer(SingleTarget):
    """A case's family and config are the server's own business, and are ignored."""

    uses_goldens = False  # those of the reference
    required_paths = ("cold", "cache hit")

    def __init__(self, server: Server, golden: Path | None = None) -> None:
        self.server, self.servers, self.targets = server, [server], ()
        self.capabilities = Capabilities(server.description, ("server",), ("real",), (server.facts.mode,), frozenset())
        self.last: Player | None = None
        self._golden: ServerGolden | None = None
        self._golden_path, self._notes = golden, list[str]()
        if golden:
            self._golden, self._notes = adopt(golden, server)
        self._noise: Noise | None = None
        self._attempts: Counter[str] = Counter()

    @property
    def noise(self) -> Noise:
        if not self._noise:
            self.server.show("calibrating the noise of cold runs")
            try:
                self._noise = self.server.run(calibrate(self.server))
            except ServerError as error:
                raise UsageError(f"the server cannot be used: a plain cold run failed ({error}); see its log") from None
        return self._noise

    def check(self, case: Case, model: ModelName, modes: tuple[Mode, ...]) -> Iterator[Result]:
        yield self.play(case, self._next_attempt(case))

    def play(self, case: Case, attempt: int) -> Result:
        noise = self.noise

        async def run() -> Result:
            await self.server.prepare()
            self.last = player = Player(self.server, case, attempt)
            await player.play()
            return await Judge(player, case, noise).judge()

        return self.server.run(run())

    def lacks(self, case: Case) -> list[str]:
        return sorted({need for server in self.servers for need in unmet_needs(case, server)})

    def own_cases(self) -> Path:
        return Path(__file__).with_name("suite")

    def cases(self, family: str, overrides: Mapping[str, Any]) -> SearchStrategy[Case]:
        disruptions = ["abort"]
        disruptions += [tier for tier in ("device", "host") if all(server.can_evict(tier) for server in self.servers)]
        if all(server.can_save_slots for server in self.servers):
            disruptions += ["save", "restore"] * 2  # twice as likely, since it takes both to restore anything
        facts = min((server.facts for server in self.servers), key=lambda facts: facts.context_tokens)
        has_salt = all(server.api.has_salt for server in self.servers)
        return server_cases(facts, tuple(disruptions), has_salt).filter(lambda case: not self.lacks(case))

    def possible_paths(self, family: str, modes: tuple[Mode, ...]) -> list[str]:
        paths = ["cold", "cache hit", "hit against a cold run", "concurrency", "abort"]
        return [*paths, "slot restore"] if self.server.can_save_slots else paths

    def golden_findings(self, file: CaseFile, result: Result) -> Iterator[Finding]:
        if not (self._golden and self.last):
            return
        recorded = self._golden.cases.get(golden_key(file))
        if recorded is None or self.last.whole_replies().keys() - recorded.keys():
            result.doubts.append(f"{self._golden_path} has no recording of this case as it is now; record it again")
        if recorded is None:
            return
        due = {name: each.reply() for name, each in recorded.items()}
        is_alike = self._golden.server.mode == result.mode and not result.met_old_prompts
        hits = {name: each.hit for name, each in recorded.items() if each.hit is not None and is_alike}
        tolerance = self.noise.tolerance_beside(self._golden.tolerance)
        yield from self.differences(result, "the golden", due, hits, tolerance)

    def differences(
        self, result: Result, source: str, due: Mapping[str, Reply], hits: Mapping[str, int], tolerance: float
    ) -> Iterator[Finding]:
        """Of the last run from another server's. Token IDs must be equal, so here a near-tie is a finding."""
        assert self.last
        changed: set[str] = set()  # a prompt that has one of these outputs in it is no longer the same prompt
        submits = result.case.submits()
        for name, exchange in self.last.exchanges.items():
            parents = {segment.output for segment in submits[name].prompt if isinstance(segment, Verbatim)}
            if name not in due or not exchange.reply.is_complete or parents & changed:
                changed.add(name)
                continue
            reply = exchange.reply
            num_equal = sum(a == b for a, b in zip(due[name].tokens, reply.tokens, strict=False))
            result.matches.update({"requests": 1, "identical requests": reply.tokens == due[name].tokens})
            result.matches.update({"token IDs": len(due[name].tokens), "identical token IDs": num_equal})
            if reply.tokens != due[name].tokens:
                changed.add(name)
                if num_equal == min(len(reply.tokens), len(due[name].tokens)):
                    result.doubts.append(
                        f"request {name} has {len(reply.tokens)} tokens, and {len(due[name].tokens)} in {source}"
                    )
            outcome = agreement(due[name], reply, tolerance)
            if outcome == "diverged" or (outcome == "near-tie" and not self.server.options.passes_near_ties):
                yield disagreement(name, exchange.step, source, due[name], reply, tolerance, f"differs.{outcome}")
            if reply.cached < hits.get(name, 0):
                message = f"request {name} has a hit of {reply.cached} tokens, and had {hits[name]} in {source}"
                yield Finding("hit", "differs.lost-hit", message, exchange.step)

    def variants(self, case: Case) -> Iterator[tuple[str, Case | None]]:
        return server_variants(case)

    def shrink(self, case: Case, still_fails: Callable[[Case], bool]) -> None:
        """Requests that overlap race each other, so they do so only if the finding needs it."""
        if still_fails(in_turn(case)):
            shrink(in_turn(case), lambda candidate: candidate == in_turn(candidate) and still_fails(candidate))
        else:
            shrink(case, still_fails)

    def conclude(self, report: Report) -> None:
        report.notes += self._notes
        report.possible_paths.update(path for path in TIER_PATHS if report.paths[path])
        if self._noise:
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

    def _next_attempt(self, case: Case) -> int:
        """0, unless a server would still have the last attempt's prompts."""
        if all(server.is_isolated for server in self.servers):
            return 0
        self._attempts[requests_hash(case)] += 1
        return self._attempts[requests_hash(case)] - 1


class ServerComparison(SingleServer):
    """B against A. Each is held to its own cold runs too."""

    def __init__(self, a: Server, b: Server) -> None:
        super().__init__(b)
        self._a, self.servers = SingleServer(a), [a, b]
        description = f"A is {a.description}; B is {b.description}"
        self.capabilities = replace(self.capabilities, description=description)
        if a.alphabet.words or b.alphabet.words:
            a.alphabet = b.alphabet = a.run(a.words())
        else:
            a.alphabet = b.alphabet = min(a.alphabet, b.alphabet, key=lambda alphabet: alphabet.high)

    def check(self, case: Case, model: ModelName, modes: tuple[Mode, ...]) -> Iterator[Result]:
        attempt = self._next_attempt(case)
        before, result = self._a.play(case, attempt), self.play(case, attempt)
        assert self._a.last
        on_a = {finding.signature for finding in before.findings}
        on_b = {finding.signature for finding in result.findings}
        result.excused = [
            (finding, "pre-existing: A and B both have it") for finding in result.findings if finding.signature in on_a
        ]
        result.findings = [
            replace(finding, message=f"only on {side}: {finding.message}")
            for side, own, other in (("B", result, on_a), ("A", before, on_b))
            for finding in own.findings
            if finding.signature not in other
        ]
        result.doubts += before.doubts
        recorded = record(self._a.last, before.met_old_prompts or result.met_old_prompts)
        due = {name: self._a.last.exchanges[name].reply for name in recorded}
        hits = {
            name: each.hit for name, each in recorded.items() if each.hit is not None and before.mode == result.mode
        }
        tolerance = self.noise.tolerance_beside(self._a.noise.tolerance)
        differences = self.differences(result, "server A", due, hits, tolerance)
        result.findings[:0] = first_of_each(differences)
        yield result

    def conclude(self, report: Report) -> None:
        super().conclude(report)
        if self._a._noise and not self._a._noise.is_stable:
            report.doubts.append("A's cold runs are unstable, so it is no baseline for logprobs")


def golden_key(file: CaseFile) -> str:
    return f"{file.name} {requests_hash(file.case)}"
