import pytest

import nnkit as nn


@pytest.fixture(params=[1, 3])
def threads(request):
    before = nn.get_num_threads()
    nn.set_num_threads(request.param)
    yield
    nn.set_num_threads(before)
