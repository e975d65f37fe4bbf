"""A composite op gives one outcome, whether it runs op by op, as a script or as plans."""

import threading

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from nnkit.backends.large import FUSED, HEAVY
from nnkit.core.fusing import CALLS_BEFORE_SCRIPTING
from tests.autograd.op_table import upstream_for, weighted
from tests.helpers import assert_close

SMALL, PLANNED = 20, int(FUSED**0.5) + 1


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


# Each takes a square matrix, a share of the same shape, and a number, which all want gradients.
CALLS = {
    "widths in an array": lambda x, y, s: nn.pad(x, np.array([[1, 1], [2, 0]])),
    "counts in an array": lambda x, y, s: nn.repeat(x, np.arange(len(x)) % 3, 0),
    "a window in an array": lambda x, y, s: F.max_pool2d(x[None], np.array([2, 2])),
    "a share in an array": lambda x, y, s: F.dropout(x, np.array(0.5)),
    "a tensor as a setting": lambda x, y, s: F.huber_loss(x, y, delta=s),
    "an argument with no gradient": lambda x, y, s: F.fake_quantize(x, s),
    "only such an argument": lambda x, y, s: F.fake_quantize(x.detach(), s),
    "arguments that are used out of turn": lambda x, y, s: F.binary_cross_entropy_with_logits(x, y),
    "one of those passed twice": lambda x, y, s: F.binary_cross_entropy(y, y) + (y / 3).sum(),
    "an array by columns": lambda x, y, s: nn.var(normal(*x.shape).T, 0),
}


def outcome(call, size):
    """The result, and then the name and the gradient of each tensor that has one, in order."""
    nn.seed(0)
    arrays = {"x": normal(size, size), "y": np.sin(normal(size, size)) / 3 + 0.5, "s": 0.5}
    leaves = {name: nn.tensor(x, "float32", requires_grad=True) for name, x in arrays.items()}
    result, names = call(**leaves), {id(leaf): name for name, leaf in leaves.items()}
    gradients = weighted(result).backward() if result.requires_grad else {}
    return [("result", result), *((names[id(x)], gradients[x]) for x in gradients)]


@pytest.mark.parametrize("name", CALLS)
def test_a_script_changes_nothing(name):
    def bits():
        return [(key, x.numpy().tobytes()) for key, x in outcome(CALLS[name], SMALL)]

    first = bits()
    for _ in range(CALLS_BEFORE_SCRIPTING + 1):
        assert bits() == first


@pytest.mark.parametrize("name", [name for name in CALLS if "twice" not in name])
def test_plans_change_only_the_rounding(name, monkeypatch):
    planned = dict(outcome(CALLS[name], PLANNED))
    monkeypatch.setenv("NNKIT_JIT", "0")
    expected = dict(outcome(CALLS[name], PLANNED))
    assert list(planned) == list(expected)
    for key in expected:
        assert_close(planned[key], expected[key], 1e-4, 1e-5)


LAYOUTS = {
    "channels last": lambda x: nn.tensor(np.moveaxis(x, 1, -1)).moveaxis(-1, 1),
    "reversed, with gaps": lambda x: nn.tensor(x[:, :, ::-1].repeat(3, 2))[:, :, ::-3],
    "broadcast": lambda x: nn.tensor(x[:1]).broadcast_to(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_plans_read_any_layout_and_differentiate_twice(layout, monkeypatch):
    def derivatives():
        x, weight = LAYOUTS[layout](normal(2, 4, 12, 12)), nn.tensor(normal(4, 4, 3, 3))
        x.requires_grad = weight.requires_grad = True
        assert x.size >= HEAVY
        y = F.conv2d(x, weight, padding=1)
        first = nn.grad(y, [x, weight], retain_graph=True, upstream=upstream_for(y.shape))
        slope = nn.grad((y * y).sum(), x, create_graph=True)
        return [y, *first, nn.grad(weighted(slope), weight)]

    planned = derivatives()
    monkeypatch.setenv("NNKIT_JIT", "0")
    for ours, expected in zip(planned, derivatives(), strict=True):
        assert_close(ours, expected, 1e-9, 1e-9)


@pytest.mark.parametrize("size", [SMALL, PLANNED])
def test_an_array_may_change_before_the_backward_pass(size):
    x = nn.tensor(normal(size, size), requires_grad=True)
    for _ in range(CALLS_BEFORE_SCRIPTING + 2):
        target = np.ones((size, size))
        loss = F.mse_loss(x, target, "sum")
        target[...] = np.nan
        assert_close(nn.grad(loss, x), 2 * (x.numpy() - 1))


def test_threads_share_an_ops_plans():
    def work(number):
        x = nn.tensor(normal(PLANNED, PLANNED) + number, requires_grad=True)
        for _ in range(20):
            gradient = nn.grad(F.mse_loss(x, np.ones(x.shape), "sum"), x).numpy()
            right.append(np.allclose(gradient, 2 * (x.numpy() - 1)))

    right = []
    threads = [threading.Thread(target=work, args=[number]) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 60
