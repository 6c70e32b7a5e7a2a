"""What keeps a new family or target to a few files. `make lint` holds the layers."""

import re

from hybridcheck_reference.config import CONFIGS
from hybridcheck_reference.families import FAMILIES
from support import ROOT

HARNESS = ROOT / "harness/hybridcheck"
SOURCES = [path for folder in ("harness", "reference", "engine") for path in (ROOT / folder).rglob("*.py")]


def files_with(pattern):
    return {"/".join(path.relative_to(ROOT).parts[2:]) for path in SOURCES if re.search(pattern, path.read_text())}


def test_the_top_level_has_five_modules_and_the_page_has_every_folder():
    assert {path.stem for path in HARNESS.glob("*.py")} == {
        "__init__",
        "__main__",
        "bench",
        "pytest_plugin",
        "search_tests",
    }
    page = (ROOT / "docs/architecture.md").read_text().partition("## The harness")[2].partition("\n## ")[0]
    listed = {name for row in page.splitlines() for name in re.findall(r"`(\w+)/`", row.partition(" | ")[0])}
    assert listed == {path.parent.name for path in HARNESS.glob("*/__init__.py")}


def test_only_the_families_and_the_policies_own_files_tell_families_apart():
    names = "|".join(FAMILIES)
    classes = "|".join(kind.__name__ for kind in CONFIGS.values())
    switch = rf"""(==|!=| in) \(?"({names})"|"({names})":|(isinstance|issubclass)\(.*({classes})| is ({classes})"""
    assert files_with(switch) == {
        "checks/policies.py",
        "schedule/generate/configs.py",
        "execution/declarations.py",
        "drivers/lightllm/__init__.py",
        "drivers/sglang/__init__.py",
        "models.py",
        "weights/witness.py",
        "rules/lightllm/cache.py",
        "rules/lightllm/device.py",
        "rules/sglang/cache.py",
        "rules/sglang/device.py",
        "stack.py",
    }


def test_only_one_file_looks_inside_a_targets_name():
    looks = r"""(target|spec|\.head)\b[^\n]*(partition|startswith|removeprefix)\("[a-z]*:|\.head (==|in)|"launch:"""
    assert files_with(looks) == {"targets/spec.py"}
