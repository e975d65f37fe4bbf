"""Each repair that an optimizer's error suggests gives the right numbers."""

import numpy as np
import pytest

import nnkit as nn
from nnkit.optim import SGD, Adam, AdamW, Lookahead, Muon
from tests.helpers import Holder, assert_close


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setenv("NNKIT_JIT", "0")  # no advice depends on kernels
    return Holder(body=nn.Parameter.of([[0.0]]), head=nn.Parameter.of([0.0]))


def loss(model):
    return model.body.sum() + model.head.sum()


def stepped(model, *optimizers):
    grads = loss(model).backward()
    for optimizer in optimizers:
        optimizer.step(grads)
    return [model.body.item(), model.head.item()]


def assigning_momentum(model):
    SGD(model).momentum = 0.5


# The mistake, the advice, optimizers that follow it, and the weights after a gradient of 1.
CASES = [
    (
        lambda model: SGD(model, 1.0).step(loss(model)),
        "write step(loss.backward())",
        lambda model: [SGD(model, 1.0)],
        [-1, -1],
    ),
    (
        lambda model: SGD([{"params": model.head, "lr": 0.1}], 1.0),
        'groups={"head": {"lr": 0.1}}',
        lambda model: [SGD(model, 1.0, groups={"head": {"lr": 0.1}})],
        [-1, -0.1],
    ),
    (
        lambda model: SGD(Holder(layer=Holder(bias=model.head)), groups=["*.bias"]),
        'groups like {"*.bias": {"lr_scale": 2}}',
        lambda model: [SGD({"x": {"bias": model.head}}, 1.0, groups={"*.bias": {"lr_scale": 2}})],
        [0, -2],
    ),
    (
        lambda model: SGD(model, groups={"*": {"lr": 1.0}, "head": {"lr": 2.0}}),
        "narrow one of the patterns",
        lambda model: [SGD(model, groups={"body": {"lr": 1.0}, "head": {"lr": 2.0}})],
        [-1, -2],
    ),
    (
        lambda model: Lookahead(model),
        "write Lookahead(nn.optim.Adam(model))",
        lambda model: [Lookahead(Adam(model))] * 5,
        [-0.0025, -0.0025],
    ),
    (
        lambda model: Lookahead(Lookahead(SGD(model, 1.0)), k=1),
        "wrap a new one",
        lambda model: [Lookahead(SGD(model, 1.0), k=1)],
        [-0.5, -0.5],
    ),
    (
        assigning_momentum,
        "pass it when the optimizer is made",
        lambda model: [SGD(model, 1.0, momentum=0.5)] * 2,
        [-2.5, -2.5],
    ),
    (
        lambda model: SGD(model, nesterov=True),
        "nesterov needs a momentum above 0",
        lambda model: [SGD(model, 1.0, momentum=0.5, nesterov=True)],
        [-1.5, -1.5],
    ),
    (
        lambda model: SGD(model, clamp=-0.5),
        "(low, high), where one may be None",
        lambda model: [SGD(model, 1.0, clamp=(-0.5, None))],
        [-0.5, -0.5],
    ),
    (
        lambda model: Muon(model),
        "{name: p for name, p in nn.walk(model) if p.ndim == 2}, and AdamW the rest",
        lambda model: [
            Muon({name: p for name, p in nn.walk(model) if p.ndim == 2}, 1.0, ns_steps=0),
            AdamW({name: p for name, p in nn.walk(model) if p.ndim != 2}, 0.5),
        ],
        [-1, -0.5],
    ),
]


@pytest.mark.parametrize(("mistake", "advice", "repair", "expected"), CASES)
def test_a_repair_trains_rightly(mistake, advice, repair, expected, model):
    with pytest.raises(nn.Error) as refusal:
        mistake(model)
    assert advice in str(refusal.value)
    assert_close(stepped(model, *repair(model)), expected)


def test_skipping_what_is_not_finite(model):
    with pytest.raises(nn.Error, match='pass on_nonfinite="skip"'):
        SGD(model, 1.0).step((loss(model) * np.nan).backward())
    optimizer = SGD(model, 1.0, on_nonfinite="skip")
    optimizer.step((loss(model) * np.nan).backward())
    assert (stepped(model, optimizer), optimizer.skipped) == ([-1, -1], 1)


def test_giving_the_table_to_another_optimizer(model):
    model.table = table = nn.Embedding(3, 1, sparse=True).build(0)
    with pytest.raises(nn.Error, match="give the table to another optimizer"):
        Muon([model.body, table], groups={"1": {"touched_rows_only": True}})
    before, grads = table.weight.numpy(), (model.body + table([1])).sum().backward()
    Muon(model.body, 1.0, ns_steps=0).step(grads)
    SGD(table, 1.0, touched_rows_only=True).step(grads)
    assert_close(table.weight, before - [[0], [1], [0]])
    assert_close(model.body, [[-1]])
