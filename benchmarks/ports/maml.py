"""Second-order MAML: learns weights from which a few steps of descent fit any sine wave."""

import numpy as np

import nnkit as nn
from benchmarks.peers import import_torch
from nnkit import functional as F

INNER_RATE = 0.01


def _sizes(small):
    """Tasks in a batch, the most points in one, width, and inner steps."""
    return (2, 9, 8, 1) if small else (8, 40, 64, 3)


def batches(count, small):
    """Points to adapt to, and points to be judged on, each `(tasks, points, 1)`."""
    tasks, most, *_ = _sizes(small)
    rng, made = np.random.default_rng(0), []
    for _ in range(count):
        height, phase = rng.uniform(0.1, 5, (tasks, 1, 1)), rng.uniform(0, np.pi, (tasks, 1, 1))
        xs = [rng.uniform(-5, 5, (tasks, points, 1)) for points in rng.integers(5, most + 1, 2)]
        made.append(tuple(y.astype("float32") for x in xs for y in (x, height * np.sin(x + phase))))
    return made


def _network(layers, small):
    width, linear = _sizes(small)[2], layers.Linear
    hidden = linear(1, width), layers.Tanh(), linear(width, width), layers.Tanh()
    return layers.Sequential(*hidden, linear(width, 1))


def weights(small):
    return _network(nn, small).build(seed=0).state_dict()


def nnkit_step(weights, small):
    model = _network(nn, small).load_state_dict(weights)
    optimizer = nn.optim.Adam(model)

    def adapted_loss(x, y, test_x, test_y):
        fast = dict(nn.walk(model))
        for _ in range(_sizes(small)[3]):
            loss = F.mse_loss(nn.call(model, fast, x), y)
            grads = nn.grad(loss, list(fast.values()), create_graph=True)
            fast = {k: w - INNER_RATE * g for (k, w), g in zip(fast.items(), grads, strict=True)}
        return F.mse_loss(nn.call(model, fast, test_x), test_y)

    def step(*batch):
        loss = nn.vmap(adapted_loss)(*batch).mean()
        optimizer.step(loss.backward())
        return loss

    return step


def torch_step(weights, small):
    torch = import_torch()
    model = _network(torch.nn, small)
    model.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def loss_of(values, x, y):
        return torch.nn.functional.mse_loss(torch.func.functional_call(model, values, (x,)), y)

    def adapted_loss(x, y, test_x, test_y):
        fast = dict(model.named_parameters())
        for _ in range(_sizes(small)[3]):
            grads = torch.func.grad(loss_of)(fast, x, y)
            fast = {k: w - INNER_RATE * grads[k] for k, w in fast.items()}
        return loss_of(fast, test_x, test_y)

    def step(*batch):
        loss = torch.func.vmap(adapted_loss)(*map(torch.from_numpy, batch)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
