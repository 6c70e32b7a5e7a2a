import pytest
from checkouts import CURRENT, unpack_into


@pytest.fixture
def unpack(tmp_path_factory, lightllm_repo):
    return lambda commit=CURRENT, edits=(): unpack_into(
        tmp_path_factory.mktemp("checkout"), lightllm_repo, commit, edits
    )
