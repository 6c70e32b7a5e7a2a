"""What a case needs that a server does not offer."""

from collections.abc import Iterator

from hybridcheck.schedule.case import Action, Case, Span, Verbatim, prompt_length
from hybridcheck.servers.server import Server


def unmet_needs(case: Case, server: Server) -> Iterator[str]:
    facts, submits = server.facts, case.submits()
    longest = max((prompt_length(each, submits) + each.max_new_tokens for each in submits.values()), default=0)
    if longest >= facts.context_tokens:
        yield f"a context of over {longest} tokens"
    for submit in submits.values():
        literals = [token for part in submit.prompt if isinstance(part, Verbatim) for token in part.tokens or ()]
        if facts.vocab_size and max(literals, default=0) >= facts.vocab_size:
            yield "a larger vocabulary"
        if any(isinstance(part, Verbatim) and part.plus for part in submit.prompt):
            yield "a stream with `plus`, which could give a special token"
        if submit.namespace and not server.api.has_salt:
            yield "namespace"
        if submit.delay or submit.fail or submit.accept:
            yield "control of transfers and drafts"
        if submit.lora or submit.has_media or submit.stop_at or submit.priority or submit.session:
            yield "adapters, media, stops, priorities or sessions"
    for step in case.steps:
        match step:
            case Action(evict=str(tier)) if not server.can_evict(tier):
                yield "--allow-flush" if tier in facts.flushes else f"a way to evict from the {tier} tier"
            case Action(save_slot=str()) if not server.can_save_slots:
                yield "slot files" if server.may_flush else "slot files and --allow-flush"
            case Action(rewind=Span()) | Action(until=Span()) | Action(flush=str()):
                yield "a way into its scheduler"
            case Action(pause=str()) | Action(damage_storage=int()) | Action(lose_storage=str()):
                yield "a way into its scheduler or storage"
