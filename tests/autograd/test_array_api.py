"""The array API namespace agrees with array-api-strict, but for what the manual lists."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import nnkit as nn
from tests.helpers import assert_close

strict = pytest.importorskip("array_api_strict")

RNG = np.random.default_rng(0)
ARRAYS = {
    "x": RNG.uniform(-0.9, 0.9, (3, 4)),
    "y": RNG.uniform(1.1, 3, 4).astype("float32"),
    "odd": np.array([0.0, -0.0, np.inf, -np.inf, -2.5]),
    "i": RNG.integers(-9, 9, (3, 4), "int16"),
    "j": np.array([2, 1, 1, 2], "uint8"),
    "k": np.array([2, 0, 1, 2]),
    "b": RNG.random((3, 4)) < 0.5,
    "m": np.eye(3) + RNG.uniform(0, 0.3, (2, 3, 3)),
}
# Names, and the arguments that each is called with.
TABLE = {
    "acos asin asinh atan atanh cos cosh exp expm1 log1p sin sinh tan tanh reciprocal": ["x"],
    "acosh log log2 log10 sqrt": ["y"],
    "abs ceil floor round trunc negative positive sign square conj real": ["odd", "i"],
    "isfinite isinf isnan signbit": ["odd"],
    "add subtract multiply floor_divide remainder maximum minimum": ["x, y", "i, j", "y, 2"],
    "equal not_equal less less_equal greater greater_equal": ["i, j", "0.5, x"],
    "divide atan2 logaddexp hypot copysign": ["x, y", "2.0, odd"],
    "pow": ["y, x", "i, j", "xp.sign(i), 201"],
    "bitwise_left_shift bitwise_right_shift": ["i, j * 5 + 5", "j, 7"],
    "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift": ["i, j", "i, 2"],
    "bitwise_invert": ["i", "b"],
    "logical_and logical_or logical_xor": ["b, b[0, :]"],
    "logical_not nonzero": ["b"],
    "clip": ["x", "x, 0.0, 0.5", "i, max=1"],
    "where": ["b, x, y", "b, i, 0"],
    "all any count_nonzero max min argmax argmin": ["i", "x, axis=1, keepdims=True"],
    "sum prod": ["x", "j", "i, axis=(0,), dtype=xp.int32", "y, dtype=xp.float64, keepdims=True"],
    "mean": ["x, axis=0"],
    "std var": ["x", "x, axis=1, correction=1, keepdims=True"],
    "cumulative_sum cumulative_prod": ["j", "x, axis=-1, include_initial=True", "j, dtype=xp.int8"],
    "diff": ["i", "x, axis=0, n=2, prepend=x, append=x"],
    "sort argsort": ["i", "i, axis=0, descending=True, stable=True"],
    "searchsorted": ["xp.sort(y), y", "y, x + 2, side='right', sorter=xp.argsort(y)"],
    "take": ["y, k", "x, k, axis=-2"],
    "take_along_axis": ["x, k[None, :]", "x, k[None, :], axis=0"],
    "concat": ["[x, x]", "(i, j), axis=None"],
    "stack": ["[x, x], axis=-1"],
    "unstack flip": ["x", "x, axis=1"],
    "tril triu": ["m", "x, k=1"],
    "roll": ["x, 1", "x, shift=(1, 2), axis=(0, 1)"],
    "repeat": ["x, 2", "x, k, axis=1"],
    "tile": ["x, (2,)", "y, (2, 1)"],
    "reshape": ["x, shape=(2, -1), copy=True"],
    "permute_dims": ["x, (0, 1)", "m, axes=(2, 0, 1)"],
    "moveaxis": ["m, 0, -1"],
    "expand_dims": ["x, axis=-1"],
    "squeeze": ["x[:1, :], 0"],
    "broadcast_to": ["y, shape=(2, 4)"],
    "broadcast_arrays": ["x, j"],
    "meshgrid": ["y, y[:2]", "y, y[:2], indexing='ij'"],
    "matrix_transpose linalg.matrix_transpose linalg.det linalg.slogdet linalg.inv": ["m"],
    "matmul vecdot linalg.matmul linalg.vecdot": ["x, y", "i, j", "m, m"],
    "tensordot linalg.tensordot": ["m, m[0, ...]", "x, y, axes=0", "m, x, axes=([1], [0])"],
    "linalg.cholesky": ["m @ m.mT", "m @ m.mT, upper=True"],
    "linalg.eigvalsh linalg.svdvals": ["m @ m.mT"],
    "linalg.diagonal linalg.trace": ["m", "i, offset=1"],
    "linalg.outer": ["y, y"],
    "linalg.solve": ["m, x", "m, x[:, 0]"],
    "linalg.vector_norm": [
        "m",
        "x, ord=1",
        "m, axis=(2, 0), keepdims=True",
        "x, axis=1, ord=xp.inf, keepdims=True",
    ],
    "asarray": ["[1, 2]", "x, dtype=xp.float32", "x, copy=False", "[[True]], copy=True"],
    "from_dlpack": ["np.arange(3)", "np.arange(3), copy=True"],
    "astype": ["x, xp.int8", "b, xp.float64, copy=False"],
    "arange": ["4", "1, 2, 0.25, dtype=xp.float64"],
    "linspace": ["0, 1, 4, dtype=xp.float64, endpoint=False", "0, 1, num=3, dtype=xp.float32"],
    "eye": ["2, dtype=xp.bool", "2, 4, k=1, dtype=xp.int8"],
    "zeros ones": ["(2, 1), dtype=xp.uint16"],
    "zeros_like ones_like": ["i", "x, dtype=xp.bool, device=x.device"],
    "full": ["2, 7", "shape=(1,), fill_value=True", "2, 0.5, dtype=xp.float64"],
    "full_like": ["i, 3"],
}
QUESTIONS = [
    "xp.empty((2, 3)).shape, xp.empty_like(x).shape, x.to_device(x.device).shape",
    "xp.result_type(i, xp.uint16) == xp.int32, xp.result_type(y, 1.0) == xp.float32",
    "[xp.can_cast(a, c) for a in (i, j, b, y) for c in (xp.int8, xp.int16, xp.float64, xp.bool)]",
    "xp.isdtype(i.dtype, 'integral'), xp.isdtype(y.dtype, ('bool', xp.float64))",
    "xp.finfo(y).eps, xp.finfo(xp.float64).smallest_normal",
    "xp.iinfo(i).min, xp.iinfo(xp.uint8).bits",
    "xp.e, xp.pi, xp.inf, xp.nan != xp.nan, xp.newaxis, xp.__array_api_version__",
    "sorted(xp.__array_namespace_info__().dtypes(kind='integral'))",
    "xp.linalg.eigh(m @ m.mT)._fields, xp.linalg.qr(x).Q.shape, xp.linalg.svd(x).Vh.shape",
]


@pytest.fixture(autouse=True)
def one_version():
    with strict.ArrayAPIStrictFlags(api_version="2024.12"), np.errstate(all="ignore"):
        yield


def answers(code):
    for convert in (nn.tensor, strict.asarray):
        scope = {name: convert(x) for name, x in ARRAYS.items()}
        yield eval(code, scope | {"xp": scope["x"].__array_namespace__(), "np": np})


@pytest.mark.parametrize("names", TABLE)
def test_values_and_dtypes(names):
    for call in [f"xp.{name}({x})" for name in names.split() for x in TABLE[names]]:
        results = [x if isinstance(x, list | tuple) else [x] for x in answers(call)]
        for ours, theirs in zip(*results, strict=True):
            assert ours.dtype == np.from_dlpack(theirs).dtype, call
            np.testing.assert_allclose(ours.numpy(), np.from_dlpack(theirs), 1e-6, err_msg=call)


@pytest.mark.parametrize("question", QUESTIONS)
def test_other_answers(question):
    ours, theirs = answers(question)
    assert ours == theirs


def test_the_manual_lists_just_the_missing_functions():
    xp = nn.ones(1).__array_namespace__()
    later = {"broadcast_shapes", "isin"}  # than the version that nnkit follows
    missing = {
        name
        for ours, theirs in [(xp, strict), (xp.linalg, strict.linalg)]
        for name in theirs.__all__
        if inspect.isfunction(getattr(theirs, name, None)) and "strict" not in name
        if not hasattr(ours, name)
    }
    manual = (Path(__file__).parents[2] / "docs/ecosystem.md").read_text("utf-8")
    assert (
        set(re.findall(r"`(\w+)`", re.search("Missing functions.*", manual)[0])) == missing - later
    )
    with pytest.raises(ValueError, match="api_version"):
        nn.ones(1).__array_namespace__(api_version="2000.01")


def test_code_for_any_array_differentiates_and_compiles():
    def spread(x):
        xp = x.__array_namespace__()
        return xp.sum(xp.diff(x - xp.mean(x)) ** 2)

    x = nn.tensor([1.0, 3.0, 4.0], requires_grad=True)
    assert_close(nn.compile(lambda x: nn.grad(spread(x), x))(x), [-4, 2, 2])
