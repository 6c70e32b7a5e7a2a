"""What a case may need beyond a plain prefix cache."""

from typing import Literal, get_args

from hybridcheck.schedule.case import Action, Case
from hybridcheck_reference.config import Config

# thresholds: the config keys that are constants upstream. lost-page: `fail` on the pd link. failed-copy: on the others,
# and failed-disk: on those of storage alone. tight-drafts: a request that leaves less room than two steps of drafts.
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
    "failed-disk",
    "tight-drafts",
    "tp",
    "dp",
]
FEATURES: frozenset[Feature] = frozenset(get_args(Feature)) - {"tp", "dp"}  # those of one GPU
THRESHOLDS = ("cpu_cache_min_load_tokens", "cpu_cache_min_prompt_tokens", "token_hash_list_size")


def draft_room_tokens(config: Config) -> int:
    return 2 * (config.mtp_step + 1) if config.mtp_step else 0


def features_of(case: Case) -> set[Feature]:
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
        "failed-copy": any("offload" in submit.fail for submit in submits),
        "failed-disk": any(submit.fail.keys() & {"backup", "prefetch"} for submit in submits),
        "tight-drafts": config.mtp_step
        and max(case.request_lengths(), default=0) + draft_room_tokens(config) > config.device_tokens,
        "tp": max(config.tp, config.tp_of("decode")) > 1,
        "dp": config.dp > 1,
        "thresholds": is_changed(*THRESHOLDS),
        "anchors": is_changed("anchored_walk"),
        "tiny-host-pages": config.windowed and config.host_pages and is_changed("page_size", "compress_ratios"),
    }
    return {feature for feature, is_used in used.items() if is_used}
