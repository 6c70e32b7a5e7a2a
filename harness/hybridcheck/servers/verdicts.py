"""From two continuations of one prompt to what their difference means."""

import math
from typing import Literal

from hybridcheck.checks.tokens import side_by_side
from hybridcheck.core.findings import Finding, Kind
from hybridcheck.servers.replies import Reply, ServerError, difference

Agreement = Literal["identical", "within noise", "near-tie", "diverged"]
OUTCOMES = {"server-died": "server died", "hung": "request hung", "refused": "refused"}


def agreement(expected: Reply, reply: Reply, tolerance: float) -> Agreement:
    found = difference(expected, reply)
    if found.distance > tolerance or found.lead > 2 * tolerance:
        return "diverged"
    if found.flip is not None:
        return "near-tie"
    return "within noise" if found.distance else "identical"


def disagreement(
    request: str, step: int, source: str, expected: Reply, reply: Reply, tolerance: float, signature: str
) -> Finding:
    """The first different token does not locate a fault, so the first step beyond the tolerance is named too."""
    found = difference(expected, reply)
    beyond = next((index for index, distance in enumerate(found.distances) if distance > tolerance), None)
    details: list[str] = []
    if found.flip is None:
        message = f"request {request} has the tokens of {source}, and other logprobs"
    else:
        is_tie = agreement(expected, reply, tolerance) == "near-tie"
        verb = "flips at a near-tie" if is_tie else "diverges"
        message = f"request {request} {verb} from {source} at output token {found.flip}"
        label = source.removeprefix("its ").removeprefix("the ").removeprefix("another ")
        details += side_by_side(label, expected.tokens, reply.tokens, found.flip)
        if found.lead < math.inf:
            details.append(f"The first of these leads by {found.lead:.2g}.")
    if beyond is not None:
        details.append(
            f"Logprobs first pass the tolerance of {tolerance:.2g} at output token {beyond}, "
            f"and move by up to {found.distance:.2g}."
        )
    hits = reply.tiers
    tiers = f" (device {hits.device}, host {hits.host}, storage {hits.storage})" if hits else ""
    if reply.is_hit_known:
        details.append(f"The server reports a hit of {reply.cached} tokens{tiers}.")
    return Finding("state" if found.flip is None else "token", signature, message, step, tuple(details))


def error_finding(subject: str, step: int, error: ServerError) -> Finding:
    kind: Kind = "hang" if error.trouble == "hung" else "crash"
    return Finding(kind, f"{kind}.{error.name}", f"{subject}: {error}", step, error.details)
