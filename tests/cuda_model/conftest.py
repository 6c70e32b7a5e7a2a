import sys

import pytest


@pytest.fixture(autouse=True)
def under_the_model():
    if "cuda_model.installed" not in sys.modules:
        pytest.skip("needs the model of CUDA, which `make test-cuda-model` installs")
