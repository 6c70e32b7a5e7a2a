"""What a case may need beyond a plain prefix cache."""

from typing import Literal, get_args

from hybridcheck.schedule.case import Action, Case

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
        "failed-copy": any(set(submit.fail) - {"pd"} for submit in submits),
        "thresholds": is_changed(*THRESHOLDS),
        "anchors": is_changed("anchored_walk"),
        "tiny-host-pages": config.windowed and config.host_pages and is_changed("page_size", "compress_ratios"),
    }
    return {feature for feature, is_used in used.items() if is_used}
