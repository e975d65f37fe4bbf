"""NumPy arguments: a compiled function gives what the plain call gives, or raises.

Kernels are slow to compile, so the tables run each traced graph on NumPy. With `--complete` they
run the kernels.
"""

import copy
import operator

import numpy as np
import pandas as pd
import pytest

import nnkit as nn
from nnkit import errors
from nnkit.jit import recording
from nnkit.jit.structure import Call, flatten
from tests.autograd.op_table import ROWS
from tests.helpers import assert_close, assert_equal

TIMES = 1.7e9 + np.array([0, 30, 10, 20])
SAMPLES = {
    "float64": 1.7e9 + np.array([[0, 30, 10], [20, 7.5, 1]]),
    "int64": 2**40 + np.array([[0, 31, 10], [20, 7, 1]]),
    "float32": np.array([[0.5, -3, 10], [2, 7.5, 1]], "float32"),
    "uint8": np.array([[200, 3, 0], [255, 7, 1]], "uint8"),
    "bool": np.array([[True, False, True], [True, True, False]]),
}


pytestmark = pytest.mark.usefixtures("quick_plans")


def outcome(function, arrays):
    """Its result or its error, and what became of its arguments."""
    arrays = copy.deepcopy(arrays)
    nn.seed(0)
    try:
        with np.errstate(all="ignore"):
            return function(*arrays), arrays
    except Exception as error:
        return error, []


def assert_same(actual, expected):
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, tuple | list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
    elif hasattr(expected, "dtype"):
        assert actual.dtype == expected.dtype
        tolerance = {2: 2e-3, 4: 1e-5, 8: 1e-13}.get(expected.dtype.itemsize)
        if expected.dtype.kind in "biu":
            assert_equal(actual, expected)
        else:
            assert_close(actual, expected, tolerance, tolerance)
    elif not isinstance(expected, Exception):
        assert actual == expected


def assert_like_plain(function, *arrays):
    expected = outcome(function, arrays)
    assert not isinstance(expected[0], Exception)
    assert_same(outcome(nn.compile(function), arrays), expected)


def expression(text):
    return eval(f"lambda x: {text}", globals())


def statements(text):
    namespace = dict(globals())
    exec(f"def function(x): {text}", namespace)
    return namespace["function"]


def test_times_keep_their_digits_in_kernels():
    latest, later = nn.compile(lambda t: (t.argmax(), t[:, None] >= t))(TIMES)
    assert (latest, later.sum()) == (1, 10)


def test_a_branch_on_the_type_and_a_write_in_kernels():
    @nn.compile
    def scaled(x):
        x += 255
        return x / 255 if isinstance(x, np.ndarray) else x

    pixels = np.zeros(1)
    assert [scaled(pixels).tolist() for _ in range(3)] == [[1], [2], [3]]
    assert (pixels.tolist(), scaled.traces) == ([765], 1)
    assert scaled(nn.zeros(1)).tolist() == [255]


@pytest.mark.parametrize("dtype", ["float64", "int64"])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_the_op_table_on_arrays(row, dtype):
    """Rows that are written as methods or operators run as NumPy's, and the rest as nnkit's."""
    arrays = [
        (x + x / 2**30 if dtype == "float64" else np.ceil(x * 2).astype(dtype))
        if x.dtype.kind == "f"
        else x
        for x in row.operands()
    ]
    expected = outcome(row.ours, arrays)
    if isinstance(expected[0], AttributeError | TypeError) and not isinstance(
        expected[0], nn.Error
    ):  # only tensors have that method, and it must keep the dtype too
        actual = nn.compile(row.ours)(*arrays)
        wide = row.ours(*map(nn.tensor, arrays))
        if wide.is_floating and dtype == "int64":
            wide = row.ours(*(nn.tensor(x, "float64") for x in arrays))
        if isinstance(actual, np.ndarray):
            assert_same(actual, wide.numpy())
        else:  # the row goes on to one of nnkit's functions
            assert_close(actual, wide)
    else:
        assert_same(outcome(nn.compile(row.ours), arrays), expected)


BINARY = "add sub mul truediv floordiv mod pow and_ or_ xor lt le gt ge eq ne".split()


@pytest.mark.parametrize("dtype", SAMPLES)
@pytest.mark.parametrize("name", BINARY)
def test_operators_between_all_kinds_of_operand(name, dtype):
    apply, x = getattr(operator, name), SAMPLES[dtype]
    x = x % 8 if name == "pow" and x.itemsize == 8 else x % 4 if name == "pow" else x
    arrays = [np.array([3, 1, 2], kind) for kind in ("int8", "float32", "bool")]
    constants = [3, 2.5, True, np.float32(2), np.int64(3), arrays[0], [3, 1, 2], nn.tensor(2.0)]
    cases = [(apply, x, y) for y in arrays] + [(lambda x, y: apply(x.max(), y.sum()), x, arrays[0])]
    for y in constants:
        cases += [(lambda x, y=y: apply(x, y), x), (lambda x, y=y: apply(y, x), x)]
    cases = [case for case in cases if not isinstance(outcome(case[0], case[1:])[0], Exception)]
    operands = [case[1:] for case in cases]
    assert cases or (name in ("and_", "or_", "xor") and x.dtype.kind == "f")
    assert_like_plain(lambda *xs: [case[0](*x) for case, x in zip(cases, xs)], *operands)  # noqa: B905


METHODS = """
x.sum(); x.sum(0); x.sum(1, "float32"); x.sum(axis=(0, 1), keepdims=True); x.sum(dtype="uint64")
(x % 3).prod(1); x.cumsum(); x.cumsum(1); x.mean(); x.mean(0, keepdims=True); x.mean(dtype=float)
(x % 64).var(1, ddof=1); (x % 64).std(); x.max(); x.max(1); x.min(0, keepdims=True); x.argmax()
x.argmin(1); x.any(); x.all(1); x.argsort(kind="stable"); x.argsort(None, stable=True)
x.clip(1, 5); x.clip(None, 2.5); x.clip(max=x.mean()); x.clip(x[0], x[1]); (x / 7).round(1)
(x * 1).round(-1); x.astype("float64"); (x % 64).astype(np.int8); x.astype(float); x.astype("?")
x.copy(); copy.copy(x); copy.deepcopy(x); x.flatten(); x.ravel(); x.reshape(3, 2); x.reshape(-1)
x[None].squeeze(); x.swapaxes(0, 1); x.transpose(0, 1); x.transpose((1, 0)); x.T; x.mT; x.real
x.repeat(2); x.repeat(2, 1); x.repeat([1, 2], axis=0); x.take([5, 0]); x.take([2, 0], -1)
(x % 8).dot(x.T % 4); (x % 8) @ (x.T % 4.5); x[0]; x[0, 1]; x[0, 1, ...]; x[:, ::-1]; x[[1, 0], 1:]
x[x.argmax(0), 0]; x[0][x[0].argmax()]; x[nn.tensor([1])]
x[nn.tensor([True, False])]; divmod(x, 3); list(x); abs(x); -(x * 1); +(x * 1)
~(x > 1); x + x; x * x; x > 300; x != -1; x ** 2; (x > 1) << 3; (x > 1) + (x > 2); x.max()[None]
np.sqrt(x); np.maximum(x, 2.5); np.isnan(x); np.logical_and(x, x[0]); np.arange(3) * x
x.shape; x.ndim; x.size; x.dtype == float; x.itemsize; x.nbytes; len(x); x.device; x.sum().ndim
isinstance(x, np.ndarray); isinstance(x, nn.Tensor); type(x) is nn.Tensor; type(x).__name__
hasattr(x, "numpy"); hasattr(x, "detach"); getattr(x, "requires_grad", 7); hasattr(x, "tobytes")
np.isscalar(x); np.isscalar(x.sum()); isinstance(x.mean(), float); isinstance(x[0, 0], np.ndarray)
np.iterable(x.sum()); x.sum() == None; nn.tensor(x); nn.tensor(x.max()); nn.tensor(x, "float32")
nn.arange(6)[x.argmax()]; nn.ones(3, "int8") + x.argmax(); nn.ones(3, "float16") * x.argmax()
nn.ones(3) * x; x * nn.ones(3); nn.ones(3, "float64") * x.max(); nn.full(2, x.mean()); nn.exp(x % 2)
nn.zeros((2, 3), "float64").index_assign(0, x[1]); nn.matmul((x[:, :2] - 1.5) / x.max(), nn.eye(2))
"""


@pytest.mark.parametrize("text", METHODS.strip().replace("\n", "; ").split("; "))
def test_methods_and_questions(text):
    function = expression(text)
    assert_like_plain(lambda *arrays: [*map(function, arrays)], *SAMPLES.values())


WRITES = [
    "x /= 2",
    "x /= 2; return x",
    "y = x; y += x[0]; return x * 1",
    "y = x * 1; z = y; z -= 1; return y",
    "y = x.astype('float32'); y *= 2; return y",
    "y = x.astype(float, copy=False); y *= 2",
    "row = x[0]; x *= 2; return row",
    "x[:, 1] -= 5; return x.sum(0)",
    "y = x.T[1:][0]; y **= 0.5; return x.T",
    "y = x.reshape(-1); y //= 7",
    "y = x.T.reshape(-1); y //= 7; return y",
    "y = x.flatten(); y %= 7; return y",
    "y = x[[0]]; y += 1; return y",
    "s = x[0, 0]; s += 1; x -= 3; return s",
    "x[x > x.mean()] = 0",
    "y = x.astype(int); y[0] = 2.5; y[1, [0, 2]] = x[0, :2]; return y",
    "x[1:] = x[:-1]",
    "return x.sort()",
    "x.sort(0); x[0].fill(3)",
    "y = nn.tensor(x); x += 1; return y",
    "x += nn.ones(3); return x",
]


@pytest.mark.parametrize("text", WRITES)
def test_writes_in_place_reach_the_caller_and_every_alias(text):
    assert_like_plain(statements(text), SAMPLES["float64"])


def test_arrays_with_no_axes_and_numpy_scalars():
    def function(x):
        kind = isinstance(x, np.ndarray), np.isscalar(x)
        x += 1
        return kind, x / 2, x[()], x[...], x * nn.ones(())

    for x in (np.array(1.7e9), np.array(3, "int8"), np.float64(1.7e9), np.int8(3)):
        assert_like_plain(function, x)


def test_one_array_passed_twice_is_one_array():
    @nn.compile
    def function(x, y):
        x += 1
        return y * 1

    x, y = np.zeros(2), np.zeros(2)
    results = [function(*pair)[0] for pair in [(x, y), (x, y), (x, x), (x, x), (x, y), (y, y)]]
    assert (results, function.traces) == ([0, 0, 3, 4, 0, 1], 2)


@pytest.mark.parametrize(
    "make", [lambda x: (x.T, 0), lambda x: (x, x[:, 0]), lambda x: (np.broadcast_to(x, x.shape), 0)]
)
def test_a_write_that_cannot_be_made_raises(make):
    x = np.ones((2, 2))
    with pytest.raises(errors.CompileError, match="x = x / 2"):
        nn.compile(lambda x, _: operator.itruediv(x, 2))(*make(x))
    assert x.min() == 1
    assert_like_plain(lambda x, _: x / 2, *make(x))


REFUSED = """
np.concatenate([x, x]); np.hypot(x, x); np.add.reduce(x); np.add(x, 1, dtype="float32"); x.cumprod()
x.nonzero(); x.view("int64"); x.flatten("F"); x.reshape(6, order="F"); x.sum(where=x > 0); x.strides
x.max(initial=0); (x > 0) @ (x > 0).T; x == None; x * 1j; x.astype(complex)
x.astype(int) << x.argmax()
"""


@pytest.mark.parametrize("text", REFUSED.strip().replace("\n", "; ").split("; "))
def test_what_cannot_be_matched_raises(text):
    function, x = expression(text), SAMPLES["float64"]
    function(x)
    with pytest.raises(errors.CompileError, match="outside the function, and pass in the result"):
        nn.compile(function)(x)


def test_what_is_computed_outside_can_be_passed_in():
    assert_like_plain(lambda doubled: doubled.argmax(), np.concatenate([TIMES, TIMES]))


@pytest.mark.parametrize(
    "text",
    [
        *("x.item(0)", "x.tolist()", "x[x > 0]", "np.asarray(x)", "round(x[0])", "x[0] in {1}"),
        *("x.reshape(x.argmax(), -1)", "x[: x.argmax()]", "operator.setitem(x, x > 0, x)"),
    ],
)
def test_reading_values_raises(text):
    with pytest.raises(errors.CompileError):
        nn.compile(expression(text))(TIMES)


@pytest.mark.parametrize(
    ("mistake", "advice", "repair"),
    [
        (f"return x / 255 if {test} else x", r"isinstance\(x, np.ndarray\)", repair)
        for test in ("type(x) is np.ndarray", "type(x) in (list, np.ndarray)")
        for repair in ["return x / 255 if isinstance(x, np.ndarray) else type(x)"]
    ]
    + [
        ("a = np.ones(4); a += x; return a", r"a = a \+ x", "a = np.ones(4); a = a + x; return a"),
        ("return 3 ** (x.argsort() * 12)", "base a float", "return 3.0 ** (x.argsort() * 12)"),
    ],
)
def test_remedies(mistake, advice, repair):
    with pytest.raises(errors.CompileError, match=advice):
        nn.compile(statements(mistake))(TIMES)
    assert_like_plain(statements(repair), TIMES)


@pytest.mark.parametrize(
    "text",
    [
        "nn.tensor(x, 'int8')",
        "nn.tensor(x * 1e3, 'float16')",
        "nn.ones(1, 'int8') + x.max()",
        "nn.zeros(2, 'uint8').index_assign(..., x)",
    ],
)
def test_data_that_does_not_fit_is_refused(text, mode):
    function = mode(expression(text))
    function(np.array([1, 30]))
    with pytest.raises(errors.PrecisionError):
        function(np.array([1, 300]))


def test_methods_that_only_tensors_have_still_run():
    @nn.compile
    def function(x, counts):
        counts /= 2
        return x.floor().flatten(0) - 1.7e9, x.to("float32"), x.topk(1).indices, counts

    offsets, narrow, best, halves = function(TIMES, np.array([1]))
    assert_same([offsets, best, halves], [TIMES - 1.7e9, np.array([1]), np.array([0.5])])
    assert_same(narrow, nn.tensor(TIMES, "float32"))


class Scaled(np.ndarray):
    def sum(self):
        return 2 * np.asarray(self).sum()


@pytest.mark.parametrize(
    "value", [TIMES.view(Scaled), pd.Series(TIMES)], ids=["subclass", "pandas"]
)
def test_other_array_types_reach_nnkit_but_lend_no_operations(value):
    kind = type(value)
    assert_like_plain(lambda x: (nn.tensor(x), nn.ones(4) * x, isinstance(x, kind)), value)
    for text in ("x.sum()", "x * 2", "x[0]", "np.ones(4) * x"):
        with pytest.raises(errors.CompileError, match=r"pass np.asarray\(x\)"):
            nn.compile(expression(text))(value)
        assert_like_plain(expression(text), np.asarray(value))
    with pytest.raises(errors.CompileError, match=r"return nn.tensor\(x\)"):
        nn.compile(lambda x: x)(value)


def test_a_mapped_file_is_an_array(tmp_path):
    mapped = np.memmap(tmp_path / "times", "float64", "w+", shape=4)
    mapped[:] = TIMES
    assert nn.compile(statements("x -= 1.7e9; return x.argmax()"))(mapped) == 1
    assert mapped.tolist() == [0, 30, 10, 20]


def test_arrays_that_hold_no_plain_numbers_are_refused():
    masked, dates = np.ma.masked_less([1.0, 2.0], 2), np.array([1, 2], "datetime64[s]")
    for value, advice, repaired in [
        (masked, r"x.filled\(value\)", masked.filled(0)),
        (dates, "convert it to numbers", dates.astype("int64")),
    ]:
        with pytest.raises(errors.CompileError, match=advice):
            nn.compile(lambda x: x.max())(value)
        assert_like_plain(lambda x: x.max(), repaired)


@pytest.mark.parametrize(
    "text", ["x /= 2; return {'x': x[0]}['x'], x.max()", "return nn.exp(x % 2)"]
)
def test_a_call_that_gets_no_plan(text):
    def unplanned(*arrays):
        leaves = []
        call = Call(True, tuple(flatten(x, leaves) for x in arrays), flatten({}, leaves))
        return recording.run_uncompiled(statements(text), call, leaves)

    arrays = [SAMPLES["float64"]]
    assert_same(outcome(unplanned, arrays), outcome(statements(text), arrays))
