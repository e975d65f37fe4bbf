"""MAML: learns weights from which one step of descent, on ten points, fits any sine wave.

`nn.call` runs the network with adapted weights, `nn.grad` keeps their history, and `nn.vmap` does
that for a batch of tasks at once. The outer gradient passes through all three.
"""

import argparse

import numpy as np

import nnkit as nn
from nnkit import functional as F

TASKS, POINTS, INNER_RATE = 16, 10, 0.01


def tasks(rng: np.random.Generator, count: int) -> list[np.ndarray]:
    """For each wave, points to adapt to and points to be judged on."""
    height, phase = rng.uniform(0.1, 5, (count, 1, 1)), rng.uniform(0, np.pi, (count, 1, 1))
    inputs = rng.uniform(-5, 5, (2, count, POINTS, 1))
    return [part for x in inputs for part in (x, height * np.sin(x + phase))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    options = parser.parse_args()

    layers = nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1)
    model = nn.Sequential(*layers).build(seed=0)
    optimizer, weights = nn.optim.Adam(model, 3e-3), dict(nn.walk(model))

    @nn.vmap
    def losses(x, y, test_x, test_y):
        """Of one task: before it is adapted to, and after."""
        before = F.mse_loss(model(x), y)
        grads = nn.grad(before, list(weights.values()), create_graph=True)
        adapted = {k: w - INNER_RATE * g for (k, w), g in zip(weights.items(), grads, strict=True)}
        return before, F.mse_loss(nn.call(model, adapted, test_x), test_y)

    @nn.compile
    def step(*batch):
        optimizer.step(losses(*batch)[1].mean().backward())

    rng = np.random.default_rng(0)
    for _ in range(options.steps):
        step(*tasks(rng, TASKS))
    before, after = (x.mean().item() for x in losses(*tasks(rng, 1000)))
    print(f"squared error on new waves: {before:.2f} before one step, {after:.2f} after it")


if __name__ == "__main__":
    main()
