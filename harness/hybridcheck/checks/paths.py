"""Which paths a target can take, and which a run took."""

from collections import Counter

from hybridcheck.checks.policies import POLICIES
from hybridcheck.checks.run import Run
from hybridcheck.execution.target import Capabilities
from hybridcheck.schedule.case import Mode
from hybridcheck.schedule.paths import PATHS
from hybridcheck_reference.config import config_class
from hybridcheck_reference.events import Finished, Moved, Paused, Planned, Ran, Rewound


def possible_paths(capabilities: Capabilities, family: str, modes: tuple[Mode, ...]) -> list[str]:
    config = config_class(family, capabilities.policies.get(family))
    traits = {
        "pd": "pd" in modes,
        "recurrent": config.recurrent,
        "windowed": config.windowed,
        "rewindable": not config.recurrent and not config.family.is_compressed,  # as a rule, the others start again
        "policy": capabilities.follows_policy,
        "rules": capabilities.follows_policy or family in capabilities.follows_until_eviction,
    }
    have = {*capabilities.features_in(family), *POLICIES[config.policy].traits}
    have.update(trait for trait, holds in traits.items() if holds)
    return [path for path, needs in PATHS.items() if needs <= have]


def count_paths(run: Run) -> Counter[str]:
    """The paths that events show. The cache rules count evictions and the like, once they have confirmed them."""
    paths: Counter[str] = Counter()
    config = run.plan.config
    sessions: Counter[str] = Counter()
    for name, outcome in run.outcomes.items():
        request = run.plan.requests[name]
        sessions[request.session] += bool(request.session)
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
            paths["hit under an adapter"] += bool(request.lora and stay.loaded)
            paths["hit over media"] += any(item.start < stay.loaded for item in request.media)
            paths["session hit"] += sessions[request.session] > 1 and hits.device > 0
            if hits.device and config.recurrent:
                paths["small-page hit" if hits.device % config.big_page_tokens else "big-page hit"] += 1

    last_page: dict[str, int] = {}
    planned: dict[tuple[str, str], int] = {}  # in which step of the schedule
    for step, event in run.decisions:
        match event:
            case Planned(chunks=chunks):
                planned |= {(event.worker, chunk.request): step for chunk in chunks}
            case Rewound():
                paths["rewind in place"] += 1
            case Finished(reason="stop", worker=run.plan.decode_role):
                paths["early stop"] += 1
            case Moved(link="load", ok=False):
                paths["failed load"] += 1
            case Ran(chunks=chunks):
                if planned:
                    for chunk in chunks:
                        between = run.plan.steps[planned.get((event.worker, chunk.request), step) : step]
                        paths["disrupted step in flight"] += any(
                            each != "drain" and each.subject == chunk.request and not each.until for each in between
                        )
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
