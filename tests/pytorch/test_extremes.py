"""Values and gradients at the ends of float32, against PyTorch in float64.

Every comparison is relative, since an absolute tolerance would accept 0 for a tiny result.
"""

import itertools

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from nnkit.core.cache import LARGE_COMPOSITE
from tests.helpers import assert_close, assert_equal

torch = pytest.importorskip("torch")
TF = torch.nn.functional

ROW = np.array([3, -4, 1, 16])
WAYS = pytest.mark.parametrize("way", ["small", "large", "compiled"])


def assert_follows(ours, theirs, row, way, upstream=(1, 3, -2, 0.5), gradient=True):
    """`ours` on copies of a float32 row, against `theirs` on the same in float64."""
    rows = LARGE_COMPOSITE // len(row) if way == "large" else 2
    array = np.tile(np.asarray(row, "float32"), (rows, 1))
    reference = torch.tensor(array, dtype=torch.float64, requires_grad=True)
    expected = theirs(reference)
    upstream = np.resize(upstream, expected.shape).astype(float)

    def run(x):
        y = ours(x)
        return y, nn.grad(y, x, upstream=upstream)

    y, slope = (nn.compile(run) if way == "compiled" else run)(nn.tensor(array, requires_grad=True))
    assert_close(y, expected.detach(), 2e-5, 0)
    assert_close(
        slope, torch.autograd.grad(expected, reference, torch.tensor(upstream))[0], 1e-4, 0
    )


def batch_norm(library):
    return lambda x: library.batch_norm(x.T, None, None, training=True, eps=1e-70).T


SQUARING = {
    "norm": (lambda x: x.norm(axis=1), lambda x: x.norm(dim=1)),
    "norm of all": (lambda x: x.norm(),) * 2,
    "norm 3": (lambda x: x.norm(3, 1),) * 2,
    "std": (lambda x: x.std(1, ddof=1), lambda x: x.std(1)),
    "rmse_loss": (lambda x: F.rmse_loss(x, nn.zeros_like(x)), lambda x: (x * x).mean().sqrt()),
    "normalize": (lambda x: F.normalize(x, eps=0), lambda x: TF.normalize(x, eps=0)),
    "cosine_similarity": (
        lambda x: F.cosine_similarity(x, [[1.0, 2, 3, 4]], eps=0),
        lambda x: TF.cosine_similarity(x, torch.tensor([[1.0, 2, 3, 4]]).double(), eps=0),
    ),
    "layer_norm": (lambda x: F.layer_norm(x, 4, eps=0), lambda x: TF.layer_norm(x, [4], eps=0)),
    "rms_norm": (lambda x: F.rms_norm(x, 4, eps=0), lambda x: TF.rms_norm(x, [4], eps=0)),
    "group_norm": (lambda x: F.group_norm(x, 1, eps=0), lambda x: TF.group_norm(x, 1, eps=0)),
    "batch_norm": (batch_norm(F), batch_norm(TF)),
    "arctan2": (lambda x: nn.arctan2(x[:, 0], x[:, 1]), lambda x: x[:, 0].atan2(x[:, 1])),
    "arcsinh": (nn.arcsinh, torch.asinh),
}


@WAYS
@pytest.mark.parametrize("scale", [1e-25, 1e20, 1e30])
@pytest.mark.parametrize("name", SQUARING)
def test_squares_neither_overflow_nor_vanish(name, scale, way):
    assert_follows(*SQUARING[name], ROW * scale, way)


@WAYS
@pytest.mark.parametrize(
    ("ours", "theirs", "row"),
    [
        (F.normalize, TF.normalize, [3e38, 2e38, -3e38, 1e38]),
        (lambda x: x.var(1), lambda x: x.var(1, correction=0), ROW * 2e18),
        (nn.arccosh, torch.acosh, [1.0001, 2, 1e20, 1e30]),
        (nn.arctanh, torch.atanh, [0.9999, -0.99999, 0.5, 0.999]),
        (nn.arcsin, torch.asin, [0.9999, -0.99999, 0.5, 0.999]),
    ],
)
def test_near_the_end_of_a_range(ours, theirs, row, way):
    assert_follows(ours, theirs, row, way, upstream=(1e6, 3e6, -2e6, 5e5))


def first_class(x):
    return np.zeros(len(x), int)


def nll(x):
    return -TF.log_softmax(x, 1)[:, 0]


CANCELLING = {
    "log_softmax": (lambda x: -F.log_softmax(x)[:, 0], nll),
    "logsumexp": (lambda x: x.logsumexp(1),) * 2,
    "cross_entropy": (lambda x: F.cross_entropy(x, first_class(x), reduction="none"), nll),
    "cross_entropy of probabilities": (
        lambda x: F.cross_entropy(x, np.eye(4)[first_class(x)], reduction="none"),
        nll,
    ),
    "softplus": (F.softplus, TF.softplus),
    "log_sigmoid": (lambda x: F.log_sigmoid(-x), lambda x: TF.logsigmoid(-x)),
    "binary_cross_entropy_with_logits": (
        lambda x: F.binary_cross_entropy_with_logits(-x, nn.ones_like(x), reduction="none"),
        TF.softplus,
    ),
}


@WAYS
@pytest.mark.parametrize(
    "row", [[0, -18, -18, -20], [0, -9, -12, -11], [0, 0, -1, 0], [-20, 0, 1, 2]]
)
@pytest.mark.parametrize("name", CANCELLING)
def test_results_near_zero_keep_their_digits(name, row, way):
    assert_follows(*CANCELLING[name], row, way)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_any_widths_pad_as_in_pytorch(mode):
    """Where PyTorch refuses, nnkit may too, or must give the length that the widths say."""
    array = np.arange(1.0, 5).reshape(1, 1, 4)
    for widths in itertools.product(range(-6, 7), repeat=2):
        try:
            result = F.pad(nn.tensor(array), widths, mode)
        except nn.errors.ShapeError:
            result = None
        assert result is None or result.shape == (1, 1, 4 + sum(widths))
        if mode == "circular" and min(widths) <= -4:
            continue  # nothing is left to wrap around, and PyTorch returns unset memory
        try:
            expected = TF.pad(torch.tensor(array), widths, mode)
        except RuntimeError:
            continue
        assert result is not None, widths
        assert_equal(result, expected)
