"""One row per op: how to call it, the same thing in NumPy, and the operands to try."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

import nnkit as nn
from nnkit import functional as F

MASK = np.array(
    [[True, False, True, True], [False, False, True, False], [True, True, False, False]]
)
LABELS = np.array([2, -100, 0])
CLASS_WEIGHTS = np.array([0.5, 1.0, 2.0, 4.0])


class Row(NamedTuple):
    name: str
    ours: Callable
    reference: Callable
    shapes: tuple = ((3, 4),)
    positive: bool = False

    def operands(self, dtype="float64"):
        """Distinct values that 16 bits hold exactly, and no two of which are close."""
        sizes = [int(np.prod(shape)) for shape in self.shapes]
        values = np.random.default_rng(0).permutation(np.arange(-127, 128, 2))[: sum(sizes)] / 64
        values = abs(values) + 0.25 if self.positive else values
        pieces = np.split(values, np.cumsum(sizes)[:-1])
        return [
            x.reshape(shape).astype(dtype) for x, shape in zip(pieces, self.shapes, strict=True)
        ]


def same(name, function, *shapes, **options):
    """A row whose spelling is the same for tensors and arrays."""
    return Row(name, function, function, shapes or ((3, 4),), **options)


def named(name, *arguments, shapes=((3, 4),), positive=False, **options):
    """A row for a function that nnkit and NumPy both have."""

    def bind(library):
        return lambda *xs: getattr(library, name)(*xs, *arguments, **options)

    return Row(name, bind(nn), bind(np), shapes, positive)


def normalize(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def label_loss(x, weights, smoothing):
    scores = -special.log_softmax(x, 1)[[0, 2]] * weights
    picked = scores[[0, 1], LABELS[[0, 2]]].sum()
    return ((1 - smoothing) * picked + smoothing * scores.mean(1).sum()) / weights[[2, 0]].sum()


PAIR = ((2, 3, 1), (3, 4))
CUBE = ((2, 3, 4),)
ROWS = [
    same("add", lambda x, y: 1 + x + y, *PAIR),
    same("subtract", lambda x, y: 1 - x - y, *PAIR),
    same("multiply", lambda x, y: 3 * x * y, *PAIR),
    same("divide", lambda x, y: 2 / x / y, *PAIR),
    same("power", lambda x, y: x**y + 2**x, *PAIR, positive=True),
    same("power", lambda x: x**3 - x**2 + x**0),
    same("negative", lambda x: -x, ()),
    same("compare", lambda x, y: (x < y) ^ (x >= 0) | ~(x <= y) & (y > 0) & (x != y), *PAIR),
    same("equal", lambda x, y: x == y, *PAIR),
    *(named(name) for name in ("abs", "exp", "tanh", "isfinite", "isnan", "transpose")),
    *(named(name) for name in ("zeros_like", "ones_like")),
    *(named(name, positive=True) for name in ("log", "sqrt")),
    *(named(name, shapes=PAIR) for name in ("maximum", "minimum")),
    named("clip", -0.5, 1),
    Row("where", lambda x, y: nn.where(MASK, x, y), lambda x, y: np.where(MASK, x, y), PAIR),
    *(named(name, shapes=CUBE) for name in ("sum", "mean", "max", "min", "argmax", "argmin")),
    *(named(name, 1, shapes=CUBE) for name in ("sum", "mean", "max", "min", "argmax", "argmin")),
    *(named(name, (0, -1), keepdims=True, shapes=CUBE) for name in ("sum", "max")),
    same("any", lambda x: (x > 1).any(0)),
    same("all", lambda x: (x > -1).all(1)),
    same("sum", lambda x: (x > 0).sum()),
    same("sum", lambda x: x.sum(0), (0, 3)),
    named("reshape", (4, -1), shapes=CUBE),
    same("reshape", lambda x: x.T.reshape(2, 6)),
    same("flatten", lambda x: x.flatten()),
    named("squeeze", shapes=((1, 3, 1),)),
    named("expand_dims", (0, -1)),
    named("swapaxes", 0, -1, shapes=CUBE),
    named("broadcast_to", (2, 3, 4), shapes=((3, 1),)),
    Row("permute", lambda x: x.permute(2, 0, 1), lambda x: x.transpose(2, 0, 1), CUBE),
    Row(
        "concatenate",
        lambda *xs: nn.concatenate(xs, -1),
        lambda *xs: np.concatenate(xs, -1),
        ((3, 1), (3, 0), (3, 4)),
    ),
    Row("stack", lambda *xs: nn.stack(xs, -1), lambda *xs: np.stack(xs, -1), ((3, 4), (3, 4))),
    *(
        named("matmul", shapes=shapes)
        for shapes in [
            ((3, 4), (4, 5)),
            ((4,), (4,)),
            ((2, 3, 4), (4,)),
            ((4,), (2, 4, 3)),
            ((2, 1, 3, 4), (3, 4, 2)),
            ((3, 0), (0, 2)),
        ]
    ),
    *(
        same("index", lambda x, key=key: x[key], *CUBE)
        for key in [
            (1, 2, -1),
            (None, ..., slice(None, None, -2)),
            (slice(1, 1),),
            ([0, 0, -1],),
            (slice(None), [[0], [2]], [1, 1, 3]),
            (0, slice(None), [3, 3]),
            (..., MASK),
        ]
    ),
    Row("relu", F.relu, lambda x: np.maximum(x, 0)),
    Row("softmax", lambda x: F.softmax(x, 0), lambda x: special.softmax(x, 0)),
    Row("log_softmax", F.log_softmax, lambda x: special.log_softmax(x, -1)),
    Row("linear", F.linear, lambda x, w, b: x @ w.T + b, ((2, 3, 4), (5, 4), (5,))),
    Row("linear", F.linear, lambda x, w: x @ w.T, ((4,), (5, 4))),
    Row(
        "layer_norm",
        lambda x, w, b: F.layer_norm(x, (3, 4), w, b),
        lambda x, w, b: normalize(x, (1, 2)) * w + b,
        ((2, 3, 4), (3, 4), (3, 4)),
    ),
    Row("mse_loss", F.mse_loss, lambda x, y: ((x - y) ** 2).mean(), ((3, 4), (3, 4))),
    Row(
        "cross_entropy",
        lambda x: F.cross_entropy(x, LABELS),
        lambda x: label_loss(x, np.ones(4), 0),
    ),
    Row(
        "cross_entropy",
        lambda x: F.cross_entropy(x, LABELS, CLASS_WEIGHTS, label_smoothing=0.25),
        lambda x: label_loss(x, CLASS_WEIGHTS, 0.25),
    ),
    Row(
        "cross_entropy",
        lambda x, p: F.cross_entropy(x, p, reduction="none"),
        lambda x, p: -(p * special.log_softmax(x, 1)).sum(1),
        CUBE * 2,
        positive=True,
    ),
]


def weighted(result):
    """One number that depends on every element in its own way."""
    return (result * np.cos(np.arange(result.size)).reshape(result.shape)).sum()


def value_and_gradients(row):
    def run(*operands):
        result = row.ours(*operands)
        return result, nn.grad(weighted(result), operands) if result.requires_grad else []

    return run


def leaves(arrays, dtype=None, device=None):
    return [nn.tensor(array, dtype, device, requires_grad=True) for array in arrays]
