"""Seeded random calls of the ops whose arguments take many forms."""

import numpy as np
import pytest

import nnkit as nn
from tests.helpers import assert_close, assert_equal

seeds = pytest.mark.parametrize("seed", range(60))


def random_key(rng):
    items = [0, -1, None, np.s_[:], np.s_[1::2], [1, 0], [[-1], [0]], np.array([True, False])]
    key = [items[n] for n in rng.integers(0, len(items), rng.integers(1, 4))]
    key.insert(rng.integers(0, len(key) + 1), ...)
    return tuple(key)


@pytest.mark.parametrize("seed", range(200))
def test_indexing_and_assigning(seed):
    rng = np.random.default_rng(seed)
    key, array = random_key(rng), np.arange(8.0).reshape(2, 2, 2)
    x, values = nn.tensor(array), rng.normal(size=array[key].shape)
    assert_equal(x[key], array[key])
    array[key] = values
    assert_equal(x.index_assign(key, values), array)
    assert nn.gradcheck(lambda x, values: x.index_assign(key, values) * x[key].sum(), x, values)


@seeds
def test_einsum(seed):
    rng, sizes = np.random.default_rng(seed), dict(zip("abcd", (2, 3, 1, 4), strict=True))
    terms = [
        "".join(rng.choice(list(sizes), rng.integers(0, 4))) for _ in range(rng.integers(1, 4))
    ]
    batches = [[(), (2,), (3, 1)][n] for n in rng.integers(0, 3, len(terms))]
    arrays = [
        rng.normal(size=(*b, *map(sizes.get, t))) for b, t in zip(batches, terms, strict=True)
    ]
    used = rng.permutation(sorted(set("".join(terms))))
    output = "->..." + "".join(used[: rng.integers(0, 3)]) if seed % 2 else ""
    text = ",".join(f"...{term}" for term in terms) + output
    assert_close(nn.einsum(text, *map(nn.tensor, arrays)), np.einsum(text, *arrays), 1e-10, 1e-12)


@seeds
def test_rearranging(seed):
    rng = np.random.default_rng(seed)
    array = rng.normal(size=rng.integers(3, 6, rng.integers(1, 4)))
    x, axis, widths = (
        nn.tensor(array),
        int(rng.integers(-array.ndim, array.ndim)),
        rng.integers(0, 3, (array.ndim, 2)),
    )
    counts, shift = rng.integers(0, 3, array.shape[axis]), int(rng.integers(-9, 9))
    picks = rng.integers(-3, 3, [rng.choice([1, size]) for size in array.shape])
    for mode in ("constant", "reflect", "edge", "wrap"):
        assert_equal(nn.pad(x, widths, mode), np.pad(array, widths, mode))
    for name, *arguments in [
        *(("roll", shift, each) for each in (axis, None)),
        *(("repeat", each, axis) for each in (2, counts)),
        ("tile", widths[0]),
        ("moveaxis", axis, 0),
        ("take_along_axis", picks, axis),
        *((name, each) for name in ("flip", "cumsum") for each in (axis, None)),
    ]:
        assert_close(
            getattr(nn, name)(x, *arguments), getattr(np, name)(array, *arguments), 1e-12, 0
        )


@pytest.mark.parametrize("length", [9, 3000])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sorts_are_stable_with_nan_the_largest(length, dtype, mode):
    choices = [-np.inf, -1.5, -0.0, 0.0, 2, np.inf, np.nan, -np.nan]
    array = np.random.default_rng(0).choice(choices, (2, length)).astype(dtype)
    ranks = np.unique(array, return_inverse=True)[1].reshape(array.shape)
    rising, falling = (np.argsort(keys, kind="stable") for keys in (ranks, -ranks))

    def orders(x):
        return x.argsort(), x.T.argsort(0, True).T, x.topk(5).indices, x.topk(5, largest=False)[1]

    expected = rising, falling, falling[:, :5], rising[:, :5]
    for ours, theirs in zip(mode(orders)(nn.tensor(array)), expected, strict=True):
        assert_equal(ours, theirs)
