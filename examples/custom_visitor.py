"""Prunes a model with a visitor of a few lines. Ties, nesting and failures are handled for it."""

import numpy as np

import nnkit as nn


class Prune(nn.Visitor):
    """Zeroes the given fraction of each weight matrix, smallest first."""

    def __init__(self, fraction: float) -> None:
        self.fraction = fraction

    def visit_tensor(self, name: str, tensor: nn.Tensor) -> nn.Tensor | None:
        if not isinstance(tensor, nn.Parameter) or tensor.ndim < 2:
            return None  # keeps the field as it is
        threshold = np.quantile(abs(tensor).to("float64").numpy(), self.fraction)
        return nn.where(abs(tensor) > threshold, tensor, 0)


class Network(nn.Module):
    def __init__(self, width: int = 16) -> None:
        self.layers = [nn.Linear(width, width) for _ in range(3)]
        self.layers[2].weight = self.layers[0].weight

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def main() -> None:
    model = Network().build(seed=0)
    pruned = Prune(0.75).map(model)  # a new model; `apply` would change this one
    print(pruned.summary())
    for name, before, after in nn.walk(model, pruned):
        shares = (np.mean(field.numpy() == 0) for field in (before, after))
        print("{}: {:.0%} zeros before, {:.0%} after".format(name, *shares))


if __name__ == "__main__":
    main()
