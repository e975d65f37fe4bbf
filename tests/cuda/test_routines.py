"""Linear algebra and callbacks: CuPy does not raise, and a GPU runs past a failed check."""

import pytest

import nnkit as nn
from tests.autograd.test_linalg import FAILING, assert_a_failed_step_changes_nothing
from tests.helpers import assert_close
from tests.jit.test_callback import assert_an_exception_keeps_its_place, assert_it_differentiates


@pytest.mark.parametrize("name", FAILING)
def test_a_singular_matrix_raises(name, cuda):
    with pytest.raises(nn.errors.LinAlgError, match=name):
        FAILING[name][0](nn.zeros((2, 2), device=cuda))


def test_a_singular_determinant_has_a_gradient(cuda):
    a = nn.tensor([[1.0, 2.0], [2.0, 4.0]], device=cuda, requires_grad=True)
    assert_close(nn.grad(nn.linalg.det(a), a), [[4, -2], [-2, 1]])


def test_a_failed_step_changes_nothing(mode, cuda):
    assert_a_failed_step_changes_nothing(nn.linalg.cholesky, mode, cuda)


def test_callbacks(mode, cuda):
    assert_it_differentiates(mode, cuda)
    assert_an_exception_keeps_its_place(mode, cuda, KeyError("mine"))
