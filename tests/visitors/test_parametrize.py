import copy
import pickle
from functools import partial

import numpy as np
import pytest

import nnkit as nn
from nnkit.errors import ArgumentError, CheckpointError, DTypeError, StructureError
from nnkit.visitors import parametrize, unparametrize
from tests.helpers import Holder, assert_close, assert_equal, fingerprint, tied_pair

X = np.random.default_rng(0).normal(size=(5, 3)).astype("float32")
both = pytest.mark.parametrize("make", [nn.WeightNorm, nn.SpectralNorm])


class Own(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.weight.sum() * 0 + self.bias


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), Own(4, 2))


def made(make):
    return parametrize(mlp().build(seed=0), "*.weight", make)


def test_weight_norm_changes_no_output_and_a_magnitude_scales_a_row():
    model = made(nn.WeightNorm)
    assert_close(model(X), mlp().build(seed=0)(X))
    model[0].parametrizations["weight"].original0.assign([[1], [2], [3], [4]])
    assert_close(model[0].weight.norm(axis=1), [1, 2, 3, 4])


@pytest.mark.parametrize("fill", ["before", "build", "reset", "reset a copy"])
def test_the_derived_fields_fit_the_weight_however_it_is_filled(fill):
    for make in (nn.WeightNorm, nn.SpectralNorm):
        model = made(make) if fill != "build" else parametrize(mlp(), "*.weight", make).build(1)
        model = model.to("bfloat16").copy().to("float32") if "copy" in fill else model
        layer = (model.reset(2) if "reset" in fill else model).eval()[0]
        if make is nn.WeightNorm:
            assert_close(layer.weight, layer.parametrizations["weight"].original1)
        else:
            assert_close(np.linalg.norm(layer.weight.numpy(), 2), 1, rtol=1e-2)


@both
def test_compiled_training_is_the_same_and_follows_later_changes(make):
    def trained(wrap):
        model = mlp().build(seed=0)
        optimizer = nn.optim.SGD(model, 0.1)
        step = wrap(lambda x: optimizer.step(model(x).square().mean().backward()))
        parametrize(model, "*.weight", make)
        for rows in (5, 4, 5):
            step(X[:rows])
        assert getattr(step, "traces", 1) == 1
        unparametrize(model)
        step(X)
        return model

    assert not nn.visitors.diff(trained(nn.compile), trained(lambda f: f), 1e-5)


def test_the_estimate_moves_once_for_a_call_and_only_in_training():
    twice = parametrize(Own(3, 3).build(seed=0), "weight", nn.SpectralNorm)
    twice.parametrizations["weight"].original.assign(X[:3])
    once, before = twice.copy(), fingerprint(twice)
    twice.eval()(X)
    twice.train().freeze()(X)
    assert fingerprint(twice) == before
    twice.unfreeze()(X)
    once.parametrizations["weight"]()
    assert fingerprint(twice) == fingerprint(once) != before


def test_a_weight_that_was_zero_for_a_while_loses_no_estimate():
    layer = parametrize(nn.Linear(3, 3).build(seed=0), "weight", nn.SpectralNorm)
    for value in (0, np.nan, np.diag([4, 1, 1])):
        layer.parametrizations["weight"].original.assign(value)
        for _ in range(5):
            layer(X)
    assert_close(layer.weight, np.diag([1, 0.25, 0.25]), rtol=1e-3)


@both
@pytest.mark.parametrize(
    "clone", [nn.visitors.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_independent(make, clone):
    model = made(make).eval()
    expected, twin = model(X), clone(model)
    assert_equal(twin(X), expected)
    assert isinstance(twin[2], Own)
    assert not np.allclose(twin.reset(1)(X).numpy(), expected.numpy())
    assert_equal(model(X), expected)


@both
def test_files_dtypes_and_averages(make, tmp_path):
    model = made(make).eval()
    model.save(path := tmp_path / "model.safetensors")
    assert_equal(parametrize(mlp(), "*.weight", make).load(path).eval()(X), model(X))
    with pytest.raises(CheckpointError):
        mlp().load(path)
    half = model.to("bfloat16", copy=True)
    assert half[0].weight.dtype == "bfloat16"
    assert_close(half(X), model(X), atol=0.02)
    other = parametrize(mlp().build(seed=0), "*.weight", make)
    for name, field in nn.walk(other, of=nn.Buffer):
        field.assign(-dict(nn.walk(model))[name])
    assert_close(nn.visitors.average(model, other)(X), model(X))


@both
def test_a_tie_holds_and_baking_changes_no_output(make):
    model = parametrize(tied_pair().build(seed=0), "decoder.weight", make).eval()
    assert model.encoder.parametrizations["weight"] is model.decoder.parametrizations["weight"]
    expected = model.encoder(X)
    unparametrize(model.train(), "encoder.weight")
    assert type(model.decoder) is nn.Linear
    assert model.decoder.weight is model.encoder.weight
    assert_equal(model.encoder(X), expected)
    assert not nn.visitors.diff(model.reset(0), tied_pair().build(0))


@both
def test_frozen_weights_stay_so(make):
    model = parametrize(mlp().build().freeze("0"), "*.weight", make)
    assert not model[0].weight.requires_grad
    assert [x.weight.frozen for x in unparametrize(model)[::2]] == [True, False]


@both
def test_lora_quantization_and_calls(make):
    model = parametrize(mlp().build(seed=0), "0.weight", make).eval()
    expected = model(X)
    assert_equal(nn.call(model, dict(nn.walk(model)), X), expected)
    small = model.quantize("int8", copy=True)
    assert_equal(small[0].weight, model[0].weight)
    with pytest.raises(StructureError, match=r"model\.dequantize\(\)"):
        parametrize(small, "2.weight", nn.WeightNorm)
    assert_close(parametrize(small.dequantize(), "2.weight", nn.WeightNorm)(X), expected, atol=0.01)
    nn.visitors.replace(model, "0", nn.LoRA).build()[0].lora_b.assign(0.1)
    expected = model(X)
    with pytest.raises(StructureError, match=r"unparametrize\(model\)"):
        model[0].merge()
    assert_close(nn.visitors.replace(unparametrize(model), nn.LoRA, nn.LoRA.merge)(X), expected)


def test_a_module_of_ones_own_computes_the_weight():
    class Doubled(nn.Module):
        def __init__(self, weight):
            self.half = weight

        def forward(self):
            return self.half * 2

    layer = nn.Linear(3, 1, bias=False).build()
    half = layer.weight
    grads = parametrize(layer, "weight", Doubled)(X).sum().backward()
    assert_close(grads[half], 2 * X.sum(0, keepdims=True))
    with pytest.raises(StructureError, match="is computed from other fields"):
        layer.weight = nn.Parameter.of(X[:1])
    unparametrize(layer).weight = nn.Parameter.of(X[:1])
    assert_close(layer(X), X @ X[:1].T)


@pytest.mark.parametrize(
    ("pattern", "make", "error", "words"),
    [
        ("net.1", nn.WeightNorm, ArgumentError, "matches no parameter"),
        ("*.weight", nn.WeightNorm, StructureError, "parametrization already"),
        (["net.0.bias", "loose"], nn.WeightNorm, StructureError, "no attribute of a module"),
        (["net.0.bias", "zero"], nn.WeightNorm, ArgumentError, "slice of zeros"),
        ("net.0.weight", partial(nn.SpectralNorm, dim=2), ArgumentError, "an axis of shape"),
        ("net.0.weight", lambda w: w * 2, DTypeError, "expected a module"),
    ],
)
def test_a_refusal_changes_nothing(pattern, make, error, words):
    net = parametrize(mlp().build(), "2.weight", nn.WeightNorm)
    model = Holder(net=net, loose=[nn.Parameter.of(X)], zero=nn.Parameter.of(X * 0))
    before = fingerprint(model)
    with pytest.raises(error, match=words):
        parametrize(model, pattern, make)
    assert fingerprint(model) == before
