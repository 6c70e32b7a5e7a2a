"""A search as pytest tests, one for each seed, so that pytest-xdist can spread it over machines.

pytest --pyargs hybridcheck.search_tests --hybridcheck-seeds 0:16 -d --tx socket=a:8888 --tx socket=b:8888
"""

from collections.abc import Callable

import pytest

from hybridcheck.bench import Bench
from hybridcheck.reports.document import document_of


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    first, _, end = metafunc.config.getoption("hybridcheck_seeds").partition(":")
    if not (first.isdigit() and end.isdigit() and int(first) < int(end)):
        raise pytest.UsageError("--hybridcheck-seeds is not a range; write it like 0:16")
    metafunc.parametrize("seed", range(int(first), int(end)))


def test_search(
    hybridcheck_target: Bench, seed: int, pytestconfig: pytest.Config, record_property: Callable[[str, object], None]
) -> None:
    report = hybridcheck_target._search(seed, pytestconfig.getoption("hybridcheck_schedules"))
    record_property("hybridcheck", document_of(report).encode())
    hybridcheck_target._require_search(report)
