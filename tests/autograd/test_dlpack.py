import copy

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from tests.helpers import Holder, assert_equal


def test_memory_is_shared_both_ways():
    array = np.arange(6.0).reshape(2, 3)
    returned = np.from_dlpack(nn.from_dlpack(array.T))
    assert np.shares_memory(array, returned)
    assert_equal(returned, array.T)


def test_bfloat16_passes_although_numpy_cannot_export_it():
    x = nn.tensor([1.5, -2.0], "bfloat16")
    twin = nn.from_dlpack(x)
    assert twin.dtype == x.dtype
    assert np.shares_memory(np.asarray(twin), np.asarray(x))


def test_a_foreign_write_reaches_only_the_tensor_that_was_exported():
    model, zeros = nn.Linear(2, 2).build(0), nn.zeros(3)
    twin = model.copy()
    with nn.no_grad():
        np.from_dlpack(model.weight)[:] = 7
    np.from_dlpack(zeros)[0] = 1
    assert (model.weight == 7).all()
    assert not (twin.weight == 7).any()
    assert_equal(zeros, [1, 0, 0])


EXPORTS = {
    "detached": lambda weight: weight.detach(),
    "transposed": lambda weight: weight.detach().T,
    "a row": lambda weight: weight.detach()[0],
    "reshaped": lambda weight: weight.detach().reshape(-1),
    "converted to its own dtype": lambda weight: weight.detach().to("float32"),
}


@pytest.mark.parametrize("source", ["built", "loaded", "mapped", "trained"])
@pytest.mark.parametrize("export", EXPORTS)
def test_a_write_to_a_value_reaches_no_field_and_no_gradient(export, source, tmp_path):
    model, x = nn.Linear(2, 2).build(0), nn.tensor([1.0, 1.0], requires_grad=True)
    if source == "trained":
        nn.compile(lambda: model.weight.assign(model.weight * 2))()
    elif source != "built":
        model.save(tmp_path / "m.safetensors")
        model.load(tmp_path / "m.safetensors", mmap=source == "mapped")
    before = model.weight.numpy()
    np.from_dlpack(EXPORTS[export](model.weight))[...] = 0  # while the field alone holds it
    twin, ema, loss = model.copy(), nn.EMA(model), model(x).sum()
    value = EXPORTS[export](model.weight)
    np.from_dlpack(value)[...] = 0
    assert not value.any()
    for each in (model, twin, ema.model):
        assert_equal(each.weight, before)
    assert_equal(loss.backward()[x], before.sum(0))


class Taking(nn.Visitor):
    def visit_tensor(self, name, tensor, other):
        return other.detach()


def assigned(model):
    other = nn.Linear(2, 2).build(1)
    other.weight.assign(model.weight)
    return other


LATER = {
    "copy": lambda model: model.copy(),
    "deepcopy": copy.deepcopy,
    "deepcopy of a value": lambda model: Holder(weight=copy.deepcopy(model.weight.detach())),
    "EMA": lambda model: nn.EMA(model).model,
    "to": lambda model: model.to("float32", copy=True),
    "copy_into": lambda model: nn.visitors.copy_into(model, nn.Linear(2, 2)),
    "a visitor": lambda model: Taking().apply(nn.Linear(2, 2), model),
    "assign": assigned,
    "load_state_dict": lambda model: nn.Linear(2, 2).load_state_dict(dict(nn.walk(model))),
}


@pytest.mark.parametrize("take", LATER)
def test_what_is_taken_from_an_exported_field_keeps_its_value(take):
    model = nn.Linear(2, 2).build(0)
    with nn.no_grad():
        before, first, second = model.weight.numpy(), *map(np.from_dlpack, [model.weight] * 2)
    taken = LATER[take](model)
    first[...] = 0
    assert not second.any()
    assert not model.weight.any()
    assert_equal(taken.weight, before)


def test_a_tensor_that_shares_with_none_is_exported_without_a_copy():
    for x in (nn.arange(6) + 1, (nn.arange(6) + 1).reshape(2, 3).T):
        address = x._data.ctypes.data
        assert np.from_dlpack(x).ctypes.data == address


@pytest.mark.parametrize("wrap", [nn.from_dlpack, np.asarray, memoryview])
def test_a_step_never_writes_to_memory_that_a_field_was_given(wrap, mode):
    array, model = np.ones(2, "float32"), Holder(w=nn.Parameter.of([0.0, 0.0]))
    optimizer = nn.optim.SGD(model, 1.0)
    step = mode(lambda: optimizer.step(model.w.sum().backward()))
    step()
    model.w.assign(wrap(array))
    step()
    with nn.no_grad():
        exported = np.from_dlpack(model.w)
    step()
    assert (array.tolist(), exported.tolist(), model.w.tolist()) == ([1, 1], [0, 0], [-1, -1])


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(errors.GradientError, match="detach"):
        np.from_dlpack(nn.tensor([1.0], requires_grad=True))
    for producer in ([1.0], np.ones(1, complex)):
        with pytest.raises(errors.DTypeError):
            nn.from_dlpack(producer)


def test_tensor_copies_even_a_tensor():
    array = np.ones(2)
    copy = nn.tensor(nn.from_dlpack(array))
    array[:] = 9
    assert_equal(copy, [1, 1])


def test_a_reversed_tensor_is_exported_with_positive_strides():
    exported = np.from_dlpack(nn.arange(3).flip())
    assert (exported.tolist(), exported.strides) == ([2, 1, 0], (8,))
