"""A selective state-space layer, as in Mamba: the input sets how fast each state decays."""

import numpy as np

import nnkit as nn
from benchmarks.peers import import_torch
from nnkit import functional as F

WORDS = 32


def _sizes(small):
    """Samples, the greatest length, the width, and the states of each feature."""
    return (2, 9, 6, 4) if small else (8, 96, 64, 16)


def batches(count, small):
    """Tokens `(time, samples)`, and the tokens that follow them."""
    rng, (samples, most, *_) = np.random.default_rng(0), _sizes(small)
    texts = [
        rng.integers(WORDS, size=(n, samples)) for n in rng.integers(most // 2, most, count) + 1
    ]
    return [(x[:-1], x[1:].ravel()) for x in texts]


def _network(layers, F, scan, small):
    """`scan(step, state, xs)` is the one part that the two libraries spell differently."""
    *_, width, states = _sizes(small)

    class Model(layers.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.rates = (
                layers.Embedding(WORDS, width),
                layers.Embedding(width, states),
            )
            self.interval, self.head = layers.Linear(width, width), layers.Linear(width, WORDS)
            self.write, self.read = layers.Linear(width, states), layers.Linear(width, states)

        def forward(self, ids):
            x, rates = self.tokens(ids), -self.rates.weight.exp()

            def step(state, item):
                x, interval, write, read = item
                decay = (interval[..., None] * rates).exp()
                state = decay * state + (interval * x)[..., None] * write[:, None]
                return state, (state * read[:, None]).sum(-1)

            xs = x, F.softplus(self.interval(x)), self.write(x), self.read(x)
            y = scan(step, (ids.shape[1], width, states), xs)
            return self.head(y * F.silu(x)).reshape(-1, WORDS)

    return Model()


def _nnkit_network(small):
    return _network(nn, F, lambda step, shape, xs: nn.scan(step, nn.zeros(shape), xs)[1], small)


def weights(small):
    return _nnkit_network(small).build(seed=0).state_dict()


def nnkit_step(weights, small):
    model = _nnkit_network(small).load_state_dict(weights)
    optimizer = nn.optim.Adam(model)

    def step(ids, labels):
        loss = F.cross_entropy(model(ids), labels)
        optimizer.step(loss.backward())
        return loss

    return step


def torch_step(weights, small):
    torch = import_torch()

    def scan(step, shape, xs):
        state, ys = torch.zeros(shape), []
        for item in zip(*xs, strict=True):  # which unbinds them, and so has a fast gradient
            state, y = step(state, item)
            ys.append(y)
        return torch.stack(ys)

    model = _network(torch.nn, torch.nn.functional, scan, small)
    model.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(ids, labels):
        logits = model(torch.from_numpy(ids))
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
