import numpy as np
import pytest

import nnkit as nn
from nnkit.optim import schedules
from tests.helpers import assert_close, batch, training_step
from tests.pytorch.networks import network

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
        ("Adam", {"lr": 0.01, "weight_decay": 0.1}),
        ("Adam", {"lr": 0.01, "betas": (0.9, 0.5), "amsgrad": True, "maximize": True}),
        ("RAdam", {"lr": 0.01, "weight_decay": 0.1}),
        ("RAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("RMSprop", {}),
        ("RMSprop", {"lr": 0.001, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
        ("Adagrad", {}),
        ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.2}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.01, "betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.5}),
    ],
)
def test_optimizers_follow_the_same_path(name, settings, mode):
    torch.manual_seed(0)
    theirs = network(torch.nn).double()
    ours = network(nn).to("float64").load_state_dict(theirs.state_dict())
    step = mode(training_step(ours, getattr(nn.optim, name)(ours, **settings)))
    optimizer = getattr(torch.optim, name)(theirs.parameters(), **settings)
    for number in range(50):
        x, y = batch(number)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(theirs(torch.tensor(x).double()), torch.tensor(y))
        loss.backward()
        optimizer.step()
        assert_close(step(x, y), loss.detach(), 1e-9, 0)
    for key, weight in ours.state_dict().items():
        assert_close(weight, theirs.state_dict()[key], 1e-8, 1e-10)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [((6, 4), {}), ((4, 6), {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"})],
)
def test_muon_follows_the_same_path(shape, settings, mode):
    start, *slopes = np.random.default_rng(0).standard_normal((51, *shape), "float32")
    ours, theirs = nn.Parameter.of(start), torch.tensor(start, requires_grad=True)
    optimizer = nn.optim.Muon(ours, 0.02, **settings)
    reference = torch.optim.Muon([theirs], 0.02, **settings)
    step = mode(lambda slope: optimizer.step((ours * slope).sum().backward()))
    for slope in slopes:
        theirs.grad = torch.tensor(slope)
        reference.step()
        step(slope)
        # Both iterate in bfloat16, so the order of a sum can change a step by its last bit.
        assert_close(ours, theirs.detach(), 0, 0.02 * 2**-8)


@pytest.mark.parametrize(
    ("name", "their_name", "settings"),
    [("Adam", "SparseAdam", {"eps": 1e-30}), ("Adagrad", "Adagrad", {"lr_decay": 0.1})],
)
def test_touched_rows_follow_the_sparse_optimizers(name, their_name, settings, mode):
    torch.manual_seed(0)
    theirs = torch.nn.Embedding(20, 3, padding_idx=1, sparse=True).double()
    ours = nn.Embedding(20, 3, padding_idx=1, sparse=True).to("float64")
    ours.load_state_dict(theirs.state_dict())
    optimizer = getattr(nn.optim, name)(ours, 0.05, touched_rows_only=True, **settings)
    reference = getattr(torch.optim, their_name)(theirs.parameters(), 0.05, **settings)
    step = mode(lambda indices: optimizer.step(ours(indices).square().sum().backward()))
    for indices in torch.randint(20, (50, 8)):
        reference.zero_grad()
        theirs(indices).square().sum().backward()
        with torch.sparse.check_sparse_tensor_invariants():
            reference.step()
        step(indices.numpy())
    assert_close(ours.weight, theirs.weight.detach(), 1e-8, 1e-10)


def one_cycle(**settings):
    theirs = {"max_lr": 0.1, "total_steps": 50, "cycle_momentum": False, **settings}
    return schedules.one_cycle(0.1, 50, **settings), [("OneCycleLR", theirs)]


@pytest.mark.parametrize(
    ("schedule", "parts"),
    [
        (schedules.constant(0.1), [("ConstantLR", {"factor": 1})]),
        (schedules.step(0.1, 7), [("StepLR", {"step_size": 7})]),
        (
            schedules.multi_step(0.1, [9, 0, 9, 30]),
            [("MultiStepLR", {"milestones": [0, 9, 9, 30]})],
        ),
        (schedules.exponential(0.1, 0.9), [("ExponentialLR", {"gamma": 0.9})]),
        (
            schedules.linear(0.1, 30, 0.02),
            [("LinearLR", {"start_factor": 1, "end_factor": 0.2, "total_iters": 30})],
        ),
        (schedules.cosine(0.1, 49, 0.01), [("CosineAnnealingLR", {"T_max": 49, "eta_min": 0.01})]),
        one_cycle(),
        one_cycle(pct_start=0.25, anneal_strategy="linear", div_factor=10, three_phase=True),
        (
            schedules.warmup(10, schedules.cosine(0.1, 40)),
            [
                ("LinearLR", {"start_factor": 0.1, "total_iters": 9}),
                ("CosineAnnealingLR", {"T_max": 40}),
            ],
        ),
    ],
)
def test_schedules_give_the_same_rates(schedule, parts):
    optimizer, library = torch.optim.SGD([torch.zeros(1)], 0.1), torch.optim.lr_scheduler
    made = [getattr(library, name)(optimizer, **settings) for name, settings in parts]
    scheduler = made[0] if len(made) == 1 else library.SequentialLR(optimizer, made, [10])
    for number in range(50):
        assert schedule(number) == pytest.approx(scheduler.get_last_lr()[0], rel=1e-9)
        optimizer.step()
        scheduler.step()
