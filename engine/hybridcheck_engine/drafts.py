"""MTP with a scripted drafter: the schedule decides how many drafts are right, and verification is the real thing."""

from hybridcheck_engine.sequence import Sequence
from hybridcheck_reference.weights import VOCAB_SIZE


def num_drafts(sequence: Sequence, mtp_step: int) -> int:
    return min(mtp_step, sequence.request.max_new_tokens - sequence.num_output_tokens - 1)


def propose(sequence: Sequence, count: int) -> list[int]:
    request = sequence.request
    num_right = request.accept[sequence.num_verify_steps % len(request.accept)] if request.accept else count
    sequence.num_verify_steps += 1
    right = request.script[sequence.num_output_tokens :][:count]
    return [token if i < num_right else (token + 1) % VOCAB_SIZE for i, token in enumerate(right)]


def verify(drafts: list[int], sampled: list[int]) -> list[int]:
    """The sampled tokens that stand: each one counts only if every draft before it was right."""
    num_right = next((i for i, draft in enumerate(drafts) if draft != sampled[i]), len(drafts))
    return sampled[: num_right + 1]
