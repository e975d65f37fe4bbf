import numpy as np
import pytest
import scipy.sparse

import nnkit as nn
from nnkit import errors
from tests.helpers import assert_close, assert_equal

INDICES = [[0, 2, 2], [3, -1, -1], [-1, -1, -1]]
VALUES = [[1.0, 2.0, 3.0], [4.0, np.nan, 9.0], [9.0, 9.0, 9.0]]
DENSE = np.array([[1, 0, 5, 0], [0, 0, 0, 4], [0, 0, 0, 0]])


def test_duplicates_add_and_padding_counts_for_nothing():
    assert_equal(nn.SparseBatch(INDICES, 4, VALUES).to_dense(), DENSE)
    assert_equal(nn.SparseBatch(INDICES[0], 4).to_dense(), [1, 0, 2, 0])
    assert_equal(nn.SparseBatch([], 2).to_dense(), [0, 0])
    assert_equal(nn.SparseBatch(INDICES, 4, VALUES)[[1, 0]].to_dense(), DENSE[[1, 0]])
    assert_equal(nn.SparseBatch([[-1]], 1) @ nn.full((1, 1), np.inf), [[0]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("samples", [np.s_[0], np.s_[:], np.s_[None]], ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_the_product_and_its_gradients_equal_the_dense_ones(dtype, samples, weighted, mode):
    layer = nn.SparseLinear(4, 37).to(dtype).build(0)
    values = nn.tensor(np.array(VALUES)[samples], dtype, requires_grad=True) if weighted else None

    def run(batch, multiply):
        y = multiply(batch)
        wrt = [layer.weight] + ([batch.values] if weighted else [])
        return y, *nn.grad((y * nn.arange(37)).sum(), wrt)

    batch = nn.SparseBatch(np.array(INDICES)[samples], 4, values)
    expected = run(batch, lambda x: x.to_dense().to(dtype) @ layer.weight + layer.bias)
    for ours, dense in zip(mode(run)(batch, layer), expected, strict=True):
        assert ours.dtype.name == dtype
        assert_close(ours, dense, 1e-5 if dtype == "float32" else 1e-2, 1e-4)


def test_new_batches_cause_no_trace_and_bad_ones_are_caught_compiled():
    layer = nn.SparseLinear(4, 2).build(0)
    passed, made = nn.compile(layer), nn.compile(lambda x: layer(nn.SparseBatch(x, 4)))
    for indices in np.array([[[0, 1]], [[3, -1]]]):
        batch = nn.SparseBatch(indices, 4)
        assert_close(passed(batch), layer(batch))
        assert_close(made(indices), layer(batch))
    assert passed.traces == made.traces == 1
    with pytest.raises(IndexError, match="index 4"):
        made(np.array([[4, 0]]))


@pytest.mark.parametrize("kind", ["csr_array", "csr_matrix", "coo_array"])
def test_scipy_round_trip(kind):
    batch = nn.SparseBatch.from_scipy(getattr(scipy.sparse, kind)(DENSE))
    assert batch.indices.tolist() == [[0, 2], [3, -1], [-1, -1]]
    assert_equal(batch.to_dense(), DENSE)
    assert_equal(nn.SparseBatch(INDICES, 4, VALUES).to_scipy().toarray(), DENSE)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: nn.SparseBatch([[4]], 4), IndexError, "index 4 is out of range"),
        (lambda x: nn.SparseBatch([[-2]], 4), IndexError, "index -2 is out of range"),
        (lambda x: nn.SparseBatch([[0.5]], 4), errors.DTypeError, "expected integers"),
        (lambda x: nn.SparseBatch([[0]], 4, [1.0]), errors.ShapeError, "values like them"),
        (lambda x: x @ nn.ones((3, 2)), errors.ShapeError, r"weight of shape \(4, out\)"),
        (lambda x: nn.Linear(4, 2).build()(x), errors.DTypeError, "with nn.SparseLinear"),
        (lambda x: nn.ones(4) + x, errors.DTypeError, "got a SparseBatch"),
        (lambda x: nn.SparseLinear(4, 2).build()(DENSE), errors.DTypeError, "dense input"),
    ],
)
def test_misuse_is_explained(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(nn.SparseBatch(INDICES, 4))
