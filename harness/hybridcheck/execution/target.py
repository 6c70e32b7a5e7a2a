"""The target seam: what a cache under test supplies. The bundled engine uses it like any other."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Literal, get_args

from msgspec import Struct

from hybridcheck.execution.runner import Session, run_plan
from hybridcheck.execution.trace import Plan, Trace
from hybridcheck.schedule.case import Action, Case, Mode
from hybridcheck_reference.config import ModelName

# thresholds: the config keys that are constants upstream. lost-page: `fail` on the pd link. failed-copy: on the others.
# anchors: `anchored_walk`. tiny-host-pages: a host tier for DeepSeek-V4 at other than its real geometry.
Feature = Literal[
    "host",
    "storage",
    "thresholds",
    "mtp",
    "pause",
    "namespace",
    "delay",
    "lost-page",
    "failed-copy",
    "anchors",
    "tiny-host-pages",
]
FEATURES: frozenset[Feature] = frozenset(get_args(Feature))
THRESHOLDS = ("cpu_cache_min_load_tokens", "cpu_cache_min_prompt_tokens", "token_hash_list_size")


class Capabilities(Struct, frozen=True):
    description: str  # what runs, and where; every report carries it
    families: tuple[str, ...]
    models: tuple[ModelName, ...]
    modes: tuple[Mode, ...]
    features: frozenset[Feature]
    # Whether it is held to docs/policy.md. If not, its hits must be safe, and the longest while memory is ample.
    follows_policy: bool = True
    untested: str = ""  # what the way it is run leaves out; every report carries this too
    follows_until_eviction: tuple[str, ...] = ()  # families in which it is held to the policy while memory is ample
    family_features: dict[str, frozenset[Feature]] = {}  # what it can do only in some families

    def features_in(self, family: str) -> frozenset[Feature]:
        return self.features | self.family_features.get(family, frozenset())

    def lacks(self, case: Case) -> list[str]:
        """What the case needs and the target cannot do."""
        if case.family not in self.families:
            return [f"family {case.family}"]
        return sorted(_features_of(case) - self.features_in(case.family))


class Target(ABC):
    capabilities: Capabilities

    @abstractmethod
    def open(self, plan: Plan) -> AbstractContextManager[Session]:
        """Empty caches with the plan's config, model and mode. Raises UsageError if they cannot be set up."""

    def run(self, plan: Plan) -> Trace:
        trace = Trace()
        trace.failure = run_plan(plan, self.open, trace.frames.append)
        return trace

    def plainer(self, family: str, model: ModelName) -> Iterator[tuple[str, "Target"]]:
        """For `bisect`: each thing that the target can turn off, with a target like it that has it off."""
        yield from ()

    def close(self) -> None:
        """Ends whatever the target keeps between runs."""
        return


def _features_of(case: Case) -> set[Feature]:
    config, submits = case.settings(), case.submits().values()
    defaults = type(config)()

    def is_changed(*keys: str) -> bool:
        return any(getattr(config, key, None) != getattr(defaults, key, None) for key in keys)

    used: dict[Feature, object] = {
        "host": config.host_pages,
        "storage": config.has_storage,
        "mtp": config.mtp_step,
        "pause": any(isinstance(step, Action) and step.pause for step in case.steps),
        "namespace": any(submit.namespace for submit in submits),
        "delay": any(submit.delay for submit in submits),
        "lost-page": any("pd" in submit.fail for submit in submits),
        "failed-copy": any(set(submit.fail) - {"pd"} for submit in submits),
        "thresholds": is_changed(*THRESHOLDS),
        "anchors": is_changed("anchored_walk"),
        "tiny-host-pages": config.windowed and config.host_pages and is_changed("page_size", "compress_ratios"),
    }
    return {feature for feature, is_used in used.items() if is_used}
