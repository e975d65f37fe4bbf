import numpy as np
import pytest

import nnkit as nn
from tests.helpers import assert_close, assert_equal
from tests.modules.layer_table import leaves

X = np.random.default_rng(0).normal(size=(5, 3, 4)).astype("float32")


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_a_layer_is_its_cell_in_a_loop(kind):
    layer, state = getattr(nn, kind)(4, 6).build(0), None
    cell = getattr(nn, f"{kind}Cell")(4, 6).load_state_dict(layer.state_dict(), rename={"_l0": ""})
    y, last = layer(X)
    for x, expected in zip(X, y, strict=True):
        state = cell(x, state)
        assert_close(leaves(state)[0], expected)
    assert_close(nn.stack(leaves(state)), nn.concatenate(leaves(last)))


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_padding_changes_nothing_whatever_it_holds(kind):
    layer, lengths = getattr(nn, kind)(4, 6, 2, bidirectional=True).build(0), [2, 5, 1]
    padded = np.where(np.arange(5)[:, None, None] < np.reshape(lengths, (3, 1)), X, np.nan)
    y, *last = leaves(layer(padded, lengths=lengths))
    assert np.isfinite(float(y.sum().backward().norm()))
    for sample, length in enumerate(lengths):
        assert_equal(y[length:, sample], np.zeros((5 - length, 12)))
        alone = leaves(layer(X[:length, sample]))
        for ours, expected in zip([y[:length], *last], alone, strict=True):
            assert_close(ours[:, sample], expected)


def test_dropout_acts_between_layers_and_only_in_training():
    layer, plain = nn.GRU(4, 6, 2, dropout=0.5).build(0), nn.GRU(4, 6, 2).build(0)
    (y, last), (expected, expected_last) = layer(X), plain(X)
    assert (y != 0).all()
    assert (y != expected).any()
    assert_equal(last[0], expected_last[0])
    assert_equal(layer.reset(0)(X)[0], y)
    assert_equal(layer.eval()(X)[0], expected)
