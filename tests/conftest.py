import pytest

import nnkit as nn


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    """Wraps a function so that one test covers both ways of running it."""
    return nn.compile if request.param == "compiled" else lambda function: function
