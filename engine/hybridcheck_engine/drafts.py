"""MTP with a scripted drafter: the schedule decides how many drafts are right, and verification is the real thing."""

from hybridcheck_engine.sequence import Sequence
from hybridcheck_reference.events import Request
from hybridcheck_reference.weights import VOCAB_SIZE


def num_drafts(sequence: Sequence, mtp_step: int) -> int:
    return 0 if sequence.reason else min(mtp_step, sequence.request.max_new_tokens - sequence.num_output_tokens - 1)


def propose(request: Request, num_output_tokens: int, num_earlier_steps: int, count: int) -> list[int]:
    num_right = request.accept[num_earlier_steps % len(request.accept)] if request.accept else count
    right = request.script[num_output_tokens:][:count]
    return [token if i < num_right else (token + 1) % VOCAB_SIZE for i, token in enumerate(right)]


def verify(drafts: list[int], sampled: list[int], stop_token: int | None) -> list[int]:
    """The sampled tokens that stand: each one counts only if every draft before it was right, and none a stop."""
    num_right = next((i for i, draft in enumerate(drafts) if draft != sampled[i] or draft == stop_token), len(drafts))
    return sampled[: num_right + 1]
