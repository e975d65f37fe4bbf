"""Times `optimizer.step` beside PyTorch's, and updates of only the touched rows of a table."""

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks.peers import import_torch
from benchmarks.turns import in_turns, seconds

OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "RMSprop": {"momentum": 0.9},
    "Adagrad": {},
    "RAdam": {},
    "Muon": {},
}
HAVE_FUSED_FORM = "SGD", "Adam", "AdamW", "Adagrad"
SIZES = {"small": (5, 21, 13), "large": (10, 330, 290), "x10": (100, 330, 290)}  # of the weights
HEIGHTS, WIDTH, LOOKUPS = (10_000, 2_000_000), 64, 1024


def _matrices(size: str) -> np.ndarray:
    """The weights, and their gradients."""
    return np.random.default_rng(0).standard_normal((2, *SIZES[size]), "float32")


def time_nnkit(name: str, size: str) -> list[float]:
    """Eager, then compiled."""
    import nnkit as nn

    values, gradients = _matrices(size)
    weights = nn.visitors.build([nn.Parameter.of(x) for x in values])
    grads = sum((x * g).sum() for x, g in zip(weights, gradients, strict=True)).backward()
    optimizer = getattr(nn.optim, name)(weights, lr=1e-3, **OPTIMIZERS[name])
    ways = optimizer.step, nn.compile(lambda grads: optimizer.step(grads))
    return [seconds(lambda way=way: way(grads)) for way in ways]


def time_torch(name: str, size: str) -> list[float]:
    torch = import_torch()
    values, gradients = _matrices(size)
    weights = [torch.tensor(x, requires_grad=True) for x in values]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = torch.tensor(gradient)
    options = OPTIMIZERS[name] | ({"fused": True} if name in HAVE_FUSED_FORM else {})
    return [seconds(getattr(torch.optim, name)(weights, lr=1e-3, **options).step)] * 2


def time_touched_rows(height: int) -> list[float]:
    """Eager, then compiled. Each step reads other rows, so that a large table misses the cache."""
    import nnkit as nn

    table = nn.Embedding(height, WIDTH, padding_idx=0, sparse=True).build(seed=0)
    optimizer = nn.optim.Adam(table, clip_norm=1.0, touched_rows_only=True)
    rng = np.random.default_rng(0)

    def step(indices):
        optimizer.step(table(indices).square().mean().backward())

    ways = step, nn.compile(step)
    return [seconds(lambda way=way: way(rng.integers(0, height, LOOKUPS))) for way in ways]


def main() -> None:
    title = "nnkit's time over PyTorch's"
    steps = Table("optimizer", "size", "PyTorch, ms", "eager", "compiled", title=title)
    cases = [(name, size) for size in SIZES for name in OPTIMIZERS]
    with in_turns(time_nnkit, time_torch, rounds=2) as measure:
        for case, ours, theirs in zip(cases, *measure(cases), strict=True):
            steps.add_row(*case, f"{theirs[0] * 1e3:.3f}", *(f"{x:.2f}" for x in ours / theirs))
    touched = Table("rows", "eager, ms", "compiled, ms", title=f"{LOOKUPS} lookups, and Adam")
    for height in HEIGHTS:
        touched.add_row(f"{height:,}", *(f"{x * 1e3:.3f}" for x in time_touched_rows(height)))
    Console().print(steps, touched)


if __name__ == "__main__":
    main()
