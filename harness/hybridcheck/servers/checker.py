"""Servers under `verify`, `fuzz`, `golden`, `compare` and `bisect`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hypothesis.strategies import SearchStrategy
from msgspec.structs import replace

from hybridcheck.case import Action, Case, Mode, Step, Verbatim, prompt_length
from hybridcheck.case_files import CaseFile
from hybridcheck.checker import Checker
from hybridcheck.errors import UsageError
from hybridcheck.findings import Finding
from hybridcheck.results import Report, Result
from hybridcheck.servers.golden import ServerGolden, adopt, record
from hybridcheck.servers.judge import Judge
from hybridcheck.servers.noise import MOST_NOISE, Noise, calibrate
from hybridcheck.servers.player import Player, requests_hash
from hybridcheck.servers.replies import Reply, ServerError
from hybridcheck.servers.server import Server
from hybridcheck.servers.strategies import server_cases
from hybridcheck.servers.verdicts import agreement, disagreement
from hybridcheck.shrink import shrink
from hybridcheck.target import Capabilities
from hybridcheck.variants import without_reuse
from hybridcheck_reference.config import ModelName
from hybridcheck_reference.events import Tier

TIER_PATHS = ("device hit", "host restore", "disk restore")


class ServerChecker(Checker):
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
        return sorted({need for server in self.servers for need in _needs(case, server)})

    def own_cases(self) -> Path:
        return Path(__file__).with_name("suite")

    def cases(self, family: str, overrides: Mapping[str, Any]) -> SearchStrategy[Case]:
        upsets = [
            "abort",
            *(tier for tier in ("device", "host") if all(_can_evict(server, tier) for server in self.servers)),
        ]
        upsets += ["save", "restore"] * 2 * all(server.can_save_slots for server in self.servers)
        facts = min((server.facts for server in self.servers), key=lambda facts: facts.context_tokens)
        has_salt = all(server.api.has_salt for server in self.servers)
        return server_cases(facts, tuple(upsets), has_salt).filter(lambda case: not self.lacks(case))

    def possible_paths(self, family: str, modes: tuple[Mode, ...]) -> list[str]:
        paths = ["cold", "cache hit", "hit against a cold run", "concurrency", "abort"]
        return paths + ["slot restore"] * self.server.can_save_slots

    def golden_findings(self, file: CaseFile, result: Result) -> Iterator[Finding]:
        if not (self._golden and self.last):
            return
        if (recorded := self._golden.cases.get(golden_key(file))) is None:
            result.doubts.append(f"{self._golden_path} has no recording of this case as it is now; record it again")
            return
        due = {name: each.reply() for name, each in recorded.items()}
        is_alike = self._golden.server.mode == result.mode and not result.met_old_prompts
        hits = {name: each.hit for name, each in recorded.items() if each.hit is not None and is_alike}
        yield from self.differences(
            result, "the golden", due, hits, self.noise.tolerance_beside(self._golden.tolerance)
        )

    def differences(
        self, result: Result, source: str, due: Mapping[str, Reply], hits: Mapping[str, int], tolerance: float
    ) -> Iterator[Finding]:
        """Of the last run from another server's. Token IDs must be equal, so here a near-tie is a finding."""
        assert self.last
        changed: set[str] = set()  # a prompt that has one of these outputs in it is no longer the same prompt
        for name, exchange in self.last.exchanges.items():
            parents = {
                segment.output for segment in result.case.submits()[name].prompt if isinstance(segment, Verbatim)
            }
            if name not in due or not exchange.reply.is_complete or parents & changed:
                changed.add(name)
                continue
            reply = exchange.reply
            num_equal = sum(a == b for a, b in zip(due[name].tokens, reply.tokens, strict=False))
            result.matches.update({"requests": 1, "identical requests": reply.tokens == due[name].tokens})
            result.matches.update({"token IDs": len(due[name].tokens), "identical token IDs": num_equal})
            changed |= {name} if reply.tokens != due[name].tokens else set()
            outcome = agreement(due[name], reply, tolerance)
            if outcome == "diverged" or (outcome == "near-tie" and not self.server.options.passes_near_ties):
                yield disagreement(name, exchange.step, source, due[name], reply, tolerance, f"differs.{outcome}")
            if reply.cached < hits.get(name, 0):
                message = f"request {name} has a hit of {reply.cached} tokens, and had {hits[name]} in {source}"
                yield Finding("hit", "differs.lost-hit", message, exchange.step)

    def variants(self, case: Case) -> Iterator[tuple[str, Case | None]]:
        def without(*verbs: str) -> Case | None:
            steps = tuple(step for step in case.steps if not any(getattr(step, verb, None) for verb in verbs))
            return replace(case, steps=steps) if steps != case.steps else None

        yield "reuse", without_reuse(case)
        yield "concurrency", _in_turn(case) if _in_turn(case) != case else None
        yield from {
            "disconnects": without("abort"),
            "eviction": without("evict"),
            "slot restore": without("restore_slot"),
        }.items()

    def shrink(self, case: Case, still_fails: Callable[[Case], bool]) -> None:
        """Requests that overlap race each other, so they do so only if the finding needs it."""
        if still_fails(in_turn := _in_turn(case)):
            shrink(in_turn, lambda candidate: candidate == _in_turn(candidate) and still_fails(candidate))
        else:
            shrink(case, still_fails)

    def conclude(self, report: Report) -> None:
        report.notes += self._notes
        report.possible_paths.update(path for path in TIER_PATHS if report.paths[path])
        if self._noise:
            report.notes.append(f"Noise of cold runs: {self._noise}. Logprobs may move by {self._noise.tolerance:.2g}.")
            if self._noise.level > MOST_NOISE:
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
        self._attempts[requests_hash(case)] += not all(server.is_isolated for server in self.servers)
        return max(0, self._attempts[requests_hash(case)] - 1)


class ServerComparison(ServerChecker):
    """B against A. Each is held to its own cold runs too."""

    def __init__(self, a: Server, b: Server) -> None:
        super().__init__(b)
        self._a, self.servers = ServerChecker(a), [a, b]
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
        result.findings[:0] = {finding.signature: finding for finding in reversed([*differences])}.values()
        yield result


def golden_key(file: CaseFile) -> str:
    return f"{file.name} {requests_hash(file.case)}"


def _in_turn(case: Case) -> Case:
    """With a drain before each request that could otherwise overlap an earlier one."""
    steps: list[Step] = []
    is_busy = False
    for step in case.steps:
        is_request = step != "drain" and step.submit is not None
        steps += ["drain", step] if is_request and is_busy else [step]
        is_busy = is_request or (is_busy and step != "drain" and bool(step.step or step.abort))
    return replace(case, steps=tuple(steps))


def _can_evict(server: Server, tier: Tier | str) -> bool:
    return (server.may_flush and tier in server.facts.flushes) or (tier == "device" and server.can_fill)


def _needs(case: Case, server: Server) -> Iterator[str]:
    submits = case.submits()
    for submit in submits.values():
        if (total := prompt_length(submit, submits) + submit.max_new_tokens) >= server.facts.context_tokens:
            yield f"a context of over {total} tokens"
            break
    for submit in submits.values():
        literals = [
            token for segment in submit.prompt if isinstance(segment, Verbatim) for token in segment.tokens or ()
        ]
        yield from ["a larger vocabulary"] * (max(literals, default=-1) >= (server.facts.vocab_size or 1 << 32))
        yield from ["namespace"] * bool(submit.namespace and not server.api.has_salt)
        yield from ["control of transfers and drafts"] * bool(submit.delay or submit.fail or submit.accept)
    for step in case.steps:
        match step:
            case Action(evict=str(tier)) if not _can_evict(server, tier):
                yield "--allow-flush" if tier in server.facts.flushes else f"a way to evict from the {tier} tier"
            case Action(save_slot=str()) if not server.can_save_slots:
                yield "slot files" if server.may_flush else "slot files and --allow-flush"
            case Action(pause=str()) | Action(damage_storage=int()) | Action(lose_storage=str()):
                yield "a way into its scheduler or storage"
