"""Generated kernels against NumPy, at the edges of each dtype and of each loop."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import nnkit as nn
from nnkit.backends.cpu.lowering import products
from nnkit.backends.cpu.runtime import loader
from nnkit.graph.dtypes import NAMES
from tests.helpers import assert_close, assert_equal


def reference():
    """A scope in which even large tensors stay on plain NumPy."""
    return mock.patch.dict(os.environ, NNKIT_JIT="0")


SPECIAL = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-40, 1e-310, 3e38, 88.7, -103, 709.7, -745]


FUNCTIONS = "exp expm1 log log1p sqrt erf sin cos tan sinh cosh tanh sign floor ceil trunc round"
INVERSES = "arcsin arccos arctan arcsinh arccosh arctanh"


def samples(dtype):
    rng = np.random.default_rng(0)
    spread = rng.normal(size=20_000) * 10.0 ** rng.uniform(-45, 9, 20_000)
    even = np.linspace(-1, 1, 20_001) * [[1], [5], [110]]
    return nn.tensor(np.concatenate([SPECIAL, spread, even.ravel()]), dtype)


def assert_accurate(function, *operands, places=3):
    """Within a few last places of NumPy's float64 result."""
    dtype, limits = operands[0].dtype, np.finfo(operands[0].dtype)
    with reference():
        expected = function(*(x.to("float64") for x in operands)).to(dtype)
    assert_close(
        nn.compile(function)(*operands), expected, places * limits.eps, limits.smallest_subnormal
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", [*FUNCTIONS.split(), *INVERSES.split()])
def test_functions_are_accurate_to_a_few_last_places(name, dtype):
    assert_accurate(getattr(nn, name), samples(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", [nn.lgamma, nn.digamma])
def test_gamma_functions_are_accurate_too(function, dtype):
    x = samples(dtype)
    # SciPy's own lgamma is wrong for float64's subnormals and -inf, and digamma beside its poles.
    x = x[x != -np.inf] if dtype == "float32" else x[(x > 1e-300) | (x % 1 == 0.5)]
    with reference():
        expected = function(x.to("float64")).to(dtype)
    # Beside their roots, float64 keeps only the absolute error small.
    assert_close(nn.compile(function)(x), expected, 4 * np.finfo(dtype).eps, 1e-13)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", [nn.power, nn.arctan2, nn.remainder, nn.floor_divide])
def test_functions_of_two_are_accurate_too(function, dtype):
    values = np.concatenate(
        [SPECIAL, [2, -3, 0.5, -0.5], np.random.default_rng(0).normal(size=150) * 9]
    )
    assert_accurate(function, nn.tensor(values[:, None], dtype), nn.tensor(values, dtype))


def hard_divisions(dtype):
    """Special values, and quotients so large that the division can land between two integers."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    with np.errstate(all="ignore"):
        special = np.array([*SPECIAL, 0.1, -0.1, 3, -7, 1e9]).astype(dtype)
    y = (rng.uniform(0.1, 1, 500) * rng.choice([-1, 1], 500)).astype(dtype)
    x = (y * rng.uniform(-1, 1, 500) * 2.0**limits.nmant).astype(dtype)
    return np.r_[x, special.repeat(len(special))], np.r_[y, np.tile(special, len(special))]


def assert_divides_like_numpy(divide, dtype, device="cpu"):
    x, y = hard_divisions(dtype)
    results = divide(nn.tensor(x, device=device), nn.tensor(y, device=device))
    with np.errstate(all="ignore"):
        for ours, theirs in zip(results, (x // y, x % y), strict=True):
            assert_equal(ours, theirs)
            assert_equal(np.signbit(ours.numpy())[theirs == 0], np.signbit(theirs)[theirs == 0])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floor_division_has_numpys_bits(dtype):
    divide = nn.compile(lambda x, y: (x // y, x % y))
    assert_divides_like_numpy(divide, dtype)
    assert "floor_divide" in divide.explain()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64"])
def test_integer_division_never_traps(dtype):
    values = np.array([np.iinfo(dtype).min, -7, -1, 0, 1, 3, np.iinfo(dtype).max]).astype(dtype)
    x, y = nn.tensor(values[:, None]), nn.tensor(values)
    for function in (nn.floor_divide, nn.remainder):
        assert_equal(nn.compile(function)(x, y), function(x, y))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_casts_are_exact(dtype):
    patterns = np.arange(65536, dtype="uint16").view(nn.ones(1, dtype).dtype)
    wide = nn.compile(lambda x: x.to("float32"))(patterns)
    assert_equal(wide, nn.tensor(patterns).to("float32"))
    nudges = np.array([[0], [1], [-1], [0x1000], [0x8000], [0x8001]])
    near = nn.tensor((wide.numpy().view("int32") + nudges).astype("int32").view("float32"))
    narrow = nn.compile(lambda x: x.to(dtype))(near)
    with reference():
        assert_equal(narrow.to("float32"), near.to(dtype).to("float32"))


@pytest.mark.parametrize("dtype", NAMES)
def test_every_dtype_casts_computes_and_reduces_as_in_numpy(dtype):
    def everything(x):
        y = x[::-1]
        results = [x + y, x * y, nn.maximum(x, y), nn.minimum(x, y), x < y, abs(x)]
        return [*results, *(x.to(name) for name in NAMES), x.max(0), x.min(), x.sum(1)]

    lowest = 0 if dtype.startswith(("u", "float", "bfloat")) else -100
    x = nn.tensor(np.random.default_rng(0).integers(lowest, 100, (3, 19))).to(dtype)
    for ours, expected in zip(nn.compile(everything)(x), everything(x), strict=True):
        assert ours.dtype == expected.dtype
        assert_equal(ours, expected)


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 33])
def test_nan_reaches_every_extreme(length):
    def extremes(x):
        return nn.stack([x.max(1), x.min(1), x.max(0), nn.maximum(x[0], 1), nn.minimum(1, x[0])])

    x = nn.tensor(np.where(np.eye(length) * (np.arange(length) % 2 == 0), np.nan, -np.inf))
    assert_equal(nn.compile(extremes)(x), extremes(x))


@pytest.fixture(params=[1, 3])
def threads(request):
    before = nn.get_num_threads()
    nn.set_num_threads(request.param)
    yield
    nn.set_num_threads(before)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_products_of_any_size_and_layout(dtype, monkeypatch):
    monkeypatch.setattr(products, "_WORTH_A_THREAD", 1000)
    monkeypatch.setattr(products, "_WIDE", 300)
    layouts = [lambda x: x, lambda x: x.mT, lambda x: x[..., ::-1, ::2]]
    rng = np.random.default_rng(0)
    for turn in range(40):
        rows, inner, columns = rng.choice([1, 2, 7, 16, 33, 70, 300, 600], 3)
        stacks = [(), (), (2,), (5, 1)]
        views = [layouts[n] for n in rng.integers(0, 3, 2)]
        if turn == 0:  # a wide matrix, transposed, is copied piece by piece
            rows, inner, columns, views = 1100, 300, 140, layouts[1::-1]
        operands = []
        for view, (m, n) in zip(views, [(rows, inner), (inner, columns)], strict=True):
            shape = [(m, n), (n, m), (m, 2 * n)][layouts.index(view)]
            operands.append(rng.integers(-5, 5, stacks[rng.integers(4)] + shape).astype(dtype))

        def multiply(x, y, views=views):
            return views[0](x) @ views[1](y)

        assert_equal(nn.compile(multiply)(*operands), multiply(*operands))


@pytest.mark.usefixtures("threads")
def test_work_that_is_shared_among_threads():
    def large(table, picks):
        rows = table[picks]
        gradient = nn.grad((rows * rows).sum() + table[1:].sum(), table)
        return rows.max(1), rows.sum(0), rows + 1, gradient

    rng = np.random.default_rng(0)
    table = nn.tensor(rng.integers(-9, 9, (700, 333)), "float32", requires_grad=True)
    picks = rng.integers(0, 700, 2501)
    compiled = nn.compile(large)
    with reference():
        results = large(table, picks)
    for ours, expected in zip(compiled(table, picks), results, strict=True):
        assert_equal(ours, expected)
    assert f"in {nn.get_num_threads()} task(s)" in compiled.explain()


@pytest.mark.skipif(not loader.binding.get_process_triple().startswith("x86"), reason="needs x86")
def test_a_processor_without_wide_vectors_or_float16():
    chosen = "16_bit or (accurate and float32) or (products and float32) or (nan and 17)"
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen],
        env={**os.environ, "NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""},
        check=True,
    )


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("shape", [(70, 65), (300, 1100), (3, 70, 2100), (9, 9, 9, 67)])
def test_sums_down_long_columns(shape):
    def columns(x):
        axes = (0, 2) if x.ndim == 4 else -2
        return (x * 2).sum(axes), x - x.max(axes, keepdims=True), (x > 8).any(axes)

    array = np.random.default_rng(0).integers(-9, 10, shape).astype("float32")
    with reference():
        results = columns(nn.tensor(array))
    for ours, expected in zip(nn.compile(columns)(nn.tensor(array)), results, strict=True):
        assert_equal(ours, expected)
