"""Whether a change has fixed a defect of its base, or only moved a pool off the edge that the defect needs."""

from collections.abc import Collection

from hybridcheck.core.findings import Finding
from hybridcheck.schedule.case import without_expectations
from hybridcheck.schedule.files import with_config
from hybridcheck.subjects.experiments import CannotReplay, Experiments, Variant
from hybridcheck.subjects.results import Result
from hybridcheck.subjects.single import SingleTarget

PAGES_AROUND = 6


def is_alike(finding: Finding, other: Finding) -> bool:
    """A crash's signature has its file, its function and its line's text in it, all of which a refactor may change."""
    if finding.signature == other.signature:
        return True
    is_same_type = finding.signature.split(".")[:2] == other.signature.split(".")[:2]
    return finding.kind == other.kind == "crash" and is_same_type and finding.step == other.step


def stays_away(tree: SingleTarget, result: Result, gone: Finding, set_keys: Collection[str]) -> bool:
    """Whether the tree is free of it with slightly smaller and larger pools too."""
    case, config = without_expectations(result.case), result.case.settings()
    experiments = Experiments(tree, result, set_keys)
    key, size, step = "device_tokens", config.device_tokens, config.page_tokens
    if blocks := case.config.get("num_gpu_blocks_override"):
        key, size, step = "num_gpu_blocks_override", blocks, 1
    for distance in range(1, PAGES_AROUND + 1):
        for other in (size - distance * step, size + distance * step):
            try:
                replay = experiments.run(Variant(with_config(case, {key: other}), result.mode))
            except CannotReplay:
                continue
            if any(is_alike(finding, gone) for finding in replay.findings):
                return False
    return True
