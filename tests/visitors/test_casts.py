"""A conversion of many elements goes through one kernel, and must give what NumPy gives."""

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit.fields import casts
from nnkit.graph.dtypes import as_dtype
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
    monkeypatch.setattr(casts, "MANY", 1)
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
