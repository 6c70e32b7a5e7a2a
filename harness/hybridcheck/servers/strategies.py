"""Generated schedules for a server, aimed at the sizes that it has reported or shown."""

from hypothesis import strategies as st

from hybridcheck.schedule.case import FORMAT, Case
from hybridcheck.schedule.generate import Builder, request_drafts
from hybridcheck.servers.apis.base import Facts
from hybridcheck_reference.config import ServerConfig

LEAST_PAGE_TOKENS = 32  # finer grids than this are no boundary worth aiming at


@st.composite
def server_cases(draw: st.DrawFn, facts: Facts, disruptions: tuple[str, ...], has_namespaces: bool) -> Case:
    page = facts.page_tokens or 1
    page *= -(-LEAST_PAGE_TOKENS // page)
    room = facts.context_tokens // 2  # a prompt may be an earlier one, its output and more
    longest = min(room, max(page * draw(st.sampled_from((3, 6))), draw(st.sampled_from((320, 320, 700)))))
    config = ServerConfig(page_size=min(page, room), chunked_prefill_size=facts.chunk_tokens or 4 * page)
    builder = Builder(config, longest)
    features = frozenset(["namespace"] if has_namespaces else [])
    for draft in draw(st.lists(request_drafts(False, features, disruptions), min_size=3, max_size=12)):
        builder.add(draft)
    return Case(format=FORMAT, family="server", steps=tuple(builder.steps))
