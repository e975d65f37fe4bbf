"""Arguments, results and writes."""

import copy
import dataclasses
from collections import namedtuple

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit import functional as F
from tests.helpers import (
    Classifier,
    assert_close,
    assert_equal,
    assert_same_weights,
    batch,
    fingerprint,
    training_step,
)

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: object


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4), ("bfloat16", 2e-2)]
)
def test_compiled_training_follows_eager(dtype, tolerance):
    models = [Classifier().to(dtype).build(0) for _ in range(2)]
    eager, other = (training_step(m, nn.optim.AdamW(m, 0.01, clip_norm=0.5)) for m in models)
    compiled = nn.compile(other)
    for number in range(20):
        assert_close(compiled(*batch(number)), eager(*batch(number)), tolerance, tolerance)
    assert_same_weights(*models, rtol=tolerance, atol=tolerance)
    assert compiled.traces == 1


def test_results_stay_valid_after_later_calls():
    add_one = nn.compile(lambda x: x + 1)
    results = [add_one(nn.tensor(1.1)), add_one(nn.tensor(1.2))]
    assert_close(nn.stack(results), [2.1, 2.2])


def test_structures_pass_in_and_out():
    field = nn.Buffer.of(1.0)

    @nn.compile
    def shuffle(pair, *, named):
        total = pair.left + named["batch"].x
        return {"pair": Pair(total, total), "rest": [None, "text", field, Batch(pair.right)]}

    for number in (1.0, 2.0):
        result = shuffle(Pair(np.array(number), nn.tensor(7)), named={"batch": Batch(nn.ones(()))})
        assert float(result["pair"].left) == float(result["pair"].right) == number + 1
        assert result["rest"][:2] == [None, "text"]
        assert result["rest"][2] is field
        assert int(result["rest"][3].x) == 7
    assert shuffle.traces == 1


@pytest.mark.parametrize(
    "prepare",
    [
        np.asfortranarray,
        lambda x: x[::-1],
        lambda x: x.astype(">f4"),
        lambda x: nn.tensor(x.T).T,
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
)
def test_arguments_in_any_layout(prepare):
    x = np.arange(6, dtype="float32").reshape(2, 3)
    compiled = nn.compile(lambda x: x * nn.arange(3))
    compiled(x), compiled(nn.tensor(x))
    assert_equal(compiled(prepare(x)), np.asarray(prepare(x)) * np.arange(3))


def test_a_result_does_not_share_the_callers_array():
    array = np.ones(2, "float32")
    result = nn.compile(lambda x: x)(array)
    array[:] = 5
    assert_equal(result, [1, 1])


def test_float64_data_widens_nothing_even_after_arithmetic(mode):
    model = nn.Linear(4, 2).build(0)
    assert mode(lambda x: model((x.reshape(1, 4) - 1) / x.max()))(np.ones(4)).dtype == np.float32


def test_gradients_can_be_returned_and_passed_in():
    model = nn.Linear(2, 1).build(0)
    optimizer, x = nn.optim.SGD(model, 1.0), nn.tensor([1.0, 2.0], requires_grad=True)
    before = model.weight.numpy()
    differentiate = nn.compile(lambda x: model(x).backward())
    gradients = differentiate(x) + differentiate(x)
    assert_close(gradients[x], 2 * before[0])
    nn.compile(optimizer.step)(gradients)
    assert_close(model.weight, before - [2, 4])


def test_gradients_never_stop_silently_at_the_boundary():
    weight = nn.Parameter.of(2.0)
    with pytest.raises(errors.GradientError, match=r"backward\(\) inside it"):
        (nn.compile(lambda: weight * 3)() * weight).backward()
    with pytest.raises(errors.GradientError, match="history of its argument"):
        nn.compile(lambda x: (x * weight).backward())(weight * 3)


def test_a_method_can_be_compiled_and_its_module_copied():
    class Model(nn.Linear):
        @nn.compile
        def forward(self, x):
            return super().forward(x)

    model = Model(2, 2).build(0)
    twin = copy.deepcopy(model).reset(1)
    for each in (model, twin):
        assert_close(each(nn.ones(2)), F.linear(nn.ones(2), each.weight, each.bias))


def test_writes_take_effect_in_program_order(mode):
    a, b = nn.Buffer.of([[1.0, 2.0], [3.0, 4.0]]), nn.Buffer.of(np.zeros((2, 2)))

    @mode
    def shuffle():
        old = a.detach()
        a.assign(b + 10)
        b.assign(old.T)
        a.assign(a + b)
        return old, a * 1

    assert_equal(nn.stack(shuffle()), [[[1, 2], [3, 4]], [[11, 13], [12, 14]]])
    assert_equal(nn.stack(shuffle()), [[[11, 13], [12, 14]], [[22, 25], [25, 28]]])


def test_a_write_never_reaches_what_was_read_or_copied_earlier():
    model = nn.Linear(2, 2).build(0)
    step = nn.compile(lambda: model.weight.assign(model.weight + 1))
    for hold in (
        lambda: model.weight.detach(),
        lambda: model.weight[1:].T,
        lambda: model.copy().weight,
        lambda: np.asarray(model.weight.detach()),
    ):
        step()
        held = hold()
        before = np.array(held.numpy() if isinstance(held, nn.Tensor) else held)
        step()
        assert_equal(held, before)


def test_storage_that_nothing_else_holds_is_overwritten_in_place():
    field = nn.Buffer.of(np.zeros(4))
    step = nn.compile(lambda: field.assign(field + 1))
    step()
    address = field._data.ctypes.data
    step()
    assert (field._data.ctypes.data, field.tolist()) == (address, [2] * 4)


def test_a_failed_check_keeps_earlier_writes_and_prevents_later_ones(mode):
    early, both, late = (nn.Buffer.of(0) for _ in range(3))

    @mode
    def step(position):
        ahead = late + 1
        early.assign(early + 1)
        both.assign(both + 1)
        picked = nn.arange(3)[position]
        both.assign(both + 10)
        late.assign(ahead)
        return picked

    step(nn.tensor([0]))
    with pytest.raises(IndexError, match="index 3"):
        step(nn.tensor([3]))
    assert [int(field) for field in (early, both, late)] == [2, 12, 1]


def test_a_failed_step_leaves_what_the_uncompiled_one_leaves():
    states = []
    for wrap in (nn.compile, lambda step: step):
        model = Classifier().build(0)
        optimizer = nn.optim.AdamW(model)
        with pytest.raises(IndexError):
            wrap(training_step(model, optimizer))(batch()[0], np.full(6, 3))
        states.append(fingerprint([model, optimizer]))
    assert states[0] == states[1]


def test_the_switch_runs_plain_numpy(monkeypatch):
    monkeypatch.setenv("NNKIT_JIT", "0")
    compiled = nn.compile(lambda x: float(x.to("float32")))
    assert [compiled(np.array(number)) for number in (1, 2)] == [1, 2]
    assert "NNKIT_JIT=0" in compiled.explain()
    assert nn.compile(lambda batch, y: batch["x"][0] + y)({"x": [nn.ones(())]}, np.array(2)) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda state, total, w: state.update(h=state["h"] + 1),
        lambda state, total, w: (w * state["h"]).backward(into=total),
    ],
)
def test_changing_an_argument_raises_instead_of_being_lost(change):
    with pytest.raises(errors.CompileError, match="return"):
        nn.compile(change)({"h": nn.ones(())}, nn.Gradients(), nn.Parameter.of(1.0))


def test_returning_the_new_values_carries_them_from_call_to_call():
    @nn.compile
    def advance(state, total):
        return {"h": state["h"] + 1}, total + (w * state["h"]).backward()

    w, carried = nn.Parameter.of(1.0), ({"h": nn.ones(())}, nn.Gradients())
    for _ in range(3):
        carried = advance(*carried)
    assert (float(carried[0]["h"]), float(carried[1][w])) == (4, 6)


@pytest.mark.parametrize(
    "prepare", [lambda t: (t - 1.7e9) / 60, lambda t: 2 ** (t % 7), lambda t: t - t.mean()]
)
def test_arithmetic_on_array_arguments_has_numpys_dtypes(prepare):
    times = np.array([1700000030, 1700000061])
    result = nn.compile(prepare)(times)
    assert result.dtype == prepare(times).dtype
    assert_equal(result, prepare(times))
