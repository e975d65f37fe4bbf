"""RealNVP: affine coupling layers map data to a normal distribution, by maximum likelihood."""

import numpy as np

import nnkit as nn
from benchmarks.peers import import_torch
from nnkit.distributions import Independent, Normal


def _sizes(small):
    """The most rows in a batch, features, width and couplings."""
    return (16, 8, 12, 2) if small else (512, 32, 128, 6)


def batches(count, small):
    rows, features, *_ = _sizes(small)
    rng = np.random.default_rng(0)
    noises = [rng.normal(size=(n, features)) for n in rng.integers(rows // 2, rows + 1, count)]
    return [((z + np.sin(2 * z[:, ::-1])).astype("float32"),) for z in noises]


def _couplings(layers, small):
    """Each gives a logarithmic scale and a shift for one half of the features, from the other."""
    _, features, width, count = _sizes(small)
    return [
        layers.Sequential(
            *(layers.Linear(features // 2, width), layers.ReLU()),
            *(layers.Linear(width, width), layers.ReLU()),
            layers.Linear(width, features),
        )
        for _ in range(count)
    ]


def weights(small):
    return nn.visitors.state_dict(nn.visitors.build(_couplings(nn, small), seed=0))


def nnkit_step(weights, small):
    couplings = _couplings(nn, small)
    nn.visitors.load_state_dict(couplings, weights)
    optimizer = nn.optim.Adam(couplings)
    prior = Independent(Normal(nn.zeros(_sizes(small)[1]), 1), 1)

    def step(x):
        (kept, moved), log_det = nn.split(x, sections=2, axis=1), 0
        for coupling in couplings:
            scale, shift = coupling(kept).split(sections=2, axis=1)
            scale = scale.tanh()
            kept, moved, log_det = moved * scale.exp() + shift, kept, log_det + scale.sum(1)
        loss = -(prior.log_prob(nn.concatenate([kept, moved], 1)) + log_det).mean()
        optimizer.step(loss.backward())
        return loss

    return step


def torch_step(weights, small):
    torch = import_torch()
    couplings = torch.nn.ModuleList(_couplings(torch.nn, small))
    couplings.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    optimizer = torch.optim.Adam(couplings.parameters(), fused=True)
    normal = torch.distributions.Normal(torch.zeros(_sizes(small)[1]), 1)
    prior = torch.distributions.Independent(normal, 1)

    def step(x):
        (kept, moved), log_det = torch.from_numpy(x).chunk(2, 1), 0
        for coupling in couplings:
            scale, shift = coupling(kept).chunk(2, 1)
            scale = scale.tanh()
            kept, moved, log_det = moved * scale.exp() + shift, kept, log_det + scale.sum(1)
        loss = -(prior.log_prob(torch.cat([kept, moved], 1)) + log_det).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
