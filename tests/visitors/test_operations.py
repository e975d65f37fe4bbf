"""Build, reset, convert, freeze, train and copy."""

import random
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
import xxhash

import nnkit as nn
from nnkit import errors
from tests.helpers import (
    Classifier,
    Holder,
    assert_equal,
    batch,
    fingerprint,
    tied_pair,
    training_step,
)


def test_build_fills_only_what_is_empty():
    model = Classifier().build(0)
    before = model.layers[0].weight.numpy()
    model.head = nn.Linear(8, 2)
    assert not model.build(1).head.weight.is_empty
    assert_equal(model.layers[0].weight, before)


def test_unseeded_builds_differ_and_follow_the_global_seed():
    def two_builds():
        nn.seed(3)
        return [fingerprint(Classifier().build()) for _ in range(2)]

    first, second = two_builds()
    assert first != second
    assert two_builds() == [first, second]


def test_reset_after_training_equals_a_new_build():
    model = Classifier().build(0)
    training_step(model, nn.optim.SGD(model, 0.1))(*batch())
    model.temperature = 2.0
    model.mean.assign(1)
    assert fingerprint(model.reset(7)) == fingerprint(Classifier().build(7))


def test_an_unrelated_layer_changes_no_other_draw():
    small = Holder(head=nn.Linear(4, 4)).build(7)
    large = Holder(extra=nn.Linear(4, 4), head=nn.Linear(4, 4)).build(7)
    assert_equal(large.head.weight, small.head.weight)
    assert (large.head.weight != large.extra.weight).all()


def test_a_rule_of_the_wrong_shape_is_refused_by_name():
    model = Holder(good=nn.Linear(2, 2), bad=nn.Buffer((3,), lambda rng, shape: rng.random(1)))
    with pytest.raises(errors.ShapeError, match="'bad'"):
        model.build()
    assert model.good.weight.is_empty


@pytest.mark.parametrize("built", [False, True])
def test_to_converts_ordinary_floating_fields_only(built):
    model = Holder(
        layer=nn.Linear(2, 2),
        counts=nn.Buffer.of([257, 2049]),
        variance=nn.Buffer((1,), nn.init.Constant(1e5), full_precision=True),
    )
    (model.build() if built else model).to("bfloat16").build()
    assert [field.dtype.name for _, field in nn.walk(model)] == [
        *["bfloat16"] * 2,
        "int64",
        "float32",
    ]
    assert_equal(model.counts, [257, 2049])
    assert model.to("float64").variance.dtype == np.float64


def test_overflow_is_refused_by_name_and_changes_nothing():
    model = Holder(small=nn.Parameter.of([65519.0, np.inf]), large=nn.Parameter.of([65520.0]))
    before = fingerprint(model)
    with pytest.raises(errors.PrecisionError, match="'large' holds 65520"):
        model.to("float16")
    assert fingerprint(model) == before
    del model.large
    assert_equal(model.to("float16").small, [65504, np.inf])


@pytest.mark.parametrize("targets", [["int8"], ["half"], ["tpu"], ["float16", "float32"]])
def test_to_refuses_odd_targets(targets):
    with pytest.raises(nn.Error):
        Classifier().to(*targets)


def test_freezing_stops_gradients():
    model = Classifier().build(0).freeze().unfreeze("head")
    gradients = model(batch()[0]).sum().backward()
    assert {id(tensor) for tensor in gradients} == {id(model.head.weight), id(model.head.bias)}


def test_train_and_eval_reach_every_module():
    model = Classifier().eval()
    assert not any(module.training for _, module in nn.walk(model, of=nn.Module))
    assert model.train().dropout.training


def test_a_state_dict_is_a_snapshot():
    model = Holder(w=nn.Parameter.of([1.0]))
    snapshot = model.state_dict()
    nn.optim.SGD(model, 1.0).step(model.w.sum().backward())
    assert_equal(model.load_state_dict(snapshot).w, [1])
    snapshot["w"][:] = 5
    assert_equal(model.w, [1])


@pytest.mark.parametrize("seed", range(10))
def test_ties_survive_any_sequence_of_visitors(seed, tmp_path):
    path = tmp_path / "model.safetensors"

    def reloaded(model):
        model.save(path)
        return tied_pair().load(path)

    operations = [
        lambda model: model.to("bfloat16"),
        lambda model: model.to("float64"),
        lambda model: model.copy(),
        lambda model: model.reset(seed),
        lambda model: tied_pair().load_state_dict(model.state_dict()),
        reloaded,
    ]
    model = tied_pair().build(0)
    for operation in random.Random(seed).choices(operations, k=8):
        model = operation(model)
        assert model.encoder.weight is model.decoder.weight
        assert model.num_parameters() == 15
    model.save(path)
    with nn.checkpoint.open(path) as file:
        assert sorted(file) == ["decoder.bias", "encoder.bias", "encoder.weight"]


def test_reset_restores_what_a_constructor_gave_to_its_submodules():
    class Detector(nn.Module):
        def __init__(self):
            self.norm, self.head = nn.LayerNorm(2), nn.Linear(2, 2)
            self.norm.eps = 1e-3
            self.head.bias.assign(-4.0)

    model = Detector().build(0)
    model.norm.eps = 0.5
    model.head.bias.assign(1.0)
    assert fingerprint(model.reset(7)) == fingerprint(Detector().build(7))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("size", [1, 10_000])
def test_small_and_large_fields_overflow_alike(dtype, size):
    largest = float(ml_dtypes.finfo(dtype).max)
    fits, overflows = (nn.Buffer.of(np.full(size, x * largest), "float64") for x in (-1, -1.01))
    assert_equal(nn.visitors.convert(fits, dtype), np.full(size, -largest))
    with pytest.raises(errors.PrecisionError):
        nn.visitors.convert(overflows, dtype)
    with pytest.raises(errors.PrecisionError):
        fits.assign(overflows.numpy())


def test_to_makes_exceptions_by_any_name_and_can_leave_the_original():
    model = tied_pair().to("float64")
    exceptions = {"decoder.weight": "float32", "encoder.bias": None}
    converted = model.to("float16", exceptions=exceptions, copy=True)
    assert [field.dtype for _, field in nn.walk(converted)] == ["float32", "float64", "float16"]
    assert {field.dtype.name for _, field in nn.walk(model)} == {"float64"}


@pytest.mark.parametrize(
    "exceptions", [{"hea": None}, {"head": "int8"}, {"head": "float64", "*.bias": None}, "head"]
)
def test_to_refuses_odd_exceptions(exceptions):
    with pytest.raises(nn.Error):
        Classifier().to("float16", exceptions=exceptions)


def test_a_draw_depends_only_on_the_seed_and_the_path():
    def odd(rng, shape):
        nn.Linear(2, 2).build(1)  # must not disturb `rng`
        return rng.random(shape, np.float32)

    model = Holder(a=nn.Buffer((3,), odd), b=nn.Buffer((3,), odd)).build(7)
    for name, field in nn.walk(model):
        key = xxhash.xxh3_64_intdigest(f"7:{name}".encode())
        assert_equal(field, np.random.Generator(np.random.Philox(key=key)).random(3, np.float32))


@pytest.mark.parametrize(
    ("patterns", "frozen"),
    [
        ([], ["affine", "bare"]),
        (["bare"], ["bare"]),
        (["*.mean"], ["affine", "bare"]),
        (["*.bias"], []),
        (["*.bias", "*.weight"], ["affine"]),
    ],
)
def test_statistics_freeze_with_the_whole_layer(patterns, frozen):
    def norm(*parameters):
        fields = {name: nn.Parameter.of(1.0) for name in parameters}
        return Holder(statistics_frozen=False, mean=nn.Buffer.of(0.0), **fields)

    def still(model):
        return [name for name in ("affine", "bare") if getattr(model, name).statistics_frozen]

    model = Holder(affine=norm("weight", "bias"), bare=norm())
    assert still(model.freeze(*patterns)) == frozen
    assert still(model.freeze(*patterns, statistics=False)) == []
    assert set(still(model.freeze().unfreeze(*patterns))) == {"affine", "bare"} - set(frozen)


def test_a_scope_restores_each_modules_own_mode_after_an_error():
    model = Classifier()
    model.dropout.eval()

    def modes():
        return [module.training for _, module in nn.walk(model, of=nn.Module)]

    before = modes()
    with suppress(ZeroDivisionError), nn.visitors.eval_mode(model):
        with nn.visitors.train_mode(model):
            assert all(modes())
        assert not any(modes())
        raise ZeroDivisionError
    assert modes() == before


def test_every_visitor_sees_a_list_of_lists(tmp_path):
    def grid():
        return Holder(grid=[[nn.Linear(4, 4) for _ in range(2)] for _ in range(2)])

    model = grid().build(0).to("float64")
    before = model.state_dict()
    nn.optim.SGD(model, 1.0).step(sum(field.sum() for _, field in nn.walk(model)).backward())
    model.save(tmp_path / "grid.safetensors")
    after = grid().to("float64").load(tmp_path / "grid.safetensors").copy().state_dict()
    assert (len(after), sum(array.size for array in after.values())) == (8, 80)
    for name, array in after.items():
        assert_equal(array, before[name] - 1)
