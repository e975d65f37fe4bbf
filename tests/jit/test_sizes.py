"""One trace serves sizes and numbers that change, and what Python reads of them is never stale."""

import contextlib
import copy
import functools
import json
import math
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit import functional as F
from nnkit.backends.cpu.plan import Plan
from nnkit.core import cache
from tests.autograd import op_table
from tests.helpers import Holder, assert_close, assert_equal, forcing
from tests.modules import layer_table

pytestmark = pytest.mark.usefixtures("quick_plans")

TABLE_SIZES = [dict(zip("mnk", x, strict=True)) for x in ((9, 12, 10), (16, 16, 16), (70, 20, 33))]


def assert_all_close(results, expected, tolerance=1e-9):
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(ours, theirs, tolerance, tolerance)


@pytest.mark.parametrize("row", op_table.ROWS, ids=lambda row: row.name)
def test_the_op_table_through_one_trace(row):
    def differentiated(*operands):
        y = row.ours(*operands)
        wrt = [x for x in operands if x.requires_grad]
        return [y, *(nn.grad(y, wrt, upstream=y.detach()) if y.requires_grad else ())]

    compiled = nn.compile(differentiated)
    for sizes in TABLE_SIZES:
        outcomes = [nn.seed(0) or f(*row.tensors(sizes=sizes)) for f in (compiled, differentiated)]
        assert_all_close(*outcomes, tolerance=1e-5 if row.random else 1e-9)
    assert compiled.traces == (3 if row.name == "chunks" else 1)  # its list has another length


def resized(row, old, new):
    """The row with one size replaced wherever it stands."""

    def replaced(spec):
        if isinstance(spec, np.ndarray):
            return np.resize(spec, replaced(spec.shape))
        return (
            type(spec)(map(replaced, spec))
            if type(spec) in (tuple, list)
            else new
            if spec == old
            else spec
        )

    options = {k: replaced(v) if type(v) is np.ndarray else v for k, v in row.options.items()}
    return row._replace(inputs=replaced(row.inputs), options=options)


@pytest.mark.parametrize("row", [x for x in layer_table.ROWS if x.compiles], ids=lambda x: x.name)
def test_the_layer_table_through_one_trace(row):
    def differentiated(layer, inputs, options):
        outputs = layer_table.leaves(layer(*inputs, **options))
        wrt = [*layer_table.leaves(inputs), *(x for _, x in nn.walk(layer, of=nn.Parameter))]
        return [*outputs, *nn.grad(sum((y * y.sin()).sum() for y in outputs), wrt)]

    layer = row.make(nn).to("float64").build(0)
    compiled, twin, served = nn.compile(differentiated), layer.copy(), 0
    for old, new in [(0, 0), *((n, n + more) for n in range(2, 10) for more in (5, 12))]:
        other = resized(row, old, new)
        if old and other.inputs == row.inputs:
            continue
        try:
            expected = differentiated(twin, *other.tensors("float64"))
        except nn.Error:  # that size is the layer's own
            continue
        assert_all_close(compiled(layer, *other.tensors("float64")), expected)
        served += 1
    assert (compiled.traces, served >= 3) == (1, True)


def counted(x):
    rows, columns = x.shape
    return x.sum() / (rows * columns), (rows + 1) // 2, {"scale": columns**-0.5}


FOLLOWED = [
    "counted(x)",
    "x.reshape(x.shape[1], -1)[: x.shape[1] - 1] * x.size",
    "x + nn.arange(x.shape[1]) / (x.shape[1] - 1)",
    "nn.ones((x.shape[0], 2)) * math.ceil(x.shape[1] / 3)",
    "x[x.shape[0] // 2], x[:, -x.shape[1] // 2 :], x.shape",
    "x * (x.shape[0] > 0) * isinstance(x.shape[0], int)",
    "nn.tensor(x.shape[0]), nn.tensor(x.shape[0] / 2), nn.full(2, x.shape[1], 'int8')",
    "x * np.float32(2) * np.sqrt(x.shape[0]), np.int64(3) * x.shape[1]",
    "nn.concatenate([x, x[1:]]).roll(2, 0).pad([(0, x.shape[1]), (1, 1)])",
    "x * copy.deepcopy(x.shape)[0] * divmod(x.shape[1], 4)[1]",
]
FIXED = [
    "x * len(x)",
    "x * int(x.shape[0])",
    "sum(x[n] for n in range(x.shape[0]))",
    "x * math.sqrt(x.shape[0])",
    "x + np.arange(x.shape[1])",
    "x * np.prod(x.shape)",
    "x * (np.ones(1, 'float32') * x.shape[0]).dtype.itemsize",
    "x * {5: 2, 8: 3}.get(x.shape[0], 4)",
    "x * len(f'{x.shape[0]}' + str(x.shape))",
    "x * len([0] * x.shape[0])",
    "x * halved(x.shape[0])",
    "x * len(json.dumps(x.shape))",
    "x * (type(x.shape[0]) is int)",
    "nn.tensor(x.shape)",
    "x * len(type(x.size / 2).__name__)",
    "[x * hasattr(n, '__array__') for n in x.shape]",
    "x * json.dumps(x.shape, default=str).count('\"')",
]
BRANCHED = {
    "x * 2 if x.shape[0] > 7 else x": 2,
    "x * 2 if x.shape[0] == x.shape[1] else x": 2,
    "x[: x.shape[0] % 2]": 1,
    "x * max(x.shape)": 2,
    "x[:6]": 2,
}
SHAPES = [(5, 6), (8, 8), (11, 4), (5, 6), (4, 9)]


@functools.cache
def halved(size):
    return size // 2


def assert_like_plain(function, compiled, *arguments):
    ours, theirs = (leaves(f(*arguments)) for f in (compiled, function))
    assert [*map(type, ours)] == [*map(type, theirs)]
    assert [getattr(x, "dtype", 0) for x in ours] == [getattr(x, "dtype", 0) for x in theirs]
    assert_all_close(ours, theirs, 1e-6)


def leaves(tree):
    tree = list(tree.values()) if isinstance(tree, dict) else tree
    return (
        [x for child in tree for x in leaves(child)] if isinstance(tree, tuple | list) else [tree]
    )


@pytest.mark.parametrize(
    ("text", "traces"), [*((x, 1) for x in FOLLOWED), *((x, 4) for x in FIXED), *BRANCHED.items()]
)
def test_what_python_does_with_a_size(text, traces):
    function = eval(f"lambda x: ({text})", {**globals(), "copy": copy, "json": json, "math": math})
    compiled = nn.compile(function)
    for shape in SHAPES:
        assert_like_plain(function, compiled, nn.tensor(np.random.default_rng(0).random(shape)))
    assert compiled.traces == traces


def test_no_symbol_outlasts_its_trace():
    log, history, settings = {}, {"shapes": []}, SimpleNamespace()

    def function(x, t):
        log["t"], settings.rows = t, x.shape[0]
        history["shapes"].append({"shape": x.shape})
        return x * t, slice(x.shape[0] - 1)

    compiled = nn.compile(function)
    assert [compiled(nn.ones(n), 0.5)[1] for n in (3, 4)] == [slice(2), slice(3)]
    written = json.loads(json.dumps([log, history["shapes"][-1], vars(settings)]))
    assert written == [{"t": 0.5}, {"shape": [4]}, {"rows": 4}]
    assert json.dumps(history)


def test_an_error_that_the_function_catches_fixes_its_operands():
    def function(x, t):
        with contextlib.suppress(ZeroDivisionError):
            x = x * (1 / t)
        with contextlib.suppress(ZeroDivisionError):
            x = x * (6 // (x.shape[0] - 1))
        return x, nn.tensor(x.shape[0] * 2**61)

    compiled = nn.compile(function)
    for rows, t in [(1, 0.0), (4, 0.5), (3, 0.25), (3, 0.0), (1, 0.5)]:
        assert_like_plain(function, compiled, nn.ones(rows), t)


@pytest.mark.parametrize(
    "view", ["a[1:]", "a[:, 5:]", "a[:, :3].ravel()", "a.T.reshape(-1)", "a.reshape(-1)[3:]"]
)
@pytest.mark.parametrize("order", [1, -1])
def test_whether_numpy_gives_a_view_may_depend_on_the_sizes(view, order):
    take = eval(f"lambda a: {view}")

    def function(a):
        part = take(a)
        part *= 2
        return a + 0

    compiled = nn.compile(function)
    for shape in [(5, 6), (1, 5), (7, 3), (1, 3), (4, 7)][::order]:
        assert_equal(compiled(np.ones(shape)), function(np.ones(shape)))


def skip_connections(join):
    def function(x, depth=3):
        if not depth:
            return x
        up = F.interpolate(function(F.max_pool2d(x, 2), depth - 1), scale_factor=2)
        return join(up, *x.shape[2:]) + x

    return function


def centred(up, height, width):
    down, across = height - up.shape[2], width - up.shape[3]
    return F.pad(up, [across // 2, across - across // 2, down // 2, down - down // 2])


IMAGE_PROGRAMS = {
    "padded skips": skip_connections(centred),
    "resized skips": skip_connections(lambda up, *size: F.interpolate(up, size, mode="bilinear")),
    "ceil_mode": lambda x: F.avg_pool2d(F.max_pool2d(x, 3, 2, ceil_mode=True), 2, ceil_mode=True),
    "to a multiple": lambda x: F.pad(x, [0, -x.shape[3] % 8, 0, -x.shape[2] % 8], value=1),
    "global": lambda x: F.avg_pool2d(x, x.shape[2:]) + F.max_pool2d(x, x.shape[2:]),
}


@pytest.mark.parametrize("name", IMAGE_PROGRAMS)
def test_kernels_for_images_need_no_plan_for_each_remainder(name, plans):
    def function(x):
        y = IMAGE_PROGRAMS[name](x)
        return y, nn.grad((y * y).sum(), x)

    compiled, rng = nn.compile(function), np.random.default_rng(0)
    for size in [(33, 47), (48, 40), (42, 35), (45, 38), (36, 49)]:
        x = nn.tensor(rng.normal(size=(2, 2, *size)), requires_grad=True)
        with forcing("op by op"):
            assert_all_close(compiled(x), function(x))
    assert (compiled.traces, len(plans) <= 2) == (1, True)


def test_a_size_that_the_function_keeps_is_fixed():
    kept = {}

    def function(x):
        kept["rows"] = x.shape[0]
        return x * kept.get("rows")

    compiled = nn.compile(function)
    for rows in (3, 4, 5):
        assert_equal(compiled(nn.ones(rows)), [rows] * rows)
        assert kept["rows"] == rows


def test_a_size_that_the_next_call_would_read_raises():
    kept = {"rows": 1}

    def function(x):
        earlier, kept["rows"] = kept["rows"], x.shape[0]
        return x * earlier

    with pytest.raises(errors.CompileError, match="later calls run no Python"):
        nn.compile(function)(nn.ones(3))


@pytest.mark.parametrize("rows", [1, 3])
def test_a_first_call_may_fix_a_size_to_fill_a_cache(rows):
    table = {}

    def function(x):
        if not table:
            table["ones"] = np.ones((len(x), 4)).mean(0)
        x = nn.tensor(x, requires_grad=True)
        return nn.grad((x.mean(0, keepdims=True) * x * table["ones"]).sum(), x)

    compiled = nn.compile(function)
    for count in (rows, 5):
        assert_like_plain(function, compiled, nn.ones((count, 4)))
    assert compiled.traces == 1


def test_a_size_that_is_fixed_again_and_again_warns_once_with_its_line():
    def function(x):
        return x.sum() / len(x)

    compiled, line = nn.compile(function), function.__code__.co_firstlineno + 1
    with pytest.warns(
        RuntimeWarning, match=rf"test_sizes.py, line {line} fixes.*x.shape.0."
    ) as seen:
        _ = [compiled(nn.ones(rows)) for rows in (2, 3, 3, 4, 2, 5, 6, 7, 8, 9, 10, 11)]
    assert [warning.filename for warning in seen] == [__file__]
    advised = nn.compile(lambda x: x.sum() / x.shape[0])
    with warnings.catch_warnings(action="error"):
        assert [float(advised(nn.ones(rows))) for rows in range(2, 12)] == [1] * 10
    assert advised.traces == 1


@pytest.mark.parametrize("kind", [float, np.float32, np.float64])
@pytest.mark.parametrize(
    ("function", "traces"),
    [
        (lambda x, t: (t * x + (1 - t) * x.exp(), t / 2), 1),
        (lambda x, t: F.softmax(x / t).clip(t / 9), 1),
        (lambda x, t: x**t, 1),
        (lambda x, t: F.cross_entropy(x, np.array([0, 1]), label_smoothing=t), 1),
        (lambda x, t: x * (t if t > 0.55 else 0), 2),
        (lambda x, t: x * math.exp(t), 4),
    ],
)
def test_a_float_that_changes_is_an_input(function, traces, kind):
    compiled = nn.compile(function)
    for value in (0.1, 0.25, 0.75, 0.1, 0.9):
        assert_like_plain(function, compiled, nn.tensor([[1.0, 2.0], [3.0, 0.5]]), kind(value))
    assert compiled.traces == traces


def test_a_count_that_changes_is_an_input():
    def pooled(x, ids, count):
        return nn.zeros((count, x.shape[1])).scatter_add(ids[:, None], x, 0) / count

    compiled = nn.compile(pooled)
    for rows, count in [(5, 2), (9, 4), (7, 7)]:
        assert_like_plain(pooled, compiled, nn.ones((rows, 3)), np.arange(rows) % count, count)
    assert compiled.traces == 1


def test_errors_are_those_of_the_present_call():
    compiled = nn.compile(lambda x, ids, t: x[ids] * (1 / (t - 1)))
    compiled(nn.ones(9), np.array([7]), 0.5)
    with pytest.raises(
        errors.OutOfRangeError, match="index 7 is out of range for axis 0, of size 5"
    ):
        compiled(nn.ones(5), np.array([7]), 0.5)
    with pytest.raises(ZeroDivisionError):
        compiled(nn.ones(9), np.array([7]), 1.0)
    added = nn.compile(lambda x, y: x + y)
    added(nn.ones(4), nn.ones(4))
    with pytest.raises(errors.ShapeError, match=r"\(4,\) and \(5,\)"):
        added(nn.ones(4), nn.ones(5))
    assert added(nn.ones(4), nn.ones(1)).shape == (4,)
    narrow = nn.compile(lambda x: x + x.shape[0])
    narrow(nn.ones(100, "int8"))
    with pytest.raises(errors.PrecisionError, match="200"):
        narrow(nn.ones(200, "int8"))


@pytest.fixture
def plans(monkeypatch):
    made, make = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda *a, **k: made.append(a[0]) or make(*a, **k))
    return made


def sequence_step(compiled):
    model = (
        Holder(
            embedding=nn.Embedding(9, 8, sparse=True),
            lstm=nn.LSTM(8, 6, batch_first=True, proj_size=4),
        )
        .to("float64")
        .build(0)
    )
    optimizer = nn.optim.SGD(model, 0.1)

    def step(ids):
        x = model.lstm(model.embedding(ids))[0]
        loss = F.scaled_dot_product_attention(x, x, x, is_causal=True).square().mean()
        optimizer.step(loss.backward())
        return loss

    return nn.compile(step) if compiled else step


def test_kernels_of_attention_and_recurrence_serve_every_length(plans):
    shapes = [(9, 5), (4, 64), (12, 65), (5, 200)]
    batches = [np.random.default_rng(0).integers(0, 9, shape) for shape in shapes]
    compiled, plain = sequence_step(True), sequence_step(False)
    losses = [compiled(ids) for ids in batches]
    assert compiled.traces == 1
    assert len(plans) <= 2  # a long sort of the sparse gradient's rows takes another kernel
    with forcing("op by op"):
        assert_all_close(losses, map(plain, batches))


def test_uncompiled_ops_share_kernels_and_plans_among_sizes(plans, monkeypatch):
    monkeypatch.setattr(cache, "_families", {})
    layers = nn.Conv1d(4, 8, 3, stride=2, padding=1), nn.GELU(), nn.Softmax(1)
    model, counts = nn.Sequential(*layers).build(0), []
    for shape in [(5, 4, 90), (7, 4, 131), (6, 4, 200)]:
        x = nn.tensor(np.random.default_rng(0).normal(size=shape), "float32", requires_grad=True)
        with forcing("native") as ran:
            results = [y := model(x), nn.grad((y * y).sum(), x)]
        with forcing("op by op"):
            assert_all_close(results, [y := model(x), nn.grad((y * y).sum(), x)], 1e-5)
        counts.append(len(plans))
    assert "conv1d" in ran
    assert counts[0] == counts[-1] > 3


def test_kernels_keep_no_more_for_more_shapes():
    compiled = nn.compile(lambda x: x.exp().sum())
    for size in range(2, 900):
        assert compiled(np.zeros(size)) == size
    assert (compiled.traces, len(compiled._cache.bound)) == (1, 256)
