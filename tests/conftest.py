import os

import pytest

import nnkit as nn


@pytest.fixture(scope="session", autouse=True)
def _kernel_cache(tmp_path_factory):
    """Keeps the tests out of the user's own cache, unless one is chosen."""
    os.environ.setdefault("NNKIT_CACHE", str(tmp_path_factory.mktemp("kernels")))


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    """Wraps a function so that one test covers both ways of running it."""
    return nn.compile if request.param == "compiled" else lambda function: function
