"""A cache adapter as a target: a plain scheduler and the witness around the user's cache."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import cast

from hybridcheck.execution.adapter import Adapter
from hybridcheck.execution.blame import PassedOn
from hybridcheck.execution.runner import Session
from hybridcheck.execution.target import Capabilities, Target
from hybridcheck.execution.trace import Plan
from hybridcheck.targets.adapted.methods import features_of, has, refuse_if_malformed, refuse_if_no_match
from hybridcheck.targets.adapted.pair import Pair
from hybridcheck.targets.adapted.scheduler import Scheduler


class Adapted(Target):
    def __init__(self, caches: list[Adapter], name: str) -> None:
        """One adapter for each family."""
        for cache in caches:
            refuse_if_malformed(cache, name)
        self.caches = {cache.family: cache for cache in caches}
        self.capabilities = Capabilities(
            f"{name} under hybridcheck's scheduler, on CPU",
            tuple(self.caches),
            ("witness",),
            ("normal", "pd") if all(has(cache, "decode_cache") for cache in caches) else ("normal",),
            frozenset({"pause", "namespace", "stop", "priority", "flush", "large-ids"}),  # the scheduler's own
            follows_policy=False,
            follows_until_eviction=tuple(cache.family for cache in caches if cache.follows_until_eviction),
            family_features={cache.family: features_of(cache) for cache in caches},
            policies={cache.family: cache.case_policy for cache in caches if cache.case_policy},
            not_shown={"reported_hits": "an adapter reports none of its own"}
            | {what: reason for cache in caches for what, reason in cache.not_shown.items()},
        )

    @contextmanager
    def open(self, plan: Plan) -> Iterator[Session]:
        own = self.caches[plan.config.family.name]
        with closing(cast(Adapter, PassedOn(own))) as cache:
            if plan.mode == "normal":
                yield Scheduler(cache, plan, has(own, "reject_drafts"))
                return
            refuse_if_no_match(second := cache.decode_cache(), own)
            with closing(cast(Adapter, PassedOn(second))) as other:
                yield Pair(cache, other, plan, has(own, "reject_drafts"))
