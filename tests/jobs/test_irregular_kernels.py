"""The kernels for irregular data at many sizes. They are too many for the default suite."""

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from nnkit.core.dispatch import apply
from nnkit.core.tape import Op
from nnkit.graph import primitives
from tests.autograd.test_irregular import leaf, path  # noqa: F401 (a fixture)
from tests.helpers import assert_close, assert_equal


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_one_trace_of_a_grouped_product_serves_all_sizes(dtype, monkeypatch):
    """Small integers make every sum exact. Groups span panels, and threads share them out."""
    monkeypatch.setattr(primitives.grouped_matmul, "run", None)  # which a pause would call
    rng = np.random.default_rng(0)

    @nn.compile
    def products(x, weights, sizes, upstream):
        y = nn.grouped_matmul(x, weights, sizes)
        return y, *nn.grad(y, [x, weights], upstream=upstream)

    for sizes in ([0, 701, 1, 0, 33], [9, 0, 0, 0, 0], [1, 2, 3, 4, 5], [0, 0, 0, 300, 301]):
        for inner, columns in [(37, 70), (300, 601), (1030, 515)]:
            shapes = (sum(sizes), inner), (5, inner, columns), (sum(sizes), columns)
            x, weights, g = (rng.integers(-2, 3, shape).astype("float32") for shape in shapes)
            xs, gs = (np.split(each, np.cumsum(sizes)[:-1]) for each in (x, g))
            expected = (
                np.concatenate([*map(np.matmul, xs, weights)]),
                np.concatenate([*map(np.matmul, gs, weights.mT)]),
                np.stack([rows.T @ part for rows, part in zip(xs, gs, strict=True)]),
            )
            given = leaf(x, dtype), leaf(weights, dtype), nn.tensor(sizes), nn.tensor(g, dtype)
            for ours, theirs in zip(products(*given), expected, strict=True):
                assert_equal(ours.to("float32"), nn.tensor(theirs).to(dtype).to("float32"))
    assert products.traces == 1


@pytest.mark.parametrize(
    ("name", "shapes", "params"),
    [
        ("scatter_max", [(6, 5), (6,)], {"size": 7}),
        ("recurrence", [(6, 5), (6, 5)], {}),
        ("searchsorted", [(6,), (9,)], {"right": True}),
        ("grouped_matmul", [(6, 5), (4, 5, 7), (4,)], {"cuts_rows": True}),
        ("grouped_matmul", [(5, 6), (6, 7), (4,)], {"cuts_rows": False}),
    ],
)
@pytest.mark.usefixtures("path")
def test_primitives_take_stacks(name, shapes, params):
    rng, primitive = np.random.default_rng(0), getattr(primitives, name)
    arrays = [np.sort(rng.integers(0, 7, (2, 3, *shape))) for shape in shapes]
    arrays[-1][..., -1] = 6
    is_float = [len(shape) > 1 or name == "searchsorted" for shape in shapes]
    arrays = [x.astype("float32") if f else x for x, f in zip(arrays, is_float, strict=True)]
    op = Op(primitive)
    op.threshold = 0  # so that the path which is forced decides
    stacked = apply(op, *map(nn.tensor, arrays), **params)
    for at in np.ndindex(2, 3):
        assert_close(stacked[at], primitive.run(np, *(x[at] for x in arrays), **params))


def test_the_maximum_of_bags_takes_one_trace():
    table = nn.tensor(np.random.default_rng(0).normal(size=(50, 4)))
    pooled = nn.compile(lambda ids, starts: F.embedding_bag(ids, table, starts, mode="max"))
    for count in (9, 20, 50):
        expected = [table[:5].max(0), np.zeros(4), table[5:6].max(0), table[6:count].max(0)]
        assert_equal(pooled(np.arange(count), np.array([0, 5, 5, 6])), nn.stack(expected))
    assert pooled.traces == 1


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "uint64"])
def test_sorts_and_maxima_of_other_integers(dtype):
    rng = np.random.default_rng(0)
    x, ids = rng.integers(-(2**63), 2**63, (90, 700)).astype(dtype), np.arange(90) % 9
    x = x & (rng.random(x.shape) < 0.2) if dtype == "bool" else x
    assert_equal(nn.compile(nn.argsort)(nn.tensor(x)), x.argsort(kind="stable"))
    for columns in (3, 700):
        expected = x[:, :columns].reshape(10, 9, columns).max(0)
        assert nn.segment_max(x[:, :columns], ids, 9).tolist() == expected.tolist()


def test_grid_sample_takes_one_trace_for_all_images():
    def sampled(x, grid):
        return F.grid_sample(x, grid, "bilinear", "reflection", align_corners=True)

    compiled, rng = nn.compile(sampled), np.random.default_rng(0)
    for space in [(9, 12), (5, 7), (30, 8)]:
        x, grid = (nn.tensor(rng.normal(size=n)) for n in [(2, 3, *space), (2, *space, 2)])
        assert_close(compiled(x, grid), sampled(x, grid))
    assert compiled.traces == 1
