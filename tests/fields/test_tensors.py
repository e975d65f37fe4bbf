import copy
import pickle

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from tests.helpers import Holder, assert_equal, tied_pair


def test_a_declared_field_has_a_shape_and_no_value():
    field = nn.Parameter((2, 3), nn.init.zeros)
    assert (field.shape, field.dtype, field.is_empty) == ((2, 3), np.float32, True)
    for use in (lambda: field + 1, field.numpy, field.detach, lambda: field.to("float32")):
        with pytest.raises(errors.EmptyFieldError, match=r"build\(\) or load\(\)"):
            use()


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1.0], "float32"),
        (np.ones(1), "float32"),
        (np.ones(1, "float16"), "float16"),
        (nn.ones(1, "float64"), "float64"),
        ([257], "int64"),
    ],
)
def test_of_holds_the_values_and_resets_to_them(values, dtype):
    model = Holder(field=nn.Buffer.of(values))
    first = model.field.numpy()
    model.field.assign(0)
    assert model.reset().field.dtype == dtype
    assert_equal(model.field, first)
    assert first[0] != 0


def test_of_copies_its_values():
    values = np.ones(2, "float32")
    model = Holder(field=nn.Parameter.of(values))
    values[:] = 5
    assert_equal(model.reset().field, [1, 1])


def test_what_was_read_from_a_field_keeps_its_value():
    field = nn.Parameter.of([[1.0, 2.0]])
    reads = [field.detach(), field.T.T, field[:], field.to("float32"), field**1, field.numpy()]
    field.assign([[7.0, 8.0]])
    for read in reads:
        assert_equal(read, [[1, 2]])


def test_backward_uses_the_values_of_its_forward_pass():
    field = nn.Parameter.of([3.0])
    loss = (field * field).sum()
    field.assign([100.0])
    assert_equal(loss.backward()[field], [6])


@pytest.mark.parametrize(
    ("dtype", "value", "error"),
    [
        ("float32", [1.0, 2.0, 3.0], errors.ShapeError),
        ("float32", nn.tensor(1.0), errors.ShapeError),
        ("float32", np.array([1e300, 0]), errors.PrecisionError),
        ("float16", [70000, 0], errors.PrecisionError),
        ("int32", [2**31, 0], errors.PrecisionError),
        ("uint64", [-1, 0], errors.PrecisionError),
        ("int64", [0.5, 0], errors.DTypeError),
        ("float32", "ab", errors.DTypeError),
    ],
)
def test_assign_refuses_what_does_not_fit(dtype, value, error):
    field = nn.Buffer.of([1, 2], dtype)
    with pytest.raises(error):
        field.assign(value)
    assert_equal(field, [1, 2])


@pytest.mark.parametrize(
    "declare",
    [
        lambda: nn.Parameter((2,), np.zeros(2)),
        lambda: nn.Parameter((2,), nn.init.zeros, "int64"),
        lambda: nn.Parameter((-1,), nn.init.zeros),
        lambda: nn.Parameter((2.5,), nn.init.zeros),
        lambda: nn.Buffer((2,), nn.init.zeros, "float"),
    ],
)
def test_bad_declarations_are_refused(declare):
    with pytest.raises(nn.Error):
        declare()


@pytest.mark.parametrize("value", [3, np.float32(3), [1.0], np.ones(()), nn.ones(())])
def test_rebinding_a_field_to_a_bare_value_is_refused(value):
    model = Holder(count=nn.Buffer.of(0))
    with pytest.raises(errors.StructureError, match=r"\.count\.assign"):
        model.count = value


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_python_copies_keep_ties_and_are_independent(clone):
    model = tied_pair().build(0).freeze("decoder.bias")
    twin = clone(model)
    assert twin.encoder.weight is twin.decoder.weight is not model.encoder.weight
    assert twin.decoder.bias.frozen
    before = model.encoder.weight.numpy()
    twin.encoder.weight.assign(0)
    assert_equal(model.encoder.weight, before)
    assert_equal(twin.reset(0).encoder.weight, before)


@pytest.mark.parametrize(
    ("rule", "mean", "std"),
    [(nn.init.Normal(2, mean=1), 1, 2), (nn.init.Uniform(1, 4), 2.5, 0.75**0.5)],
)
def test_random_rules(rule, mean, std):
    values = nn.visitors.build(nn.Buffer((100_000,), rule), seed=0).numpy()
    assert (values.mean(), values.std()) == pytest.approx((mean, std), abs=0.02)


def test_all_bfloat16_bit_patterns_survive_in_a_field(mode):
    bits = np.arange(2**16, dtype="uint16")
    source = nn.Buffer.of(bits.view(nn.zeros(1, "bfloat16").dtype))
    written, copied, loaded = (nn.Buffer(2**16, nn.init.zeros, "bfloat16") for _ in range(3))
    nn.visitors.build(written)
    mode(lambda: written.assign(source))()
    nn.visitors.copy_into(source, copied)
    nn.visitors.load_state_dict([loaded], nn.visitors.state_dict([source]))
    for field in (written, copied, loaded, nn.visitors.convert(source, "bfloat16", copy=True)):
        assert_equal(field.numpy().view("uint16"), bits)
