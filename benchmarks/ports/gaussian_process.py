"""A Gaussian process: learns a kernel's scales and the noise by the marginal likelihood."""

import math

import numpy as np

from benchmarks.peers import import_torch

FEATURES, RATE = 8, 0.05


def batches(count, small):
    rng = np.random.default_rng(0)
    sizes = rng.integers(*((8, 20) if small else (300, 600)), count)
    points = [rng.normal(size=(size, FEATURES)).astype("float32") for size in sizes]
    noises = [rng.normal(0, 0.1, size).astype("float32") for size in sizes]
    return [(x, np.sin(x[:, 0]) * x[:, 1] + noise) for x, noise in zip(points, noises, strict=True)]


def weights(small):
    """All are logarithms."""
    values = {"lengths": np.full(FEATURES, 0.7), "signal": 0.0, "noise": -1.0}
    return {name: np.array(value, "float32") for name, value in values.items()}


def nnkit_step(weights, small):
    import nnkit as nn

    kernel = {name: nn.Parameter.of(value) for name, value in weights.items()}
    optimizer = nn.optim.Adam(kernel, RATE)

    def step(x, y):
        count, z = x.shape[0], x / kernel["lengths"].exp()
        halves = z.square().sum(1) / 2
        covariance = (kernel["signal"] + z @ z.T - halves[:, None] - halves).exp()
        lower = nn.linalg.cholesky(covariance + kernel["noise"].exp() * nn.eye(count))
        white = nn.linalg.solve_triangular(lower, y[:, None], upper=False)
        index = nn.arange(count)
        loss = (white.square().sum() / 2 + lower[index, index].log().sum()) / count
        loss = loss + math.log(2 * math.pi) / 2
        optimizer.step(loss.backward())
        return loss

    return step


def torch_step(weights, small):
    torch = import_torch()
    kernel = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    optimizer = torch.optim.Adam(kernel.values(), RATE, fused=True)

    def step(x, y):
        x, y = torch.from_numpy(x), torch.from_numpy(y)
        count, z = x.shape[0], x / kernel["lengths"].exp()
        halves = z.square().sum(1) / 2
        covariance = (kernel["signal"] + z @ z.T - halves[:, None] - halves).exp()
        lower = torch.linalg.cholesky(covariance + kernel["noise"].exp() * torch.eye(count))
        white = torch.linalg.solve_triangular(lower, y[:, None], upper=False)
        loss = (white.square().sum() / 2 + lower.diagonal().log().sum()) / count
        loss = loss + math.log(2 * math.pi) / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
