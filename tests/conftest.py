import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which is not part of the project."""
    root = os.environ.get("FRCNN_TEST_DATA")
    if not root:
        pytest.skip("FRCNN_TEST_DATA is not set")
    return Path(root).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
