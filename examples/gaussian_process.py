"""Fits a Gaussian process to noisy samples of a function, and predicts it with error bars.

The kernel has a length scale for each input. Only the first of three inputs matters, and the
marginal likelihood finds that out. Each step takes another count of points, all in one trace.
"""

import argparse

import numpy as np

import nnkit as nn


class GaussianProcess(nn.Module):
    def __init__(self, inputs: int) -> None:
        self.log_lengths = nn.Parameter((inputs,), nn.init.zeros)
        self.log_signal = nn.Parameter((), nn.init.zeros)
        self.log_noise = nn.Parameter((), nn.init.zeros)

    def kernel(self, a: nn.Tensor, b: nn.Tensor) -> nn.Tensor:
        distances = ((a[:, None] - b) / self.log_lengths.exp()).square().sum(axis=-1)
        return (2 * self.log_signal - distances / 2).exp()

    def whiten(self, x: nn.Tensor, values: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor]:
        """The Cholesky factor `L` of the samples' covariance, and `L⁻¹ values`."""
        noise = (2 * self.log_noise).exp() * nn.eye(x.shape[0])
        lower = nn.linalg.cholesky(self.kernel(x, x) + noise)
        return lower, nn.linalg.solve_triangular(lower, values, upper=False)

    def loss(self, x: nn.Tensor, y: nn.Tensor) -> nn.Tensor:
        """The negative log marginal likelihood for each point, up to a constant."""
        (lower, white), index = self.whiten(x, y), nn.arange(x.shape[0])
        return (white.square() / 2 + lower[index, index].log()).mean()

    def predict(self, x: nn.Tensor, y: nn.Tensor, new: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor]:
        """The mean and the deviation of a sample at each new point."""
        _, white = self.whiten(x, nn.concatenate([y[:, None], self.kernel(x, new)], axis=1))
        prior = (2 * self.log_signal).exp() + (2 * self.log_noise).exp()
        return white[:, 0] @ white[:, 1:], (prior - white[:, 1:].square().sum(axis=0)).sqrt()


def sample(rng: np.random.Generator, count: int) -> tuple[nn.Tensor, nn.Tensor]:
    x = rng.uniform(-2, 2, (count, 3))
    y = np.sin(3 * x[:, 0]) + rng.normal(0, 0.1, count)
    return nn.tensor(x, "float32"), nn.tensor(y, "float32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    rng, model = np.random.default_rng(0), GaussianProcess(3).build()
    optimizer = nn.optim.Adam(model, lr=0.05)

    @nn.compile
    def step(x: nn.Tensor, y: nn.Tensor) -> None:
        optimizer.step(model.loss(x, y).backward())

    for _ in range(options.steps):
        step(*sample(rng, rng.integers(50, 150)))
    lengths = ", ".join(f"{x:.1f}" for x in model.log_lengths.exp().tolist())
    print(f"length scales: {lengths}; noise: {model.log_noise.exp():.3f}")

    new, truth = sample(rng, 500)
    mean, deviation = model.predict(*sample(rng, 200), new)
    covered = (abs(mean - truth) < 1.96 * deviation).mean()
    print(f"error: {(mean - truth).std():.3f}; within the 95% interval: {covered:.1%}")


if __name__ == "__main__":
    main()
