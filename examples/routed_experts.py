"""Trains a mixture of experts, in which a router sends each token to two of eight small networks.

Every step has another number of tokens, and gives each expert another share of them. Those shares
are the values of a tensor, and not shapes, so one trace serves the whole run.
"""

import argparse

import numpy as np

import nnkit as nn
from nnkit import functional as F

EXPERTS, CHOSEN, WIDTH, HIDDEN = 8, 2, 16, 32


class Mixture(nn.Module):
    def __init__(self) -> None:
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.up = nn.Parameter((EXPERTS, WIDTH, HIDDEN), nn.init.Normal(std=WIDTH**-0.5))
        self.down = nn.Parameter((EXPERTS, HIDDEN, WIDTH), nn.init.Normal(std=HIDDEN**-0.5))

    def forward(self, x: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor, nn.Tensor]:
        """The outputs; then each expert's share of the visits, and its mean probability."""
        odds = F.softmax(self.router(x))
        gates, experts = (each.flatten() for each in odds.topk(CHOSEN))

        # Sorted by expert, the visits form one group of rows for each.
        order, sizes = experts.argsort(), nn.bincount(experts, minlength=EXPERTS)
        tokens = order // CHOSEN
        hidden = F.gelu(nn.grouped_matmul(x[tokens], self.up, sizes))
        answers = nn.grouped_matmul(hidden, self.down, sizes) * gates[order, None]
        return nn.segment_sum(answers, tokens, x.shape[0]), sizes / tokens.size, odds.mean(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    steps = parser.parse_args().steps

    model = Mixture().build(seed=0)
    optimizer = nn.optim.AdamW(model, lr=nn.optim.schedules.cosine(1e-2, steps))

    @nn.compile
    def step(x: nn.Tensor, y: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor]:
        outputs, shares, odds = model(x)
        error = F.mse_loss(outputs, y)
        # Without this term, the router would come to use only the experts that learned first.
        optimizer.step((error + 0.1 * EXPERTS * (shares * odds).sum()).backward())
        return error, shares

    # The tokens lie in clusters, and each cluster has its own linear map.
    rng, errors = np.random.default_rng(0), []
    centres = 2 * rng.normal(size=(EXPERTS, WIDTH))
    maps = rng.normal(size=(EXPERTS, WIDTH, WIDTH)) / WIDTH**0.5
    for _ in range(steps):
        clusters = rng.integers(0, EXPERTS, rng.integers(100, 400))
        offsets = rng.normal(size=(len(clusters), WIDTH))
        x, y = centres[clusters] + offsets, np.einsum("ti,tio->to", offsets, maps[clusters])
        error, shares = step(nn.tensor(x, "float32"), nn.tensor(y, "float32"))
        errors.append(error.item())

    print(f"error: {errors[0]:.3f} at first, {errors[-1]:.3f} at last, in {step.traces} trace")
    print("the experts' shares:", *(f"{share:.0%}" for share in shares.tolist()))


if __name__ == "__main__":
    main()
