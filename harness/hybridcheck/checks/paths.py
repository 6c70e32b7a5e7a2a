"""The paths through a cache that a run can be seen to take. A cache that always misses gives perfect tokens too."""

from collections import Counter

from hybridcheck.checks.run import Run
from hybridcheck.execution.target import Capabilities
from hybridcheck.schedule.case import Mode
from hybridcheck_reference.config import FAMILIES, SGLangConfig
from hybridcheck_reference.events import Finished, Moved, Paused, Ran

# Each path, with the features, mode or kind of state that it needs.
PATHS: dict[str, set[str]] = {
    "cold": set(),
    "device hit": set(),
    "big-page hit": {"recurrent", "policy"},
    "small-page hit": {"recurrent", "policy"},
    "host restore": {"host"},
    "disk restore": {"storage"},
    "concurrency": set(),
    "pause": set(),
    "abort": set(),
    "draft rejection": {"mtp"},
    "device eviction": {"policy"},
    "host eviction": {"host", "policy"},
    "slot steal": {"recurrent", "policy"},
    "tail fallback": {"recurrent", "policy"},
    "window eviction": {"windowed", "policy"},
    "branch point": {"windowed", "rules"},
    "tombstone revived": {"windowed", "rules"},
    "damaged file": {"storage", "policy"},
    "failed transfer": {"lost-page"},
    "reordered pages": {"pd", "delay"},
    "decode-side hit": {"pd"},
    "decode-side host restore": {"pd", "hicache", "host"},
    "decode-side disk restore": {"pd", "hicache", "storage"},
    "cache hit": {"server"},
    "hit against a cold run": {"server"},
    "slot restore": {"server"},
    "broken promise": {"pd", "hicache", "storage", "policy"},
}
# A search that never took one of these has not done its job.
REQUIRED = list(PATHS)[: list(PATHS).index("draft rejection") + 1]


def possible_paths(capabilities: Capabilities, family: str, modes: tuple[Mode, ...]) -> list[str]:
    traits = {
        "pd": "pd" in modes,
        "recurrent": FAMILIES[family].recurrent,
        "windowed": FAMILIES[family].windowed,
        "hicache": issubclass(FAMILIES[family], SGLangConfig),
        "policy": capabilities.follows_policy,
        "rules": capabilities.follows_policy or family in capabilities.follows_until_eviction,
    }
    have = {*capabilities.features_in(family), *(trait for trait, holds in traits.items() if holds)}
    return [path for path, needs in PATHS.items() if needs <= have]


def count_paths(run: Run) -> Counter[str]:
    """The paths that events show. The cache rules count evictions and the like, once they have confirmed them."""
    paths: Counter[str] = Counter()
    config = run.plan.config
    for outcome in run.outcomes.values():
        for role, stay in outcome.stays.items():
            if stay.admitted_step is None:
                continue
            hits = stay.reused
            if role == "decode":
                paths["decode-side hit"] += hits.device > 0
                paths["decode-side host restore"] += hits.host > 0
                paths["decode-side disk restore"] += hits.storage > 0
                continue
            paths["cold"] += stay.loaded == 0
            paths["device hit"] += hits.device > 0
            paths["host restore"] += hits.host > 0
            paths["disk restore"] += hits.storage > 0
            if hits.device and config.recurrent:
                paths["small-page hit" if hits.device % config.big_page_tokens else "big-page hit"] += 1

    last_page: dict[str, int] = {}
    for _, event in run.events:
        match event:
            case Ran(chunks=chunks):
                paths["concurrency"] += len(chunks) > 1
                paths["draft rejection"] += sum(chunk.num_slots > chunk.end - chunk.start for chunk in chunks)
            case Paused():
                paths["pause"] += 1
            case Finished(reason="abort", worker=run.plan.decode_role):
                paths["abort"] += 1
            case Moved(ok=False):
                paths["failed transfer"] += 1
            case Moved(link="pd", page_kind="kv" | "linear_att_state"):
                paths["reordered pages"] += event.start < last_page.get(event.request, 0)
                last_page[event.request] = event.start
    return +paths
