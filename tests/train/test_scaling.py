import math

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit.train import Batches, LossScale
from tests.helpers import assert_close, assert_same_weights
from tests.train.runs import data, fit, network


def scaled_step(scale, *weights, **options):
    optimizers = [nn.optim.SGD(weight, lr=1.0, **options) for weight in weights]

    def step(*slopes):
        value = sum(x.to("float32") * slope for x, slope in zip(weights, slopes, strict=True))
        scale.step(optimizers, scale.backward(value.sum()))

    return step, optimizers


def half_zero():
    return nn.Parameter.of(np.zeros(2), "float16")


def test_the_scale_halves_on_overflow_and_doubles_after_the_interval(mode):
    weight, scale = half_zero(), LossScale(2.0**16, interval=2)
    step, (optimizer,) = scaled_step(scale, weight)
    step, seen = mode(step), []
    for slope in [2, 2, 2, 1, 1, 2, 1]:
        step(np.array(slope, "float32"))
        seen.append((math.log2(float(scale.value)), -weight.tolist()[0]))
    assert seen == [(15, 0), (14, 0), (14, 2), (15, 3), (15, 4), (14, 4), (14, 5)]
    assert (optimizer.skipped, optimizer.on_nonfinite) == (3, "raise")


def test_gradients_too_small_for_float16_survive(plain):
    table = nn.Embedding(3, 2, sparse=True).to("float16").build()
    assert not (table([1]).to("float32").sum() * 1e-8).backward().norm()
    grads = LossScale().backward(table([1]).to("float32").sum() * 1e-8)
    assert_close(grads[table.weight], [[0, 0], [1e-8, 1e-8], [0, 0]], rtol=1e-3, atol=0)
    assert grads.stored(table.weight).indices.tolist() == [1]


def test_all_optimizers_skip_together(plain):
    first, second = half_zero(), half_zero()
    step, optimizers = scaled_step(LossScale(), first, second)
    step(1e-3, 10.0)
    assert first.tolist() == second.tolist() == [0, 0]
    assert [optimizer.skipped for optimizer in optimizers] == [1, 1]


def test_what_no_scale_can_mend_raises_unless_the_optimizer_skips(mode):
    step = mode(scaled_step(LossScale(2.0**-7), half_zero())[0])
    step(np.array(math.nan, "float32"))
    with pytest.raises(errors.NonFiniteError, match="even with a loss scale"):
        step(np.array(math.nan, "float32"))
    scale = LossScale(2.0**-8)
    scaled_step(scale, half_zero(), on_nonfinite="skip")[0](math.nan)
    assert float(scale.value) == 2.0**-8


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("bfloat16", 2e-2)])
def test_fit_in_16_bits_follows_float32(dtype, tolerance, plain):
    def trained(dtype):
        model = network().build(seed=0).to(dtype)
        # Each step is too small to change a weight, and only the master copy remembers it.
        optimizer = nn.optim.SGD(model, lr=2e-3)
        return fit(model, Batches(*data(), batch_size=23), 100, optimizer)

    (narrow, run), (wide, _) = trained(dtype), trained("float32")
    assert narrow[0].weight.dtype.name == dtype
    assert (run.loss_scale is not None) == (dtype == "float16")
    assert_same_weights(narrow, wide, rtol=0, atol=tolerance / 4)
    assert float(abs(wide[2].bias - network().build(seed=0)[2].bias).max()) > tolerance / 2


@pytest.mark.parametrize("options", [{"initial": 0}, {"initial": math.nan}, {"interval": 0}])
def test_mistakes(options):
    with pytest.raises(errors.ArgumentError):
        LossScale(**options)
