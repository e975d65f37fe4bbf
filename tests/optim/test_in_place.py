"""An uncompiled step keeps its binding and overwrites storage. Neither may ever show."""

from dataclasses import dataclass

import numpy as np
import pytest

import nnkit as nn
from nnkit.optim import SGD, AdamW
from tests.helpers import (
    Classifier,
    Holder,
    assert_equal,
    assert_same_weights,
    batch,
    training_step,
)
from tests.optim.test_optimizer import pusher, weights

EDITS = {
    "append": lambda model, new: model.items.append(new),
    "replace": lambda model, new: model.items.__setitem__(0, new),
    "nested": lambda model, new: model.nested[0]["inner"].append(new),
    "key": lambda model, new: model.nested[0].update(extra=new),
    "attribute": lambda model, new: setattr(model, "extra", new),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_parameter_that_joins_later_trains(edit):
    model = Holder(items=[nn.Parameter.of(0.0)], nested=({"inner": []},))
    new, step = nn.Parameter.of(0.0), pusher(model, SGD(model, 1.0))
    for _ in range(3):
        step(1.0)
    EDITS[edit](model, new)
    step(1.0)
    assert float(new) == -1


def test_a_parameter_that_left_a_plain_list_stops_training():
    kept, dropped = tree = [nn.Parameter.of(0.0), nn.Parameter.of(0.0)]
    optimizer = SGD(tree, 1.0)
    for number in range(4):
        del tree[2 - number // 3 :]
        optimizer.step((kept + dropped).backward())
    assert (float(kept), float(dropped)) == (-4, -3)


def test_what_was_read_before_a_step_keeps_its_value():
    model = weights(w=[1.0, 2.0])
    optimizer = SGD(model, 0.5)
    holders = [
        lambda: model.w.detach(),
        lambda: model.w[::-1][::-1],
        lambda: model.copy().w,
        lambda: np.asarray(model.w.detach()),
        lambda: np.from_dlpack(model.w.detach()),
    ]
    for hold in holders:
        before, held = model.w.numpy(), hold()
        pusher(model, optimizer)(1.0)
        assert_equal(held, before)
        assert_equal(model.w, before - 0.5)
    grads = nn.Gradients([(model.w, model.w)])  # the gradient is the weight's own storage
    optimizer.step(grads)
    assert_equal(2 * model.w, grads[model.w])


def test_gradients_of_any_layout_and_dtype():
    model = weights(w=np.zeros((2, 3)), nothing=np.zeros((0, 2)))
    optimizer, base = SGD(model, 1.0), nn.tensor(np.arange(12.0).reshape(3, 4), "float32")
    views = [base[:2, :3], base[:, :2].T, base[:0:-1, :0:-1], base[0, :3].broadcast_to((2, 3))]
    for gradient in [*views, views[0].to("float64")]:
        expected = model.w.numpy() - gradient.numpy()
        optimizer.step(nn.Gradients([(model.w, gradient), (model.nothing, model.nothing)]))
        assert_equal(model.w, expected)


def test_a_steady_step_takes_no_new_storage():
    model = Classifier().build(0)
    optimizer = AdamW(model)
    step, addresses = training_step(model, optimizer), []
    for _ in range(3):
        step(*batch())
        fields = nn.walk([model, optimizer._slots])
        addresses.append([field._data.ctypes.data for _, field in fields])
    assert addresses[1] == addresses[2]


@dataclass(frozen=True)
class Sorting(nn.optim.Rule):
    is_pure = True

    def state(self):
        return ()

    def update(self, weight, gradient, state, lr, step):
        return nn.sort(weight - lr * gradient), {}


def test_a_pure_rule_may_leave_native_code_to_sort():
    model = weights(w=np.arange(100.0)[::-1])
    optimizer = nn.optim.Optimizer(model, Sorting(), 1.0)
    pusher(model, optimizer)(1.0)
    assert_equal(model.w, np.arange(100.0) - 1)
    assert optimizer.steps == 1


def test_it_agrees_with_plain_numpy(monkeypatch):
    models = [Classifier().build(0), Classifier().build(0)]
    for model, allowed in zip(models, "10", strict=True):
        monkeypatch.setenv("NNKIT_JIT", allowed)
        step = training_step(model, AdamW(model, 0.01, clip_norm=0.5))
        for number in range(5):
            step(*batch(number))
    assert_same_weights(*models)
