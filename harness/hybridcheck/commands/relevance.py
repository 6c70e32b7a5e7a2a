"""What a change's own words say of which cases will reach it. It decides only the order of the work."""

import re
from collections.abc import Sequence

from hybridcheck.changes.change import Change
from hybridcheck.schedule.case import Case
from hybridcheck.schedule.features import features_of
from hybridcheck.schedule.files import CaseFile

# By what a case may have: the words that engines use for its code.
WORDS = {
    "host": "host|offload|hicache|cpu_cache|multi_level|connector",
    "storage": "storage|disk|prefetch",
    "mtp": "mtp|spec_|speculat|draft|eagle",
    "pause": "pause|preempt|retract",
    "lora": "lora",
    "media": "multimodal|mm_|image",
    "priority": "priorit",
    "sessions": "session",
    "tp": "tp_|rank",
    "dp": "dp_",
    "pd": "pd_|disagg|nixl|mooncake|trans(fer)?_",
    "recurrent": "mamba|linear|gdn|ssm|conv_",
    "window": "swa|window",
    "compressed": "v4|compress",
}


def by_relevance(files: Sequence[CaseFile], change: Change) -> list[CaseFile]:
    """Those that have most of what the changed paths, functions and lines name come first, and the short ones."""
    places = (f"{need.path} {need.function} {change.line(need.side, need.path, need.line)}" for need in change.needs)
    text = " ".join(places).lower()
    named = {trait for trait, words in WORDS.items() if re.search(words, text)}
    return sorted(files, key=lambda file: (-len(named & _traits(file.case)), sum(file.case.request_lengths())))


def _traits(case: Case) -> set[str]:
    config = case.settings()
    has = {"pd": "pd" in case.modes, "recurrent": config.recurrent, "window": config.windowed}
    has["compressed"] = config.family.is_compressed
    return {*features_of(case), *(trait for trait, is_there in has.items() if is_there)}
