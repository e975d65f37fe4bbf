"""The settings of the solvers, the Fourier transforms and CTC, against PyTorch."""

from itertools import product

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from tests.autograd.op_table import upstream_for
from tests.helpers import assert_close, forcing

torch = pytest.importorskip("torch")


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def assert_alike(ours, theirs, *arrays, mode=lambda function: function):
    """Values and gradients."""
    xs, ys = ([x.tensor(a, requires_grad=True) for a in arrays] for x in (nn, torch))
    expected = theirs(*ys)
    upstream = upstream_for(tuple(expected.shape))
    gradients = torch.autograd.grad(expected, ys, torch.tensor(upstream))
    results = mode(lambda *xs: [y := ours(*xs), *nn.grad(y, xs, upstream=upstream)])(*xs)
    for pair in zip(results, [expected.detach(), *gradients], strict=True):
        assert_close(*pair, 1e-8, 1e-9)


@pytest.mark.parametrize("path", ["op by op", "native"])
@pytest.mark.parametrize(("upper", "left", "unit"), list(product([False, True], repeat=3)))
def test_solve_triangular(upper, left, unit, path):
    options = {"upper": upper, "left": left, "unitriangular": unit}
    with forcing(path):
        assert_alike(
            lambda a, b: nn.linalg.solve_triangular(a, b, **options),
            lambda a, b: torch.linalg.solve_triangular(a, b, **options),
            random(2, 1, 35, 35) / 9 + np.eye(35),
            random(3, 35, 2) if left else random(3, 2, 35),
        )


@pytest.mark.parametrize(
    ("n", "axis", "norm"), [(None, 0, "ortho"), (3, 1, "forward"), (9, -2, None), (1, 0, None)]
)
def test_rfft_and_irfft(n, axis, norm):
    assert_alike(
        lambda x: nn.fft.rfft(x, n, axis, norm),
        lambda x: torch.view_as_real(torch.fft.rfft(x, n, axis, norm)),
        random(5, 6, 3),
    )
    assert_alike(
        lambda x: nn.fft.irfft(x, n, axis, norm),
        lambda x: torch.fft.irfft(torch.view_as_complex(x), n, axis, norm),
        random(5, 6, 3, 2),
    )


@pytest.mark.filterwarnings("ignore:The length of signal is shorter")
@pytest.mark.parametrize(
    ("size", "options", "length"),
    [
        (8, {}, None),
        (9, {"hop_length": 4, "win_length": 6, "normalized": True}, 18),
        (8, {"hop_length": 8, "center": False}, 45),
        (7, {"hop_length": 1}, 38),
    ],
)
def test_stft_and_istft(size, options, length):
    window = abs(random(options.get("win_length", size))) + 0.5
    assert_alike(
        lambda x, w: nn.fft.stft(x, size, window=w, **options),
        lambda x, w: torch.view_as_real(
            torch.stft(x, size, window=w, return_complex=True, **options)
        ),
        random(37),
        window,
    )
    options = {**options, "length": length}
    assert_alike(
        lambda x, w: nn.fft.istft(x, size, window=w, **options),
        lambda x, w: torch.istft(torch.view_as_complex(x), size, window=w, **options),
        random(2, size // 2 + 1, 5, 2),
        window,
    )


# Repeats, an empty target, an empty input, a target that just fits, and one that does not.
TARGETS = np.array([[1, 1, 2, 1], [2, 2, 2, 2], [1, 2, 1, 1], [2, 2, 1, 1], [1, 1, 1, 2]])
STEPS, COUNTS = np.array([9, 5, 0, 4, 4]), np.array([4, 0, 0, 3, 3])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("blank", [0, 3])
@pytest.mark.parametrize("is_joined", [False, True])
def test_ctc_loss(reduction, blank, is_joined, mode):
    targets = TARGETS[np.arange(4) < COUNTS[:, None]] if is_joined else TARGETS
    ours, theirs = (x.CTCLoss(blank, reduction, zero_infinity=True) for x in (nn, torch.nn))
    assert_alike(
        lambda x: ours(F.log_softmax(x), targets, STEPS, COUNTS),
        lambda x: theirs(x.log_softmax(2), *map(torch.tensor, (targets, STEPS, COUNTS))),
        random(9, 5, 4),
        mode=mode,
    )


def test_ctc_loss_of_one_sample():
    assert_alike(
        lambda x: F.ctc_loss(F.log_softmax(x), [1, 2], 5, 2, reduction="none"),
        lambda x: torch.nn.functional.ctc_loss(
            x.log_softmax(1), *map(torch.tensor, ([1, 2], 5, 2)), reduction="none"
        ),
        random(6, 3),
    )
