from contextlib import closing

import pytest
from vllm_cases import PYTHON

from hybridcheck.targets import open_target


@pytest.fixture(scope="session")
def vllm():
    with closing(open_target("vllm", PYTHON)) as target:
        yield target
