import pytest

import nnkit as nn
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
