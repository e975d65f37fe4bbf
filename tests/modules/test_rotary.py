import numpy as np
import pytest

import nnkit as nn
from tests.helpers import Holder, assert_close, assert_equal

X = np.random.default_rng(0).normal(size=(2, 3, 5, 8)).astype("float32")


def turned(x, positions, interleaved=False, base=10000):
    """Each pair as a complex number."""
    first, second = (
        (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :4], np.s_[..., 4:])
    )
    angles = np.asarray(positions)[..., None] / base ** (np.arange(4) / 4)
    pairs = (x[first] + 1j * x[second]) * np.exp(1j * angles)
    y = np.empty(x.shape)
    y[first], y[second] = pairs.real, pairs.imag
    return y


@pytest.mark.parametrize("interleaved", [False, True])
def test_pairs_turn_by_their_angles_and_gradients_turn_back(interleaved, mode):
    rotary = nn.RotaryEmbedding(8, 16, 100, interleaved).build(0)
    x = nn.tensor(X, requires_grad=True)
    y, gradient = mode(lambda x: (y := rotary(x), nn.grad(y, x, upstream=X)))(x)
    assert_close(y, turned(X, np.arange(5), interleaved, 100))
    assert_close(gradient, turned(X, -np.arange(5), interleaved, 100))


def test_each_sample_may_have_its_own_positions_however_far():
    positions = np.array([[3, 4, 5, 6, 7], [0, 0, 9, 70_000, 99_999]])
    rotary = nn.RotaryEmbedding(8, 100_000).build(0)
    assert_close(rotary(X, positions), turned(X, positions[:, None]))
    assert_close(rotary(X, positions[1]), turned(X, positions[1]))


def test_frequencies_replace_the_base():
    rotary = nn.RotaryEmbedding(2, 4, frequencies=[np.pi / 2]).build(0)
    assert_close(rotary([[1.0, 0.0]] * 3), [[1, 0], [0, 1], [-1, 0]])


def test_the_table_is_in_no_file_and_loading_computes_it_in_full_precision(tmp_path):
    def model():
        return Holder(layer=nn.Linear(2, 2), rotary=nn.RotaryEmbedding(8, 16))

    built = model().build(0)
    built.save(tmp_path / "model.safetensors")
    assert list(built.state_dict()) == ["layer.weight", "layer.bias"]
    loaded = model().to("bfloat16").load(tmp_path / "model.safetensors")
    assert_equal(loaded.rotary.table, built.rotary.table)
    assert loaded.rotary(nn.tensor(X, "bfloat16")).dtype.name == "bfloat16"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, np.arange(2, 7)), IndexError, "index 6 is out of range for the rotary table"),
        ((X, np.arange(-1, 4)), IndexError, "index -1"),
        ((X, np.arange(1)), ValueError, "expected positions"),
        ((X, np.zeros(5)), TypeError, "integers"),
        ((np.ones((7, 8)),), IndexError, "max_positions=6"),
        ((np.ones((5, 6)),), ValueError, "two features for each angle"),
    ],
)
def test_mistakes(arguments, error, message, mode):
    with pytest.raises(error, match=message):
        mode(nn.RotaryEmbedding(8, 6).build(0))(*arguments)
