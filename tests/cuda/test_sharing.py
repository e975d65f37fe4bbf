"""Memory that is shared with other libraries, threads and signal handlers."""

import pytest

import nnkit as nn
from nnkit.core.dispatch import apply
from nnkit.core.tape import Op
from nnkit.graph import primitives
from tests import interrupts
from tests.helpers import Holder
from tests.interrupts import assert_all_or_nothing
from tests.test_atomic import Run, assert_whole_beside_training


def zero(array):
    with array.device:
        array[...] = 0


def test_a_field_never_takes_the_memory_of_another_library(cuda, mode):
    model = Holder(w=nn.Parameter.of([0.0, 0.0])).to(cuda)
    optimizer = nn.optim.SGD(model, 1.0)
    step = mode(lambda: optimizer.step(model.w.sum().backward()))
    step()
    array = nn.tensor([1.0, 2.0], device=cuda)._data  # an array of CuPy's own
    model.w.assign(nn.from_dlpack(array))
    step()
    assert (array.get().tolist(), model.w.tolist()) == ([1, 2], [0, 1])
    model.w.assign(nn.from_dlpack(array))
    zero(array)
    assert model.w.tolist() == [1, 2]


def test_a_write_to_exported_memory_reaches_no_copy(cuda):
    model = Holder(w=nn.Buffer.of([1.0, 2.0])).to(cuda)
    earlier = model.copy()
    zero(nn.from_dlpack(model.w.detach())._data)
    exported = nn.from_dlpack(model.w)
    later = model.copy()
    zero(exported._data)
    assert [x.w.tolist() for x in (earlier, later, model)] == [[1, 2], [1, 2], [0, 0]]


def test_windows_hold_the_field_that_they_view(cuda):
    field = nn.visitors.convert(nn.Buffer.of([[1.0, 2.0]]), cuda)
    step = nn.compile(lambda: field.assign(field + 1))
    step()
    view = apply(Op(primitives.windows), field, slides=((2, 1, 1, 1, 0),))
    step()
    assert (view.flatten().tolist(), field.tolist()) == ([2, 3], [[3, 4]])


@pytest.mark.parametrize("name", ["SGD", "sparse"])
def test_an_interrupted_step_changes_all_or_nothing(name, cuda, mode):
    assert_all_or_nothing(interrupts.step(name, mode, cuda), 20)


def test_a_snapshot_waits_for_a_compiled_call(cuda):
    run = Run("compiled", cuda)
    assert_whole_beside_training(run)
    assert run.step.func.traces == 1
