"""A conversion of many elements goes through one kernel, and must give what NumPy gives."""

from itertools import product

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit.backends.narrowing import FEW, narrowed
from nnkit.checkpoint import casting
from nnkit.core.promotion import narrow
from nnkit.graph.dtypes import NAMES, as_dtype, is_floating
from tests.checkpoint.samples import assert_identical
from tests.helpers import fingerprint

PAIRS = [
    ("float32", "bfloat16"),
    ("float32", "float16"),
    ("bfloat16", "float32"),
    ("float16", "float32"),
    ("bfloat16", "float16"),
    ("float64", "float32"),
    ("float64", "float16"),
]


@pytest.fixture(params=[1, 3], autouse=True)
def threads(request, monkeypatch):
    monkeypatch.setattr(casting, "MANY", 1)
    monkeypatch.setattr("nnkit.backends.threads.count", request.param)


def buffers(arrays):
    return {name: nn.Buffer.of(nn.tensor(array)) for name, array in arrays.items()}


@pytest.mark.parametrize(("own", "wanted"), PAIRS)
@np.errstate(all="ignore")
def test_a_conversion_has_numpys_bits(own, wanted):
    own, wanted, rng = as_dtype(own), as_dtype(wanted), np.random.default_rng(0)
    bits = rng.integers(0, 256, 200_000 * own.itemsize, "uint8").view(own)
    halves = np.arange(0x7BFF, dtype="uint16").view("float16").astype("float64")
    ties = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate([bits, ties.astype(own), (ties * (1 + 2**-40)).astype(own)])
    finite = values[np.isfinite(values.astype(wanted))]
    odd = np.array([np.inf, -np.inf, np.nan, 1], own)
    arrays = {
        "large": finite,
        "odd": np.concatenate([odd, values[np.isnan(values)]]),
        "empty": finite[:0].reshape(0, 2),
        "number": finite[:1].reshape(()),
        **{str(size): finite[:size] for size in range(1, 35)},
    }
    tree = nn.visitors.convert(buffers(arrays), wanted)
    expected = {name: array.astype(wanted) for name, array in arrays.items()}
    assert_identical(nn.visitors.state_dict(tree), expected)


@pytest.mark.parametrize("at", [0, 15, 16, 500, 1000])
@pytest.mark.parametrize(("dtype", "value"), [("float16", -65520), ("bfloat16", 3.4e38)])
def test_an_overflow_anywhere_is_named_and_changes_nothing(at, dtype, value):
    arrays = {name: np.ones(1001, "float32") for name in "abc"}
    arrays["a"][0], arrays["b"][at] = np.inf, value
    before = fingerprint(tree := buffers(arrays))
    with pytest.raises(errors.PrecisionError, match=f"'b' holds .*, which does not fit {dtype}"):
        nn.visitors.convert(tree, dtype)
    assert fingerprint(tree) == before


@pytest.mark.parametrize("own", NAMES)
@np.errstate(all="ignore")
def test_arrays_and_tensors_lose_the_same_values(own):
    own = as_dtype(own)
    numbers = [0, 1, -1, 127, 128, 256, -129, 65504, 65520, 2**31, 2**63 - 1]
    values = [np.array([x]).astype(own) for x in [*numbers, 2.0**63, 3.4e38, 1e300, np.inf, np.nan]]
    for wanted, value in product(map(as_dtype, NAMES), values):
        if is_floating(own) and not is_floating(wanted):
            continue
        before, after = value.astype("float64")[0], value.astype(wanted).astype("float64")[0]
        is_lost = np.isfinite(before) and np.isinf(after)
        if not is_floating(wanted):
            is_lost = value.item() != value.astype(wanted).item()
        long = np.resize(value, FEW + 1)
        for cast, given in [(narrowed, value), (narrowed, long), (narrow, nn.tensor(value))]:
            if not is_lost:
                assert cast(given, wanted, "x").dtype == wanted
                continue
            with pytest.raises(errors.PrecisionError) as caught:
                cast(given, wanted, "x")
            assert str(caught.value).startswith(f"x holds {value[0]}, which does not fit {wanted};")
