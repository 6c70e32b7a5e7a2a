"""The target seam: what a cache under test supplies. The bundled engine uses it like any other."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from hybridcheck.execution.runner import Session, run_plan
from hybridcheck.execution.trace import Plan, Trace
from hybridcheck.schedule.case import Case, Mode, under_policy
from hybridcheck.schedule.features import Feature, features_of
from hybridcheck_reference.config import ModelName
from hybridcheck_reference.families import FAMILIES

OptionValue = bool | int | float | str


class Capabilities(Struct, frozen=True):
    description: str  # what runs, and where; every report carries it
    families: tuple[str, ...]
    models: tuple[ModelName, ...]
    modes: tuple[Mode, ...]
    features: frozenset[Feature]
    # Whether it is held to its policy exactly. If not, only to the rules for any cache, and to its `Retains`.
    follows_policy: bool = True
    untested: str = ""  # what the way it is run leaves out; every report carries this too
    follows_until_eviction: tuple[str, ...] = ()  # families in which it is held to the policy while memory is ample
    family_features: dict[str, frozenset[Feature]] = {}  # what it can do only in some families
    # By family: the policy whose config keys it reads and whose cases' `expect` it meets, unless that is the default.
    policies: dict[str, str] = {}
    sources: tuple[Path, ...] = ()  # of the code under test. Default: all that is neither ours nor a library's
    not_shown: dict[str, str] = {}  # by a key of `not_checked`, why it cannot show that. A run may then pass without it
    needs_draft_room: bool = False  # whether a request with drafts must leave room in the pool for two steps of them
    page_layout: str = ""  # `compare` holds two targets to the same bytes in their pages only if this is the same
    replaced: tuple[tuple[str, str], ...] = ()  # its functions that stand-ins take the place of, each after its file
    probes: tuple[str, ...] = ()  # of its driver
    request_probes: tuple[str, ...] = ()  # those of them without which no hit can be judged
    fixed: dict[str, dict[str, Any]] = {}  # by family: the config keys that it can run at only one value
    lists_cache: bool = False  # whether it sends audits' entries and Stored events, which `compare` reads
    release: str = ""  # of an engine that was installed from a wheel
    untried_shape: str = ""  # what the engine has that its driver has never run on. `driver test` must then pass first

    def policy_in(self, family: str) -> str | None:
        has_default = self.follows_policy or family in self.follows_until_eviction
        return self.policies.get(family, FAMILIES[family].default_policy if has_default else None)

    def without_policy(self) -> "Capabilities":
        """For a target that is to be held only to the rules for any cache."""
        return replace(self, follows_policy=False, follows_until_eviction=())

    def features_in(self, family: str) -> frozenset[Feature]:
        features = self.features | self.family_features.get(family, frozenset())
        features |= {"failed-disk"} if "failed-copy" in features else set()
        return features - {"tight-drafts"} if self.needs_draft_room else features | {"tight-drafts"}

    def lacks(self, case: Case) -> list[str]:
        """What the case needs and the target cannot do."""
        if case.family not in self.families:
            return [f"family {case.family}"]
        own = under_policy(case, self.policies.get(case.family))
        fixed = self.fixed.get(case.family, {}).items()
        others = [f"another {key} than {value}" for key, value in fixed if getattr(own.settings(), key) != value]
        if "paged-kv" in self.features_in(case.family):
            config = own.settings()
            if config.device_tokens < config.paged_pool_tokens(max(own.request_lengths(), default=0)):
                others.append("a pool with no room to spare")
        needs = features_of(own) | features_of(case) & {"storage"}  # which a policy may have no key for
        return [*sorted(needs - self.features_in(case.family)), *others]


class Target(ABC):
    capabilities: Capabilities

    @abstractmethod
    def open(self, plan: Plan) -> AbstractContextManager[Session]:
        """Empty caches with the plan's config, model and mode. Raises UsageError if they cannot be set up."""

    def run(self, plan: Plan) -> Trace:
        trace = Trace()
        trace.failure = run_plan(plan, self.open, trace.frames.append, self.sources_of(plan))
        return trace

    def server_options(self, plan: Plan, with_pools: bool) -> dict[str, dict[str, Any]]:
        """For `export`: by role, the options with which a user would start that node, in the engine's own names."""
        raise NotImplementedError

    def sources_of(self, plan: Plan) -> tuple[Path, ...]:
        """Of all the code that the plan puts under test."""
        return self.capabilities.sources

    def plainer(self, family: str, model: ModelName) -> Iterator[tuple[str, "Target"]]:
        """For `bisect`: each thing that the target can turn off, with a target like it that has it off."""
        yield from ()

    def options_to_vary(self) -> dict[str, tuple[OptionValue, ...]]:
        """For `check`: its engine's options, with the values that may be tried unasked."""
        return {}

    def trace_lines(self, is_wanted: bool) -> None:
        """Whether the next runs should say which of its lines they ran, if it can."""
        return

    def close(self) -> None:
        """Ends whatever the target keeps between runs."""
        return
