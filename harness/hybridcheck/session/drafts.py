"""A case's scripted drafts, for an engine that verifies them itself."""

from hybridcheck_reference.events import Request
from hybridcheck_reference.weights import VOCAB_SIZE


def scripted_drafts(request: Request, ordinal: int, length: int, width: int) -> list[int]:
    """What follows `length` tokens. As many are right as the case accepts in the request's step of that ordinal."""
    accepted = request.accept[ordinal % len(request.accept)] if request.accept else width
    script = [*request.script[max(0, length - len(request.prompt)) :], *[0] * width][:width]
    return [(token + (depth >= accepted)) % VOCAB_SIZE for depth, token in enumerate(script)]
