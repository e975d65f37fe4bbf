"""Times nnkit's matrix kernel beside NumPy's BLAS."""

import time
from collections.abc import Callable

import numpy as np
from rich.console import Console
from rich.table import Table

import nnkit as nn
from benchmarks.ops import seconds

SHAPES = [
    (32, 64, 64),
    (128, 784, 256),
    (512, 512, 512),
    (1024, 1024, 1024),
    (256, 2048, 2048),
    (2048, 2048, 2048),
]
LAYOUTS = {"x @ y": (False, False), "x @ y.T": (False, True), "x.T @ y": (True, False)}


def gigaflops(shape: tuple[int, int, int], flips: tuple[bool, bool], wrap: Callable) -> float:
    count = max(1, min(100, 2**28 // int(np.prod(shape))))  # products to a call, to spread its cost
    sides = [
        side[::-1] if flip else side
        for side, flip in zip((shape[:2], shape[1:]), flips, strict=True)
    ]
    stack, y = np.ones((count, *sides[0]), "float32"), np.ones(sides[1], "float32")

    @wrap
    def multiply(stack, y):
        return sum(((x.T if flips[0] else x) @ (y.T if flips[1] else y))[0, 0] for x in stack)

    time.sleep(0.25)  # lets the other pool go to sleep
    return 2 * count * np.prod(shape) / seconds(lambda: multiply(stack, y)) / 1e9


def main() -> None:
    table = Table(
        "rows, inner, columns", *LAYOUTS, title="GFLOP/s in float32: nnkit's kernel / BLAS"
    )
    for shape in SHAPES:
        rates = [
            [gigaflops(shape, flips, wrap) for wrap in (nn.compile, lambda f: f)]
            for flips in LAYOUTS.values()
        ]
        table.add_row(str(shape), *(f"{ours:.0f} / {theirs:.0f}" for ours, theirs in rates))
    Console().print(table)


if __name__ == "__main__":
    main()
