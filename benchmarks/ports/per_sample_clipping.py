"""DP-SGD's step, less its noise: each sample's gradient is clipped before they are averaged."""

import numpy as np

import nnkit as nn
from benchmarks import models
from benchmarks.peers import import_torch
from nnkit import functional as F

LIMIT, RATE = 1.0, 0.1


def _sizes(small):
    """The mean size of a batch, and the widths."""
    return (8, (5, 6, 3)) if small else (64, (196, 128, 64, 10))


def batches(count, small):
    """Poisson sampling gives each batch another size."""
    rng, (mean, widths) = np.random.default_rng(0), _sizes(small)
    sizes = rng.poisson(mean, count).clip(4)
    return [
        (rng.standard_normal((n, widths[0]), "float32"), rng.integers(widths[-1], size=n))
        for n in sizes
    ]


def weights(small):
    return models.mlp(nn, F, _sizes(small)[1]).build(seed=0).state_dict()


def nnkit_step(weights, small):
    model = models.mlp(nn, F, _sizes(small)[1]).load_state_dict(weights)
    optimizer = nn.optim.SGD(model, RATE)

    def of_sample(x, label):
        loss = F.cross_entropy(model(x[None]), label[None])
        return loss.detach(), loss.backward()

    def step(x, labels):
        losses, each = nn.vmap(of_sample)(x, labels)
        norms = nn.stack([g.flatten(1).norm(axis=1) for g in each.values()]).norm(axis=0)
        shares = LIMIT / norms.clip(LIMIT) / x.shape[0]
        means = [(w, (shares @ g.flatten(1)).reshape(w.shape)) for w, g in each.items()]
        optimizer.step(nn.Gradients(means))
        return losses.mean()

    return step


def torch_step(weights, small):
    torch = import_torch()
    model = models.mlp(torch.nn, None, _sizes(small)[1])
    model.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    optimizer = torch.optim.SGD(model.parameters(), RATE, fused=True)
    values = {name: x.detach() for name, x in model.named_parameters()}

    def loss_of(values, x, label):
        logits = torch.func.functional_call(model, values, (x[None],))
        return torch.nn.functional.cross_entropy(logits, label[None])

    of_samples = torch.func.vmap(torch.func.grad_and_value(loss_of), (None, 0, 0))

    def step(*batch):
        each, losses = of_samples(values, *map(torch.from_numpy, batch))
        norms = torch.stack([g.flatten(1).norm(dim=1) for g in each.values()]).norm(dim=0)
        shares = LIMIT / norms.clamp(LIMIT) / len(losses)
        for name, w in model.named_parameters():
            w.grad = (shares @ each[name].flatten(1)).reshape(w.shape)
        optimizer.step()
        return losses.mean()

    return step
