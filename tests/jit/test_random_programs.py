"""Seeded random programs give the same values, gradients and writes, compiled or not."""

import os
import random
from functools import partial

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from nnkit.backends.cpu.lowering import codegen, products
from nnkit.graph.passes import split_reductions
from nnkit.graph.schedule import steps
from tests.helpers import assert_close, forcing

SIZES = (1, 2, 5, 17)
# Empty; few; on both sides of a vector's lanes, and of the lowered thresholds.
VARIED_SIZES = (0, 1, 2, 3, 4, 5, 6, 15, 16, 17, 18)
# Lowered for half of the programs, so that what is done for large tensors meets small ones.
THRESHOLDS = [
    (split_reductions, "_WORTH_SPLITTING"),
    (steps, "_TALL"),
    (codegen, "_WORTH_A_THREAD"),
    (products, "_WORTH_A_THREAD"),
]


def weighted(x):
    return (x * (nn.arange(x.size, device=x.device).reshape(x.shape) % 7 - 2.5)).sum()


def some_axes(rng, x):
    return rng.sample(range(x.ndim), rng.randint(0, x.ndim))


def partner(rng, x, values):
    """Another value that broadcasts against `x`."""
    pairs = ((y, zip(x.shape[::-1], y.shape[::-1], strict=False)) for y in values)
    fitting = [y for y, sizes in pairs if all(a == b or 1 in (a, b) for a, b in sizes)]
    return rng.choice([y for y in fitting if x.size * y.size < 200_000] or [x])


def some_slices(rng, x):
    options = [slice(None), slice(None, None, -1), slice(None, None, 2), slice(-1, None), 0]
    return tuple(rng.choice(options) for _ in range(x.ndim))


MOVES = [
    lambda rng, x, y: x + y,
    lambda rng, x, y: (x * y).tanh(),
    lambda rng, x, y: x / (y * y + 1),
    lambda rng, x, y: nn.where(x > y + 0.1, x, y * 2),
    lambda rng, x, y: (
        (-abs(x)).exp() + nn.arange(x.size, device=x.device).reshape(x.shape) / x.size
    ),
    lambda rng, x, y: x.mean(some_axes(rng, x), keepdims=rng.random() < 0.7),
    lambda rng, x, y: x - x.mean(some_axes(rng, x), keepdims=True) / 2,
    lambda rng, x, y: x - x.detach().max(some_axes(rng, x), keepdims=True),
    lambda rng, x, y: x.permute(rng.sample(range(x.ndim), x.ndim)),
    lambda rng, x, y: x.reshape(-1, x.shape[0]) if x.ndim else x[None],
    lambda rng, x, y: x[some_slices(rng, x)],
    lambda rng, x, y: x.broadcast_to((2, *x.shape)) if x.size < 999 else x,
    lambda rng, x, y: x[..., [0, -1, 0]] if x.ndim else x,
    lambda rng, x, y: x.index_assign((..., [-1]), y.mean()) if x.ndim else x,
    lambda rng, x, y: x.index_assign(some_slices(rng, x), y.mean()),
    lambda rng, x, y: x.cumsum(rng.randrange(x.ndim)).sin() if x.ndim else x,
    lambda rng, x, y: nn.stack([x, x * 2], rng.randint(0, x.ndim)) if x.size < 999 else x,
    lambda rng, x, y: (x @ x.mT).tanh() if x.ndim > 1 and x.shape[-2] < 99 else x,
    lambda rng, x, y: (x.flatten(1) @ x.flatten(1).T / x.size) if x.ndim > 1 and len(x) < 99 else x,
    lambda rng, x, y: (x - y.mean()).clip(0.1) * 3,
    lambda rng, x, y: sum(x.chunks([-(-size // 3) for size in x.shape])[::2]) if x.ndim else x,
    lambda rng, x, y: (
        nn.concatenate([x, x.sin(), y.mean() * x], rng.randrange(x.ndim))
        if x.ndim > 0 and x.size < 999
        else x
    ),
    lambda rng, x, y: x.pad(1, rng.choice(["constant", "edge"])) if 0 < x.ndim < 4 else x,
    lambda rng, x, y: F.avg_pool1d(x, 2, rng.randint(1, 2), 1) if x.ndim in (2, 3) else x,
    lambda rng, x, y: F.conv1d(x, x[..., :2], stride=2, padding=1) / x.size if x.ndim == 3 else x,
    lambda rng, x, y: (
        x * (x * 4).floor().to("int8").to(rng.choice(["bfloat16", "float32", "bool"]))
    ),
]


def run_program(seed, inputs, fields):
    rng = random.Random(seed)
    values = [*inputs, *(field.detach() for field in fields)]
    for _ in range(12):
        x = rng.choice(values[-4:] if rng.random() < 0.7 else values)
        values.append(rng.choice(MOVES)(rng, x, partner(rng, x, values)))
        for field in fields:
            if rng.random() < 0.2:
                field.assign(rng.choice([y for y in values if y.shape == field.shape]))
    loss = sum(weighted(value) / (value.size + 1) for value in (inputs[0], *values[-3:]))
    return [*rng.sample(values, 2), *nn.grad(loss, inputs)]


def program_inputs(seed, device="cpu"):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice(SIZES, rng.integers(1, 4)))
    arrays = [rng.normal(size=size) for size in (shape, shape[-1:], shape, shape)]
    if seed % 5 == 4:
        arrays[0].flat[rng.integers(arrays[0].size)] = rng.choice([np.nan, np.inf, -np.inf])
    inputs = [nn.tensor(array, device=device, requires_grad=True) for array in arrays[:2]]
    return inputs, [nn.Buffer.of(nn.tensor(array, device=device)) for array in arrays[2:]]


PROGRAMS = int(os.environ.get("NNKIT_TEST_PROGRAMS", 20))


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_compiled_matches_eager(seed, monkeypatch):
    for module, threshold in THRESHOLDS if seed % 2 else ():
        monkeypatch.setattr(module, threshold, 4)
    outcomes = []
    for switch in "10":
        monkeypatch.setenv("NNKIT_JIT", switch)
        (inputs, fields), program = program_inputs(seed), nn.compile(run_program)
        outcomes.append([*program(seed, inputs, fields), *program(seed, inputs, fields), *fields])
    for compiled, eager in zip(*outcomes, strict=True):
        assert_close(compiled, eager, 1e-9, 1e-9)


def drawn_shapes(seed):
    """Two that one plan should serve, one whose sizes are equal by chance, and two of any sizes."""
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    shapes = [(19, 21, 23), (22, 25, 20), [rng.choice(VARIED_SIZES[2:])] * 3]
    return [tuple(map(int, x[:rank])) for x in (*shapes, *rng.choice(VARIED_SIZES, (2, 3)))]


def outcome(program, shape):
    rng = np.random.default_rng(0)
    inputs = [nn.tensor(rng.normal(size=x), requires_grad=True) for x in (shape, shape[-1:])]
    try:
        return [x.numpy() for x in program(inputs)]
    except (nn.Error, ZeroDivisionError, ValueError) as error:  # as many ops do for a size of 0
        return type(error)


@pytest.mark.parametrize("seed", range(PROGRAMS // 3))
def test_one_compiled_function_matches_the_plain_one_at_any_sizes(seed, monkeypatch):
    for module, threshold in THRESHOLDS if seed % 2 else ():
        monkeypatch.setattr(module, threshold, 4)
    shapes, plain = drawn_shapes(seed), partial(run_program, seed, fields=[])
    forward, backward = nn.compile(plain), nn.compile(plain)
    results = [outcome(forward, shape) for shape in shapes]
    for shape, result in zip(shapes[::-1], results[::-1], strict=True):
        np.testing.assert_equal(outcome(backward, shape), result)  # whatever came before
        with forcing("op by op"):
            expected = outcome(plain, shape)
        if isinstance(expected, type):
            assert result is expected
        else:
            for ours, theirs in zip(result, expected, strict=True):
                assert_close(ours, theirs, 1e-9, 1e-9)
