import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit import functional as F
from tests.helpers import assert_close, assert_equal


@pytest.mark.parametrize(
    ("compute", "dtype"),
    [
        (lambda: nn.tensor([1.0]), "float32"),
        (lambda: nn.tensor(np.ones(1)), "float64"),
        (lambda: nn.tensor([1, 2]), "int64"),
        (lambda: nn.ones(1) * np.float64(2), "float32"),
        (lambda: np.ones(1) * nn.ones(1, "bfloat16"), "bfloat16"),
        (lambda: nn.ones(1, "float16") + nn.ones(1, "bfloat16"), "float32"),
        (lambda: nn.ones(1, "float16") + nn.ones(1, "int64"), "float16"),
        (lambda: nn.ones(1, "int8") + 1, "int8"),
        (lambda: nn.ones(1, "int8") + nn.ones(1, "uint8"), "int16"),
        (lambda: nn.ones(1, "int8") * 0.5, "float32"),
        (lambda: nn.ones(1, "int64") / 2, "float32"),
        (lambda: nn.ones(1, "bool") + 1, "int64"),
        (lambda: nn.exp(np.ones(1)), "float32"),
        (lambda: nn.arange(0, 1, 0.25), "float32"),
    ],
)
def test_promotion(compute, dtype):
    assert compute().dtype.name == dtype


@pytest.mark.parametrize(
    ("compute", "operand", "expected"),
    [
        (lambda x: x.sum(), nn.ones(1000, "bfloat16"), 1000),
        (lambda x: x.sum(0), nn.tensor(np.full((10**6, 2), 0.1, "float32")), [1e5, 1e5]),
        (lambda x: x / 8e4, nn.full(1, 40000, "float16"), [0.5]),
        (lambda x: x.mean(), nn.full(4, 60000, "float16"), 60000),
        (F.softmax, nn.tensor([-20000.0, -20001.0]), [0.7310586, 0.2689414]),
        (lambda x: x.argmax(), nn.tensor([1, np.nan, 2, np.nan]), 1),
        (lambda x: F.cross_entropy(x, [0, -100]), nn.zeros((2, 2)), np.log(2)),
        (lambda x: F.cross_entropy(x, [0]), nn.tensor([[0, -np.inf]]), 0),
        (lambda x: F.cross_entropy(x, [[1.0, 0.0]]), nn.tensor([[0, -np.inf]]), 0),
        (lambda x: nn.arange(10, 0, -4) + x, nn.tensor(0), [10, 6, 2]),
    ],
)
def test_known_values(compute, operand, expected, mode):
    assert_close(mode(compute)(operand), expected)


@pytest.mark.parametrize(
    ("compute", "values", "expected"),
    [
        (lambda x: (x[[0, 0]] * [0.2, 0.3]).sum(), [1.0, 2.0], [0.5, 0]),
        (lambda x: x.max(), [0.6, 0.6, 0.3], [0.5, 0.5, 0]),
        (lambda x: F.relu(x).sum() + abs(x).sum(), [0.0], [0]),
        (lambda x: (x**0.0 + 0.0**x).sum(), [0.0], [0]),
        (lambda x: F.cross_entropy(x, [-100]) + 1, [[0.0, 0.0]], [[0, 0]]),
        (lambda x: x[:1].sum() + x[2:].sum(), [1.0, 2.0, 3.0], [1, 0, 1]),
    ],
)
def test_known_gradients(compute, values, expected, mode):
    gradient = mode(lambda x: nn.grad(compute(x), x))
    for _ in range(2):
        assert_close(gradient(nn.tensor(values, requires_grad=True)), expected)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: x + nn.ones(3), errors.ShapeError, r"\(3, 4\) and \(3,\)"),
        (lambda x: x @ x, errors.ShapeError, "cannot multiply"),
        (lambda x: x.reshape(5, -1), errors.ShapeError, "12 elements"),
        (lambda x: x.sum(2), errors.ShapeError, "axis 2"),
        (lambda x: x[:0].max(0), errors.ShapeError, "needs an element"),
        (lambda x: x.transpose(0, 1), errors.ArgumentError, "swapaxes"),
        (lambda x: nn.concatenate([x, x.T]), errors.ShapeError, "only along axis 0"),
        (lambda x: x[3], IndexError, "index 3 is out of range for axis 0"),
        (lambda x: x[:, (x[0] * -5).to("int64")], IndexError, "index -5 .* axis 1"),
        (lambda x: x[0, 0, 0], IndexError, "too many"),
        (lambda x: x[x], errors.DTypeError, "as an index"),
        (lambda x: x.__setitem__(0, 1), errors.DTypeError, "tensors are values"),
        (lambda x: x & x, errors.DTypeError, "bool or integer"),
        (lambda x: x.to("uint8") + 300, errors.PrecisionError, "300 does not fit"),
        (lambda x: nn.tensor([1, 300], "uint8"), errors.PrecisionError, "300 does not fit"),
        (lambda x: nn.where(x > 0, x.to("float16"), -1e9), errors.PrecisionError, "float16"),
        (lambda x: x + "1", errors.DTypeError, "got str"),
        (lambda x: x + [[1], [2, 3]], errors.ShapeError, "rectangular"),  # noqa: RUF005
        (lambda x: nn.where(x, 1, 0), errors.DTypeError, "bool condition"),
        (lambda x: F.mse_loss(x[0], x[0, :, None]), errors.ShapeError, "reshape it"),
        (lambda x: F.mse_loss(x, x, "avg"), errors.ArgumentError, "reduction"),
        (lambda x: F.layer_norm(x, 3), errors.ShapeError, r"ends in \(3,\)"),
        (lambda x: F.dropout(x, 1.5), errors.ArgumentError, "between 0 and 1"),
    ],
)
def test_misuse_is_explained(misuse, error, message, mode):
    with pytest.raises(error, match=message):
        mode(misuse)(nn.ones((3, 4)))


@pytest.mark.parametrize("seed", range(200))
def test_random_keys_index_as_in_numpy(seed):
    rng = np.random.default_rng(seed)
    items = [
        0,
        -1,
        None,
        slice(None),
        slice(1, None, 2),
        [1, 0],
        [[0], [1]],
        np.array([True, False]),
    ]
    key = [items[n] for n in rng.integers(0, len(items), rng.integers(1, 4))]
    key.insert(rng.integers(0, len(key) + 1), ...)
    array = np.arange(8).reshape(2, 2, 2)
    assert_equal(nn.tensor(array)[tuple(key)], array[tuple(key)])
