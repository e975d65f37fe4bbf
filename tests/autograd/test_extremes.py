"""Infinities, the ends of each dtype's range, and results near zero."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit import functional as F
from nnkit.backends import allocation
from tests.helpers import assert_close, assert_equal

INF = np.inf


def with_gradient(function):
    def both(x):
        y = function(x)
        return y, nn.grad(y.sum(), x)

    return both


def logits_loss(target, **options):
    return lambda x: F.binary_cross_entropy_with_logits(x, target, reduction="none", **options)


@pytest.mark.parametrize(
    ("function", "operand", "value", "gradient"),
    [
        (logits_loss([0, 1, 1, 0]), [-INF, INF] * 2, [0, 0, INF, INF], [0, 0, -1, 1]),
        (logits_loss([1, 0], weight=[0, 0]), [-INF, INF], [0, 0], [0, 0]),
        (logits_loss([1, 0], pos_weight=[0, 2]), [-INF, -INF], [0, 0], [0, 0]),
        (lambda x: F.cross_entropy(x, [0]), [[0, -INF]], 0, [[0, 0]]),
        (lambda x: F.cross_entropy(x, [1]), [[0, -INF]], INF, [[1, -1]]),
        (lambda x: F.cross_entropy(x, [1], [1, 0]), [[0, -INF]], 0, [[0, 0]]),
        (lambda x: F.cross_entropy(x, [-100]), [[-INF, -INF]], 0, [[0, 0]]),
        (lambda x: F.cross_entropy(x, [0]), [[np.nan]], np.nan, [[np.nan]]),
        (
            lambda x: F.cross_entropy(x, [0]),
            [[50, 0]],
            np.exp(-50),
            np.exp(-50) * np.array([[-1, 1]]),
        ),
        (lambda x: F.nll_loss(x, [1], [1, 0]), [[0, -INF]], 0, [[0, 0]]),
        (
            lambda x: F.log_softmax(x)[0],
            [18, 0, 0],
            -3.045996e-8,
            np.array([2, -1, -1]) * 1.522998e-8,
        ),
        (lambda x: x.logsumexp(), [0, -50], np.exp(-50), [1, np.exp(-50)]),
        (lambda x: x.logsumexp(1), [[-INF, -INF], [0, -INF]], [-INF, 0], [[0, 0], [1, 0]]),
        (lambda x: x.logsumexp(), [INF, np.nan], np.nan, [np.nan] * 2),
        (lambda x: F.normalize(x, axis=0), [3e20, 4e20], [0.6, 0.8], [3.2e-22, -2.4e-22]),
        (lambda x: x.norm(), [3e-30, 4e-30], 5e-30, [0.6, 0.8]),
        (lambda x: x.std(), [-1e30, 1e30], 1e30, [-0.5, 0.5]),
        (lambda x: F.rms_norm(x, 2), [1e30, 1e30], [1, 1], [0, 0]),
        (lambda x: F.layer_norm(x, 2), [-(2.0**99), 2.0**99], [-1, 1], [0, 0]),
    ],
)
def test_limits(function, operand, value, gradient, mode):
    y, slope = mode(with_gradient(function))(nn.tensor(operand, "float32", requires_grad=True))
    assert_close(y, value, atol=0)
    assert_close(slope, gradient, atol=1e-36)


@pytest.mark.parametrize(
    "activation",
    [
        *(F.relu, F.gelu, F.silu, F.mish, F.hardswish, F.softplus),
        lambda x: F.gelu(x, "tanh"),
        lambda x: F.leaky_relu(x, 0),
        lambda x: -F.log_sigmoid(-x),
    ],
)
def test_a_smooth_relu_is_relu_far_from_zero(activation, mode):
    x = nn.tensor([-INF, -1e30, 1e30, INF, np.nan], requires_grad=True)
    y, slope = mode(with_gradient(activation))(x)
    assert_equal(y, F.relu(x))
    assert_equal(slope[:4], [0, 0, 1, 1])


def test_an_infinite_input_does_not_reach_the_slope_that_it_does_not_use():
    slope = nn.tensor([0.25], requires_grad=True)
    assert nn.grad(F.prelu([INF, -2.0], slope).sum(), slope).tolist() == [-2]


@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize(
    ("function", "degree"),
    [
        (nn.norm, 1),
        (nn.std, 1),
        (lambda x: x.norm(5), 1),
        (lambda x: F.normalize(x, axis=0, eps=0), 0),
        (lambda x: F.layer_norm(x, 3, eps=0), 0),
    ],
)
def test_squares_of_float64_neither_overflow_nor_vanish(function, degree, scale):
    def at(values):
        return with_gradient(lambda x: function(x) * [1, 2, 5])(
            nn.tensor(values, requires_grad=True)
        )

    values = np.array([3.0, -4.0, 12.0])
    (y, slope), (expected, expected_slope) = at(values * scale), at(values)
    assert_close(y, expected * scale**degree, 1e-12, 0)
    assert_close(slope, expected_slope * scale ** (degree - 1), 1e-12, 0)


def test_statistics_of_large_integers(mode):
    def statistics(x):
        return nn.stack([x.var(), x.std(), (x * [1, -1]).mean()])

    result = mode(statistics)(nn.tensor([10**9, 10**9 + 4]))
    assert (result.tolist(), result.dtype.name) == ([4, 2, -2], "float32")


def test_the_angle_of_a_float16_point_has_a_gradient():
    y = nn.tensor(300, "float16", requires_grad=True)
    assert_close(nn.grad(nn.arctan2(y, 400), y), 400 / 500**2, 2e-3, 0)


@pytest.mark.parametrize(
    ("widths", "padding", "expected"),
    [
        ((-4, 2), "constant", [0]),
        ((2, -4), "constant", [0]),
        ((-1, 2), "reflect", [2, 3, 2, 1]),
        ((-3, 2), "replicate", [3, 3]),
        ((-1, 2), "circular", [2, 3, 2, 3]),
    ],
)
def test_a_negative_width_crops(widths, padding, expected, mode):
    assert mode(F.pad)(nn.tensor([1, 2, 3]), widths, padding).tolist() == expected
    with pytest.raises(errors.ShapeError, match="crop more than there is"):
        F.pad([1, 2, 3], (-2, -2), padding)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(("sum", dtype) for dtype in ("int8", "bool", "bfloat16")),
        *(("mean", dtype) for dtype in ("uint8", "float16")),
        *(("cumsum", dtype) for dtype in ("int8", "bfloat16")),
        *(("any", "int8"), ("var", "bfloat16"), ("norm", "float32"), ("logsumexp", "float16")),
    ],
)
def test_a_reduction_stores_no_wide_copy(name, dtype, monkeypatch):
    array = np.random.default_rng(0).integers(-1 * (dtype == "int8"), 2, 1 << 20)
    x, reduce = nn.tensor(array).to(dtype), getattr(nn, name)
    expected = reduce(nn.tensor(array, "float64"))
    reduce(x[: 1 << 18])  # loads the kernels
    monkeypatch.setattr(allocation, "_spare", [])
    tracemalloc.start()
    with ThreadPoolExecutor(1) as pool:  # a new thread has no arena yet
        result = pool.submit(reduce, x).result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.size * result.dtype.itemsize + array.size // 2
    assert_close(result, expected, 2**-8 if result.is_floating else 0, 0)
