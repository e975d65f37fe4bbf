"""Times whole-model operations on many small tensors, beside PyTorch. Fails if a target is missed.

The layers are `Linear(8, 8)`, so the time is that of bookkeeping and not of arithmetic. They are in
blocks of 50, because PyTorch takes quadratic time to load one flat list.
"""

import argparse
import gc
import multiprocessing
import sys
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

import nnkit as nn
from benchmarks.peers import import_torch

TENSORS, MANY_TENSORS, WIDTH, BLOCK = 10_000, 100_000, 8, 50
LEAST_MEAN_SPEEDUP = 2.0
MOST_GROWTH = 2.0  # in time per tensor, which caches and collections raise; quadratic gives 10
MOST_MEGABYTES = 20


class Library(NamedTuple):
    construct: Callable
    list_by_name: Callable
    cast: Callable


class Stack(nn.Module):
    def __init__(self, blocks: int) -> None:
        self.blocks = [[nn.Linear(WIDTH, WIDTH) for _ in range(BLOCK)] for _ in range(blocks)]


def ours() -> Library:
    return Library(
        lambda blocks: Stack(blocks).build(seed=0),
        lambda model: dict(nn.walk(model)),
        lambda model: model.to("bfloat16"),
    )


def pytorch() -> Library:
    torch = import_torch()

    def construct(blocks: int) -> torch.nn.Module:
        model = torch.nn.Module()
        model.blocks = torch.nn.ModuleList(
            torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(BLOCK))
            for _ in range(blocks)
        )
        return model

    return Library(
        construct,
        lambda model: dict(model.named_parameters()),
        lambda model: model.to(torch.bfloat16),
    )


def one_round(make_library: Callable[[], Library], tensors: int) -> dict[str, float]:
    """The seconds that each operation takes on a new model, with the garbage collector on."""
    library, seconds = make_library(), {}

    def timed(label: str, operation: Callable, *arguments: object):
        gc.collect()
        began = time.perf_counter()
        result = operation(*arguments)
        seconds[label] = time.perf_counter() - began
        return result

    model = timed("construct and build", library.construct, tensors // (2 * BLOCK))
    names = list(timed("list by name", library.list_by_name, model))
    state = timed("state_dict", model.state_dict)
    timed("load_state_dict", model.load_state_dict, state)
    timed("cast to bfloat16", library.cast, model)
    assert len(names) == tensors
    assert names == list(state)
    assert all(field.dtype.itemsize == 2 for field in library.list_by_name(model).values())
    return seconds


def best_times(runs: list[tuple[Callable, int]], rounds: int) -> list[dict[str, float]]:
    """Each run has a process of its own, so that none pays for collecting another's objects."""
    spawn = multiprocessing.get_context("spawn")
    best = []
    for run in runs:
        with ProcessPoolExecutor(1, spawn) as home:
            times = [home.submit(one_round, *run).result() for _ in range(rounds)]
        best.append({label: min(each[label] for each in times) for label in times[0]})
    return best


class Block(nn.Module):
    def __init__(self, width: int, keys: int, hidden: int) -> None:
        self.attention = [nn.Linear(width, size, bias=False) for size in (width, keys, keys, width)]
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        self.gains = [nn.Parameter((width,), nn.init.ones) for _ in range(2)]


class Giant(nn.Module):
    """The fields of a decoder with 70 billion parameters."""

    def __init__(self, words: int = 128_256, width: int = 8192) -> None:
        self.embedding = nn.Parameter((words, width), nn.init.Normal(0.02))
        self.blocks = [Block(width, 1024, 28_672) for _ in range(80)]
        self.gain = nn.Parameter((width,), nn.init.ones)
        self.head = nn.Linear(width, words, bias=False)


def declare_and_count() -> tuple[int, float]:
    """The count, and the peak of allocated megabytes, NumPy's included."""
    tracemalloc.start()
    count = Giant().num_parameters()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return count, peak / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    runs = [(ours, TENSORS), (pytorch, TENSORS), (ours, MANY_TENSORS)]
    few, theirs, many = best_times(runs, parser.parse_args().rounds)
    speedups = {label: theirs[label] / few[label] for label in few}
    growth = {label: many[label] / few[label] * TENSORS / MANY_TENSORS for label in few}

    columns = "nnkit", "PyTorch", "speedup", f"at {MANY_TENSORS:,}", "growth"
    table = Table("", *columns, title=f"Milliseconds for {TENSORS:,} tensors")
    for label in few:
        first, second, third = (f"{times[label] * 1e3:.1f}" for times in (few, theirs, many))
        table.add_row(label, first, second, f"{speedups[label]:.2f}", third, f"{growth[label]:.2f}")
    console = Console()
    console.print(table)

    mean, least = geometric_mean(speedups.values()), min(speedups.values())
    most = max(growth.values())
    count, megabytes = declare_and_count()
    targets = {
        f"geometric mean {mean:.2f}, at least {LEAST_MEAN_SPEEDUP}": mean >= LEAST_MEAN_SPEEDUP,
        f"least speedup {least:.2f}, at least 1": least >= 1,
        f"greatest growth per tensor {most:.2f}, at most {MOST_GROWTH}": most <= MOST_GROWTH,
        f"{count:,} parameters in {megabytes:.1f} MB, under {MOST_MEGABYTES}": (
            megabytes < MOST_MEGABYTES
        ),
    }
    for target, met in targets.items():
        console.print(f"{'met' if met else 'MISSED'}: {target}")
    return not all(targets.values())


if __name__ == "__main__":
    sys.exit(main())
