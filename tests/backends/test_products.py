"""The matrix kernel: each micro-kernel at the edges of its tiles and panels, and the epilogue."""

import os

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from nnkit.backends.cpu.lowering import products
from nnkit.backends.cpu.runtime import loader, task_list
from nnkit.backends.cpu.target import dot_instructions
from nnkit.ops.products import mixed_product
from nnkit.ops.quantization import dequantize
from nnkit.ops.quantized_products import quantized_product
from tests.helpers import as_array, assert_close, assert_equal, forcing

PAIRS = dot_instructions("bfloat16") is not None


@pytest.fixture
def kernels(monkeypatch):
    """The products' kernels that plans have asked for."""
    found = set()

    def address_of(source):
        if source.startswith("kernel = "):
            found.add(source.removeprefix("kernel = ").strip())
        return loader.address_of(source)

    monkeypatch.setattr(task_list, "address_of", address_of)
    monkeypatch.setattr(products, "_WORTH_A_THREAD", 1000)
    monkeypatch.setattr(products, "_WORTH_STREAMING", 100)
    if expected := os.environ.get("EXPECTED_DOTS"):  # from whoever chose the processor
        assert f"{dot_instructions('bfloat16')},{dot_instructions('int8')}" == expected
    return found


def exact(x):
    return x.to("float64").numpy()


def assert_is_product(result, x, y):
    """Within float32's rounding of the terms."""
    assert (abs(exact(result) - x @ y) <= 1e-6 * (abs(x) @ abs(y))).all()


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
def test_bfloat16_against_a_float64_reference(kernels):
    views = [lambda x: x[:-1, :-1], lambda x: x[:-1, :-1].T, lambda x: x[:-1, :-1:2]]
    rng = np.random.default_rng(0)

    def operand(view, m, n):
        """NaN lies past every edge."""
        values = rng.normal(size=[(m, n), (n, m), (m, 2 * n)][view])
        return nn.tensor(np.pad(values, (0, 1), constant_values=np.nan), "bfloat16")

    sizes = [(9, 513, 33), (40, 1030, 17), (530, 7, 64)]
    for left, right in np.ndindex(3, 3):
        rows, inner, columns = sizes[(left + right) % 3]
        x, y = operand(left, rows, inner), operand(right, inner, columns)

        def multiply(x, y, left=views[left], right=views[right]):
            return mixed_product(left(x), right(y)), (left(x) @ right(y)[:, :-1])

        wide, narrow = nn.compile(multiply)(x, y)
        assert_is_product(wide, views[left](exact(x)), views[right](exact(y)))
        assert_equal(narrow, wide[:, :-1].to("bfloat16"))
    if PAIRS:
        assert {"matmul(Pairs(), False)", "matmul(Pairs(), True)"} < kernels
    else:
        assert kernels == {"matmul(MicroKernel('float32', 'float32', 'bfloat16'), False)"}


def rounded(x):
    """To 8 bits, in runs of 32."""
    runs = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    steps = abs(runs).max(-1, keepdims=True) * np.float32(1 / 127)
    levels = np.rint(runs * (1 / steps.clip(1e-37)))
    return (levels.astype(float) * steps).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    ("dtype", "scales", "groups"),
    [("int8", "float32", [None]), ("int8", "bfloat16", [32, 96]), ("uint8", "float16", [32])],
)
def test_integers_against_a_float64_reference(dtype, scales, groups, kernels):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    shapes = [(1, 33, 5), (3, 1601, 67), (1, 256, 40), (7, 70, 33), (13, 1601, 17), (520, 96, 40)]
    for turn, (rows, width, columns) in enumerate(shapes):
        group, stored = (
            groups[turn % len(groups)],
            width if dtype == "int8" else -(-width // 32) * 16,
        )
        x = (rng.normal(size=(rows, width)) * 10.0 ** rng.integers(-2, 3, width)).astype("float32")
        integers = rng.integers(limits.min, limits.max, (columns, stored), dtype, endpoint=True)
        x[-1, :32], x[0, 32:64], integers[0] = 5, 0, limits.min  # 16-bit sums would saturate
        factors = rng.normal(size=(columns, -(-width // group) if group else 1))
        parts = nn.tensor(integers), nn.tensor(factors, scales)
        result = nn.compile(quantized_product)(nn.tensor(x), *parts, group)
        assert_is_product(result, rounded(x), exact(dequantize(*parts, width, group)).T)
    kind = f"'{dtype}', '{scales}', {groups != [None]}"
    assert {f"matmul(Bytes({kind}))", f"matvec({kind}, 1)", f"matvec({kind}, 3)"} <= kernels


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_activation_that_is_not_finite_spoils_only_its_row(rows, bad, mode):
    layer, x = nn.Linear(70, 40).build(0).quantize("int8"), np.ones((rows, 70), "float32")
    x[0, 65] = bad
    assert_equal(mode(layer)(x).isfinite(), np.tile(np.arange(rows)[:, None] > 0, 40))


def test_every_executor_rounds_the_activations_alike():
    layer = nn.Linear(70, 40).build(0).quantize("int8")
    x = np.random.default_rng(0).normal(size=(2, 5, 70)).astype("float32")
    expected = rounded(x.reshape(10, 70)) @ exact(layer.weight).T + exact(layer.bias)
    for path in ("native", "numpy", "op by op"):
        with forcing(path):
            assert_close(layer(x), expected.reshape(2, 5, 40))


LAYERS = {
    "convolution": (lambda: nn.Conv2d(16, 24, 3, padding=1), (2, 8, 8, 16)),
    "attention": (lambda: lambda x: F.scaled_dot_product_attention(x, x, x), (4, 70, 16)),
    "recurrence": (lambda: nn.GRU(8, 16), (9, 6, 8)),
}


@pytest.mark.skipif(not PAIRS, reason="needs a processor that multiplies bfloat16")
@pytest.mark.parametrize("name", LAYERS)
def test_layers_multiply_bfloat16_in_pairs_forward_and_backward(name, kernels, mode):
    make, shape = LAYERS[name]
    layer = make()
    layer = layer.build(0).to("bfloat16") if isinstance(layer, nn.Module) else layer
    x = nn.tensor(np.random.default_rng(0).normal(size=shape), "bfloat16", requires_grad=True)

    def gradients(layer, x):
        y = layer(x.permute(0, 3, 1, 2) if name == "convolution" else x)
        y = y[0] if name == "recurrence" else y
        fields = [x for _, x in nn.walk(layer)] if isinstance(layer, nn.Module) else []
        return nn.grad(y.square().sum(), [x, *fields])

    with forcing("native"):
        ours = mode(gradients)(layer, x)
    assert kernels == {"matmul(Pairs(), False)", "matmul(Pairs(), True)"}
    wide = layer.to("float64", copy=True) if isinstance(layer, nn.Module) else layer
    expected = gradients(wide, nn.tensor(exact(x), "float64", requires_grad=True))
    for found, wanted in zip(ours, map(as_array, expected), strict=True):
        assert np.linalg.norm(exact(found) - wanted) < 2**-7 * np.linalg.norm(wanted)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_the_epilogue_comes_after_the_last_panel(dtype):
    layer = nn.Linear(900, 41).build(0)
    layer = layer.quantize(dtype) if dtype == "int8" else layer.to(dtype)
    x = nn.tensor(np.random.default_rng(0).normal(size=(3, 11, 900)), layer.bias.dtype)
    x = x.index_assign((0, 0, 0), np.nan)
    fused = nn.compile(lambda x: F.relu(layer(x)))
    apart = nn.compile(lambda x: [y := layer(x), F.relu(y)])
    assert_equal(fused(x), apart(x)[1])
    assert "rectifies=True" in fused.explain()
    assert "rectifies" not in apart.explain()
    assert " = add(" not in fused.explain().partition("matmul(")[2]
    rounding = 2**-8 if dtype == "bfloat16" else 0.02 if dtype == "int8" else 1e-5
    expected = np.maximum(exact(x) @ exact(layer.weight).T + exact(layer.bias), 0)
    assert_close(fused(x), expected, rounding, rounding)


@pytest.mark.parametrize("shape", [(9, 1), (2, 1, 1), (1,), (18,)])
def test_only_a_row_is_taken_for_a_bias(shape):
    def biased(x, y, bias):
        return (x @ y).reshape(2, 9, 9) + bias[:: 2 if shape == (18,) else 1]

    rng = np.random.default_rng(0)
    operands = [rng.integers(-5, 5, n).astype("float32") for n in ((18, 7), (7, 9), shape)]
    assert_equal(nn.compile(biased)(*operands), biased(*operands))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_one_query_reads_a_long_cache_where_it_lies(dtype):
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    rng, compiled = np.random.default_rng(0), nn.compile(attend)
    shapes = (2, 6, 1, 32), (2, 2, 300, 32), (2, 2, 300, 32)
    query, key, value = (nn.tensor(rng.normal(size=shape), dtype) for shape in shapes)
    mask = nn.tensor(rng.random((2, 6, 1, 300)) < 0.7)
    repeated = (x.to("float64").repeat(3, axis=1) for x in (key, value))
    expected = F.scaled_dot_product_attention(query.to("float64"), *repeated, mask)
    assert_close(compiled(query, key, value, mask), expected, 0, 1e-6 if "32" in dtype else 2e-3)
    steps = compiled.explain().partition("step 0")[2]
    assert "[2, 2, 1, 3, 32] = result(" in steps  # three heads as the rows of one matrix
    assert "300" not in steps  # so no step makes a wide copy of the keys or the values
