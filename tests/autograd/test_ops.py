import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit import functional as F
from tests.helpers import assert_close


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
        (lambda x: x.cumsum()[-1], nn.ones(1000, "bfloat16"), 1000),
        (lambda x: x @ x, nn.ones(1000, "bfloat16"), 1000),
        (lambda x: x.norm(), nn.full(4, 300, "float16"), 600),
        (lambda x: x.var(), nn.tensor([1e4, 1e4 + 1]), 0.25),
        (
            lambda x: x.logsumexp(1),
            nn.tensor([[-np.inf] * 2, [1e3, 1e3]]),
            [-np.inf, 1e3 + np.log(2)],
        ),
        (lambda x: F.mse_loss(x, [1.001]), nn.ones(1, "bfloat16"), 1e-6),
        (lambda x: F.binary_cross_entropy(x, [1.0, 0.0]), nn.tensor([0.0, 1.0]), 100),
        (lambda x: x.nan_to_num(), nn.tensor([np.nan, np.inf], "float16"), [0, 65504]),
        (lambda x: x.round(1), nn.tensor([0.25, 1.26]), [0.2, 1.3]),
        (lambda x: x.index_assign([0, 0], [5, 6]), nn.zeros(2), [6, 0]),
        (lambda x: x.index_assign(x > 0, -1), nn.tensor([0.0, 2.0]), [0, -1]),
        (lambda x: nn.stack(x.chunks((1, 2))), nn.arange(6).reshape(2, 3), [[[0, 1]], [[3, 4]]]),
        (lambda x: nn.concatenate(x.split(size=2)[::-1]), nn.arange(5), [4, 2, 3, 0, 1]),
        (lambda x: nn.linspace(1, 50, 50, "int64") - x, nn.arange(50), np.ones(50)),
        (lambda x: nn.logaddexp(x, -20.0) * 1e9, nn.zeros(()), np.exp(-20) * 1e9),
        (lambda x: nn.logaddexp(x, x), nn.tensor([-np.inf, np.inf]), [-np.inf, np.inf]),
        (lambda x: x.round(10), nn.tensor([1e300], "float64"), [1e300]),
        (lambda x: F.pad(x, (-1, 1)), nn.arange(3), [1, 2, 0]),
        (lambda x: x.index_assign(slice(None), [[1, 2]]), nn.arange(2), [1, 2]),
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
        (lambda x: x.norm() + x.std() + F.rmse_loss(x, [0, 0]), [0.0, 0.0], [0, 0]),
        (lambda x: F.normalize(x, axis=0).sum() * 1e-12, [0.0, 0.0], [1, 1]),
        (lambda x: (F.sigmoid(x) + F.softplus(x) + F.elu(x)).sum(), [-200.0, 200.0], [0, 2]),
        (lambda x: F.binary_cross_entropy_with_logits(x, [1.0]), [0.0], [-0.5]),
        (lambda x: nn.zeros(1).index_assign([0, 0], x).sum(), [1.0, 2.0], [0, 1]),
        (lambda x: (x * x).chunks(1)[1].sum(), [1.0, 2.0, 3.0], [0, 4, 0]),
        (lambda x: F.fake_quantize(x, 1.0, 0, 0, 3).sum(), [0.4, 9.0], [1, 0]),
        (lambda x: F.binary_cross_entropy(x, [1.0, 0.0]), [0.0, 1.0], [-5e11, 5e11]),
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
        (lambda x: nn.split(x, 2), errors.ArgumentError, "sections=2 or size=2"),
        (lambda x: x.split(sections=2), errors.ShapeError, "2 equal sections"),
        (lambda x: x.repeat(2, 3), errors.ArgumentError, "tile"),
        (lambda x: x.pad(3, "reflect"), errors.ShapeError, "at most 2"),
        (lambda x: x.pad(1, "mirror"), errors.ArgumentError, "mirror"),
        (lambda x: x.topk(5), errors.ShapeError, "k from 0"),
        (lambda x: x.chunks(2), errors.ShapeError, "each axis"),
        (lambda x: nn.einsum("ij,jk", x, x), errors.ShapeError, "differ in size"),
        (lambda x: nn.einsum("ij->ik", x), errors.ArgumentError, "output label"),
        (lambda x: nn.one_hot(x.to("int64"), 1), IndexError, "index 1"),
        (lambda x: x.index_assign((x.to("int64") * 3,), 0), IndexError, "index 3"),
        (lambda x: F.binary_cross_entropy(x * 2, x), errors.ArgumentError, "with_logits"),
        (lambda x: x.to("int8").index_assign(0, 300), errors.PrecisionError, "300"),
        (lambda x: nn.arange(0, 300, 100, "int8"), errors.PrecisionError, "200"),
        (lambda x: nn.tensor([1e5], "float16"), errors.PrecisionError, "float16"),
        (lambda x: x.norm(1), errors.ArgumentError, "matrix norm"),
        (lambda x: x[3], IndexError, "index 3 is out of range for axis 0"),
        (lambda x: x[:, (x[0] * -5).to("int64")], IndexError, "index -5 .* axis 1"),
        (lambda x: x[0, 0, 0], IndexError, "too many"),
        (lambda x: x[x], errors.DTypeError, "as an index"),
        (lambda x: x.__setitem__(0, 1), errors.DTypeError, "tensors are values"),
        (lambda x: x & x, errors.DTypeError, "bool or integer"),
        (lambda x: x.to("uint8") + 300, errors.PrecisionError, "300, which does not"),
        (lambda x: nn.tensor([1, 300], "uint8"), errors.PrecisionError, "300, which does not"),
        (lambda x: nn.where(x > 0, x.to("float16"), -1e9), errors.PrecisionError, "float16"),
        (lambda x: x + "1", errors.DTypeError, "got str"),
        (lambda x: x + [[1], [2, 3]], errors.ShapeError, "rectangular"),  # noqa: RUF005
        (lambda x: nn.where(x, 1, 0), errors.DTypeError, "bool condition"),
        (lambda x: F.mse_loss(x[0], x[0, :, None]), errors.ShapeError, "target.reshape"),
        (lambda x: F.mse_loss(x, x, "avg"), errors.ArgumentError, "reduction"),
        (lambda x: F.layer_norm(x, 3), errors.ShapeError, r"ends in \(3,\)"),
        (lambda x: F.dropout(x, 1.5), errors.ArgumentError, "between 0 and 1"),
    ],
)
def test_misuse_is_explained(misuse, error, message, mode):
    with pytest.raises(error, match=message):
        mode(misuse)(nn.ones((3, 4)))
