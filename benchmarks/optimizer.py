"""Times an uncompiled `optimizer.step`, and training that updates only a table's touched rows."""

import timeit
from collections.abc import Callable

import numpy as np
from rich.console import Console
from rich.table import Table

import nnkit as nn
from benchmarks.workloads import WORKLOADS
from nnkit import functional as F

HEIGHTS, WIDTH, LOOKUPS = (10_000, 2_000_000), 64, 1024


def milliseconds(call: Callable[[], object]) -> str:
    call(), call()
    number = int(0.1 / timeit.timeit(call, number=1)) + 1
    return f"{min(timeit.repeat(call, number=number, repeat=5)) / number * 1e3:.3f}"


def time_step_alone(name: str) -> str:
    workload = WORKLOADS[name]
    model = nn.Sequential(*workload.layers(nn)).load_state_dict(workload.weights())
    ((x, y),) = workload.batches(1)
    optimizer, grads = nn.optim.AdamW(model), F.cross_entropy(model(x), y).backward()
    return milliseconds(lambda: optimizer.step(grads))


def time_touched_rows(height: int) -> list[str]:
    """Eager, then compiled. Each step reads other rows, so that a large table misses the cache."""
    table = nn.Embedding(height, WIDTH, padding_idx=0, sparse=True).build(seed=0)
    optimizer = nn.optim.Adam(table, clip_norm=1.0, touched_rows_only=True)
    rng = np.random.default_rng(0)

    def step(indices):
        optimizer.step(table(indices).square().mean().backward())

    ways = step, nn.compile(step)
    return [milliseconds(lambda way=way: way(rng.integers(0, height, LOOKUPS))) for way in ways]


def main() -> None:
    alone = Table("workload", "ms", title="AdamW.step")
    for name in ("tiny", "mlp", "wide"):
        alone.add_row(name, time_step_alone(name))
    touched = Table("rows", "eager, ms", "compiled, ms", title=f"{LOOKUPS} lookups, and Adam")
    for height in HEIGHTS:
        touched.add_row(f"{height:,}", *time_touched_rows(height))
    Console().print(alone, touched)


if __name__ == "__main__":
    main()
