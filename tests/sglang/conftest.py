from contextlib import closing

import pytest
from scheduler_cases import PYTHON

from engines import planted
from hybridcheck.targets import open_target

CORE = "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"


@pytest.fixture(scope="session")
def sglang():
    with closing(open_target("sglang", PYTHON)) as target:
        yield target


@pytest.fixture(scope="session")
def python_core():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv(CORE, "python")
        target = open_target("sglang", PYTHON)
    with closing(target):
        yield target


@pytest.fixture
def changed(python_core, monkeypatch):
    monkeypatch.setenv(CORE, "python")
    return lambda file, *change: planted(python_core, "sglang", PYTHON, f"srt/{file}", *change)
