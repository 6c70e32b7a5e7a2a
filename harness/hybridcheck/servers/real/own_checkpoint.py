"""`--model PATH`: the user's own checkpoint, which has no reference. One server of each side plays all the runs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing

from msgspec.structs import replace

from hybridcheck.core.errors import OnlyTheBaseStarts, Undrivable, UsageError
from hybridcheck.schedule.case import Case, Mode
from hybridcheck.schedule.files import CaseFile
from hybridcheck.servers.real.checkout import Checkout
from hybridcheck.servers.real.server import WatchedServer
from hybridcheck.servers.real.subjects import UNTESTED, explain_troubles, title_of
from hybridcheck.servers.subjects import Played, ServerComparison, SingleServer
from hybridcheck.subjects.base import Subject
from hybridcheck.subjects.results import Result
from hybridcheck_reference.config import LinearFullConfig, ModelName

# DeepSeek-V4 needs pages of 256 tokens. There is no other tier, since a cold run could not pass it by.
SIZES = LinearFullConfig(
    linear_att_hash_page_size=256,
    linear_att_page_block_num=2,
    linear_att_cache_size=16,
    chunked_prefill_size=512,
    device_tokens=4096,
    max_req_total_len=1536,
)


class OwnCheckpoint(SingleServer):
    def __init__(self, server: WatchedServer) -> None:
        super().__init__(server)
        self._checkout = checkout = server.checkout
        description = f"{title_of(checkout)}, with your checkpoint"
        self.capabilities = replace(self.capabilities, description=description, untested=UNTESTED[checkout.device])

    def prepare(self) -> None:
        """The requests that measure it are not judged, so the lines that they ran must not count. It starts anew."""
        if self._noise:
            return
        super().prepare()
        assert self.server.launch
        self.server.launch.stop()
        self.server.is_broken = True
        self._checkout.take_reached()

    def play(self, case: Case, attempt: int) -> Played:
        try:
            self.prepare()
            played = super().play(case, attempt)
        except UsageError:  # from its first cold runs
            _blame_simulator(self._checkout)
            raise
        explain_troubles(self._checkout, played.result)
        played.result.reached = self._checkout.take_reached()
        return played


class OwnCheckpointPair(ServerComparison):
    def __init__(self, old: OwnCheckpoint, new: OwnCheckpoint, is_review: bool) -> None:
        super().__init__(old, new)
        self._is_review = is_review
        if is_review:
            self.capabilities = new.capabilities

    def check(
        self, case: Case, model: ModelName, modes: tuple[Mode, ...], file: CaseFile | None = None
    ) -> Iterator[Result]:
        for result in super().check(case, model, modes, file):
            if self._is_review and any(each.message.startswith("only on A") for each in result.findings):
                result.findings = []
                result.lack_evidence(
                    "real_model", "the base fails with this checkpoint, so there is nothing to compare with"
                )
            yield result


def open_own_checkpoint(
    checkouts: list[Checkout], is_review: bool, show: Callable[[str], None], stack: ExitStack
) -> Subject:
    sides = list[OwnCheckpoint]()
    for checkout in checkouts:
        try:
            server = WatchedServer(checkout, SIZES, "normal", show)
        except UsageError as error:
            _blame_simulator(checkout)
            if not (crash := checkout.crash(0)):
                raise
            message = f"{checkout.title} does not start with this checkpoint ({crash.message})"
            if sides and is_review:
                raise OnlyTheBaseStarts(message, cause=crash) from None
            fix = "fix one or the other"
            if checkout.device == "cpu":
                fix += ", or give it a GPU with --device cuda"
            raise UsageError(f"{message}; {fix}", details=crash.details) from error
        sides.append(OwnCheckpoint(stack.enter_context(closing(server))))
    return OwnCheckpointPair(sides[0], sides[1], is_review) if sides[1:] else sides[0]


def _blame_simulator(checkout: Checkout) -> None:
    if gap := checkout.gap():
        raise Undrivable(f"{checkout.title} cannot run this checkpoint here, as {gap}") from None
