"""What a node knows of a request."""

from dataclasses import dataclass, field

from hybridcheck_reference.events import Hits, Request
from hybridcheck_reference.weights import VOCAB_SIZE


@dataclass(eq=False)
class Tracked:
    request: Request
    number: int  # its place among the plan's, from 1
    is_aborted: bool = False
    hits: Hits = field(default_factory=Hits)
    reached: int | None = None  # by its last step, since it last had no memory
    route: str = ""  # by which it came by the state that it will resume from
    num_drafted: int = 0  # of its steps

    @property
    def name(self) -> str:
        return self.request.id

    def drafts(self, length: int, width: int) -> list[int]:
        """What follows `length` tokens. As many are right as the case accepts in this step."""
        request = self.request
        accepted = request.accept[self.num_drafted % len(request.accept)] if request.accept else width
        script = [*request.script[max(0, length - len(request.prompt)) :], *[0] * width][:width]
        return [(token + (depth >= accepted)) % VOCAB_SIZE for depth, token in enumerate(script)]
