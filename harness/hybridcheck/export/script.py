"""The data of reproduce.py: a case's requests and steps, as a client can send them."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import astuple

from hybridcheck.export.engines import ExportedEngine
from hybridcheck.schedule.case import Action, Case, Submit, prompt_length, segment_length
from hybridcheck.subjects.results import Result


def requests_of(result: Result) -> dict[str, dict[str, Any]]:
    submits = result.case.submits()
    requests = {}
    for name, submit in submits.items():
        requests[name] = {"prompt": [*_parts(submit, submits)], "max_tokens": submit.max_new_tokens}
        optional = {"salt": submit.namespace, "priority": submit.priority, "stop_at": submit.stop_at}
        requests[name] |= {key: value for key, value in optional.items() if value}
    reused = {answer.id: sum(astuple(answer.hits)) for answer in result.answers}
    for finding in result.findings:
        for name, amount in finding.harm:
            if name in reused and finding.signature.startswith("hit.lost"):
                requests[name]["min_cached"] = reused[name] + amount
            elif name in reused and finding.signature.startswith("hit.reported"):
                requests[name]["max_cached"] = reused[name]
            elif name in reused and finding.signature.startswith("hit.undue"):
                requests[name]["max_cached"] = reused[name] - amount
    return requests


def steps_of(case: Case, engine: ExportedEngine) -> Iterator[tuple[Any, ...]]:
    """Those that no client can take are left out, and the report names them."""
    submits, config, newest = case.submits(), case.settings(), ""
    for step in case.steps:
        match step:
            case "drain":
                yield ("wait_for_all",)
            case Action(submit=Submit(id=newest)):
                yield "send", newest
            case Action(step=int(count)) if newest:
                yield "wait_for_tokens", newest, count
            case Action(until=span) if span:
                yield "wait_for_tokens", span.id, max(1, span.tokens - prompt_length(submits[span.id], submits))
            case Action(abort=str(name)):
                yield "disconnect", name
            case Action(pause=str()) if engine.pause_variables(case):
                pass
            case Action(pause=str()) | Action(flush=str()):
                yield from (("post", *route) for route in engine.pause)
            case Action(evict=str(tier)) if route := engine.evict(config, tier):
                yield "post", *route
            case Action(evict="device"):
                yield "fill_cache", config.device_tokens, max(case.request_lengths())


def _parts(submit: Submit, submits: dict[str, Submit]) -> Iterator[tuple[Any, ...]]:
    position = 0
    for segment in submit.prompt:
        length = segment_length(segment, submits)
        if isinstance(segment, tuple):
            yield "text", segment[0], position, position + length
        elif segment.output:
            yield "output", segment.output
        elif segment.tokens is not None:
            yield "tokens", [*segment.tokens]
        else:
            start = position if segment.start is None else segment.start
            yield "text", f"{segment.stream or segment.media}{segment.plus or ''}", start, start + length
        position += length
