import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from tests.helpers import assert_equal


def test_memory_is_shared_both_ways():
    array = np.arange(6.0).reshape(2, 3)
    returned = np.from_dlpack(nn.from_dlpack(array.T))
    assert np.shares_memory(array, returned)
    assert_equal(returned, array.T)


def test_bfloat16_passes_although_numpy_cannot_export_it():
    x = nn.tensor([1.5, -2.0], "bfloat16")
    twin = nn.from_dlpack(x)
    assert twin.dtype == x.dtype
    assert np.shares_memory(np.asarray(twin), np.asarray(x))


def test_a_foreign_write_reaches_only_the_tensor_that_was_exported():
    model, zeros = nn.Linear(2, 2).build(0), nn.zeros(3)
    twin = model.copy()
    with nn.no_grad():
        np.from_dlpack(model.weight)[:] = 7
    np.from_dlpack(zeros)[0] = 1
    assert (model.weight == 7).all()
    assert not (twin.weight == 7).any()
    assert_equal(zeros, [1, 0, 0])


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(errors.GradientError, match="detach"):
        np.from_dlpack(nn.tensor([1.0], requires_grad=True))
    for producer in ([1.0], np.ones(1, complex)):
        with pytest.raises(errors.DTypeError):
            nn.from_dlpack(producer)


def test_tensor_copies_even_a_tensor():
    array = np.ones(2)
    copy = nn.tensor(nn.from_dlpack(array))
    array[:] = 9
    assert_equal(copy, [1, 1])


def test_a_reversed_tensor_is_exported_with_positive_strides():
    exported = np.from_dlpack(nn.arange(3).flip())
    assert (exported.tolist(), exported.strides) == ([2, 1, 0], (8,))
