"""PyTorch's tensors as arguments of a compiled function."""

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from tests.helpers import assert_close

torch = pytest.importorskip("torch")


def test_they_reach_a_model_as_they_do_uncompiled():
    model = nn.Linear(4, 2).build(0)
    compiled = nn.compile(lambda x: model(x) * isinstance(x, torch.Tensor) / x.shape[0])
    for x in (torch.arange(8.0).reshape(2, 4), torch.arange(8.0).reshape(4, 2).T):
        assert_close(compiled(x), model(x) / 2)
    assert compiled.traces == 1


@pytest.mark.parametrize(
    "function", [lambda x: x.std(), lambda x: x / 255, lambda x: x.dtype == torch.float32]
)
def test_their_own_operations_are_refused(function):
    x = torch.arange(4.0)
    with pytest.raises(errors.CompileError, match=r"pass np.asarray\(x\)"):
        nn.compile(function)(x)
    assert_close(nn.compile(function)(np.asarray(x)), function(np.asarray(x)))
