"""An ensemble: one network's code runs on the stacked weights of all its members."""

import numpy as np

import nnkit as nn
from benchmarks import models
from benchmarks.peers import import_torch
from nnkit import functional as F


def _sizes(small):
    """Members, the most samples in a batch, and the widths."""
    return (3, 9, (5, 6, 3)) if small else (10, 128, (64, 128, 128, 10))


def batches(count, small):
    rng, (_, most, widths) = np.random.default_rng(0), _sizes(small)
    return [
        (rng.standard_normal((n, widths[0]), "float32"), rng.integers(widths[-1], size=n))
        for n in rng.integers(most // 2, most + 1, count)
    ]


def weights(small):
    count, _, widths = _sizes(small)
    members = [models.mlp(nn, F, widths).build(seed).state_dict() for seed in range(count)]
    return {name: np.stack([each[name] for each in members]) for name in members[0]}


def nnkit_step(weights, small):
    model = models.mlp(nn, F, _sizes(small)[2])
    stacked = {name: nn.Parameter.of(x) for name, x in weights.items()}
    optimizer = nn.optim.Adam(stacked)

    def loss_of(values, x, labels):
        return F.cross_entropy(nn.call(model, values, x), labels)

    def step(x, labels):
        loss = nn.vmap(loss_of, (0, None, None))(stacked, x, labels).mean()
        optimizer.step(loss.backward())
        return loss

    return step


def torch_step(weights, small):
    torch = import_torch()
    model = models.mlp(torch.nn, None, _sizes(small)[2])
    stacked = {name: torch.tensor(x, requires_grad=True) for name, x in weights.items()}
    optimizer = torch.optim.Adam(stacked.values(), fused=True)

    def loss_of(values, x, labels):
        logits = torch.func.functional_call(model, values, (x,))
        return torch.nn.functional.cross_entropy(logits, labels)

    def step(*batch):
        losses = torch.func.vmap(loss_of, (0, None, None))(stacked, *map(torch.from_numpy, batch))
        optimizer.zero_grad()
        (loss := losses.mean()).backward()
        optimizer.step()
        return loss.detach()

    return step
