"""A setting that makes no sense, or that only PyTorch implements, is refused by name."""

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from tests.helpers import assert_equal

IMAGES, STEPS = np.ones((2, 3, 4, 4)), np.ones((5, 2, 3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "in_channels to be a multiple of groups"),
        (lambda: nn.Conv2d(3, 4, (3, 3, 3)), "kernel_size"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0), "stride"),
        (lambda: nn.Conv2d(3, 4, 3, 2, "same"), "needs stride 1"),
        (lambda: nn.Conv2d(3, 4, 3, padding="full"), "padding"),
        (lambda: nn.Conv2d(3, 4, 3, padding_mode="mirror"), "padding_mode"),
        (lambda: nn.ConvTranspose2d(3, 4, 3, padding_mode="reflect"), "padding_mode"),
        (lambda: nn.MaxPool2d(2, return_indices=True), "return_indices"),
        (lambda: nn.AdaptiveMaxPool2d(2, True), "return_indices"),
        (lambda: nn.Upsample(), "either size or scale_factor"),
        (lambda: nn.Upsample(2, mode="area"), "mode.*'area'"),
        (lambda: nn.Upsample(2, align_corners=True), "align_corners"),
        (lambda: F.interpolate(IMAGES, 2, mode="bilinear", antialias=True), "antialias"),
        (lambda: F.interpolate(IMAGES, scale_factor=-1), "scale_factor"),
        (lambda: nn.Softmax(), "dim=-1"),
        (lambda: nn.GELU("sigmoid"), "approximate"),
        (lambda: F.hardtanh(IMAGES, 1, 0), "min_val"),
        (lambda: nn.GroupNorm(2, 3), "num_channels to be a multiple of num_groups"),
        (lambda: nn.BatchNorm1d(3, momentum=2), "momentum"),
        (lambda: nn.RNN(3, 4, nonlinearity="lstm"), "nonlinearity"),
        (lambda: nn.GRU(3, 4, proj_size=2), "proj_size"),
        (lambda: nn.LSTM(3, 4, proj_size=4), "proj_size"),
        (lambda: nn.LSTM(3, 4, 2, True, True, True), "dropout"),
        (lambda: nn.LSTM(3, 4, 0), "num_layers"),
        (lambda: nn.MultiheadAttention(8, 3), "embed_dim to be a multiple of num_heads"),
        (lambda: nn.TransformerEncoderLayer(8, 2, activation="silu"), "activation"),
        (lambda: nn.RotaryEmbedding(7, 4), "dim"),
        (lambda: nn.KVCache(1, 1, 0, 4), "capacity"),
        (lambda: nn.Parallel(nn.ReLU(), merge="mean"), "merge"),
    ],
)
def test_settings(make, message):
    with pytest.raises(nn.errors.ArgumentError, match=message):
        make()


@pytest.mark.parametrize(
    ("layer", "arguments", "message"),
    [
        (nn.Conv2d(4, 4, 3), [IMAGES], "4 channels"),
        (nn.Conv1d(3, 4, 3, 1, 1, padding_mode="reflect"), [IMAGES], "1 more axes"),
        (nn.ConvTranspose2d(3, 4, 3, 2), [IMAGES, (9, 11)], "output_size from 9 to 10"),
        (nn.Upsample(2, mode="linear"), [IMAGES], "1 more axes"),
        (nn.GroupNorm(2, 4), [IMAGES], "3 channels"),
        (nn.RMSNorm(3), [IMAGES], r"ends in \(3,\)"),
        (nn.Dropout2d(), [STEPS], "height, width"),
        (nn.GRU(4, 4), [STEPS], r"\(steps, batch, 4\)"),
        (nn.GRU(3, 4, batch_first=True), [STEPS, np.ones((1, 2, 4))], r"shape \(1, 5, 4\)"),
        (nn.LSTM(3, 4), [STEPS, np.ones((2, 1, 2, 4))], r"pair \(h, c\)"),
        (nn.LSTM(3, 4), [STEPS, None, [5, 6]], "lengths"),
        (nn.GRUCell(3, 4), [STEPS], "one step"),
        (nn.RNNCell(3, 4), [STEPS[0], np.ones((1, 4))], r"state of shape \(2, 4\)"),
        (nn.TransformerDecoderLayer(3, 1, 2), [STEPS, None], "memory"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_inputs(layer, arguments, message):
    with pytest.raises(nn.Error, match=f"in {type(layer).__name__}.*{message}"):
        layer.build(0)(*arguments)


def test_inplace_is_accepted_and_changes_no_input():
    x = nn.tensor([-1.0, 2.0])
    for kind in "ReLU ReLU6 LeakyReLU ELU SiLU Mish Hardtanh Hardsigmoid Hardswish".split():
        function = getattr(F, kind.lower().replace("leaky", "leaky_"))
        assert_equal(getattr(nn, kind)(inplace=True)(x), function(x, inplace=True))
    assert_equal(nn.Dropout(1, inplace=True)(x), F.dropout(x, 1, inplace=True))
    assert_equal(x, [-1, 2])
