"""What a worker shows of its memory: who owns each slot, and what each cached page holds."""

from collections.abc import Collection, Iterator

import torch

from hybridcheck_engine.memory import snapshot
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.sessions import Sessions
from hybridcheck_engine.stack import Stack
from hybridcheck_engine.tiers.base import Tiers
from hybridcheck_reference.events import Audit, Held


def audit(stack: Stack, tiers: Tiers, sessions: Sessions, sequences: Collection[Sequence]) -> Audit:
    cache = stack.cache
    pools = [*cache.ledgers(sequences, tiers.copying), *(pool.ledger() for pool in tiers.pools)]
    tallies = cache.tree.tallies([*(each.path for each in sequences), *tiers.held_paths, *sessions.paths.values()])
    tallies += [tally for kind in cache.kinds for tally in kind.tallies()] + tiers.tallies()
    return Audit(
        stack.role, pools, tallies, cache.entries() + [each for pool in tiers.pools for each in pool.entries()]
    )


def cached_pages(stack: Stack, tiers: Tiers) -> Iterator[Held]:
    for kind in stack.cache.kinds:
        for request, start, end, words in kind.contents(stack.cache.tree.nodes.values()):
            yield Held(stack.role, request, "device", kind.page_kind, start, end, snapshot(words))
    for page in (page for pool in tiers.pools for page in pool.pages.values() if page.ready):
        for kind, tensors in page.parts():
            yield Held(
                stack.role, page.origin, "host", kind.page_kind, page.start, page.end, snapshot(torch.cat(tensors))
            )
