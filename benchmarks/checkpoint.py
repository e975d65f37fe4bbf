"""Times checkpoints beside safetensors, PyTorch and plain writes, and measures their memory.

Fails if a target is missed. Each library has a process of its own, and they take turns. The page
cache is warm. `memory` needs Linux, and 12 GB of disk in the folder for temporary files.
"""

import argparse
import compileall
import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from rich.console import Console
from rich.table import Table

import nnkit as nn
from benchmarks.peers import import_torch

SETS = {  # the number of float32 tensors, and their shape
    "512 MB": (64, (2048, 1024)),
    "10,000 of 16 kB": (10_000, (64, 64)),
    "10,000 of 256 B": (10_000, (8, 8)),
}
MB = 1 << 20


class Row(NamedTuple):
    label: str
    ours: float
    theirs: float | None
    verdict: str
    met: bool = True


def faster(label: str, ours: float, theirs: float, least: float | None) -> Row:
    verdict = f"{theirs / ours:.2f}x as fast" + (f"; at least {least}" if least else "")
    return Row(f"{label}, ms", ours * 1e3, theirs * 1e3, verdict, theirs / ours >= (least or 0))


def within(label: str, ours: float, theirs: float, most: float) -> Row:
    verdict = f"{ours / theirs:.2f}x the time; at most {most}"
    return Row(f"{label}, ms", ours * 1e3, theirs * 1e3, verdict, ours / theirs <= most)


@cache
def arrays_of(name: str) -> dict[str, np.ndarray]:
    count, shape = SETS[name]
    values = np.random.default_rng(0).random((count, *shape), np.float32)
    return {f"layers.{number}.weight": value.copy() for number, value in enumerate(values)}


def empty_tree(name: str) -> dict[str, nn.Parameter]:
    count, shape = SETS[name]
    return {f"layers.{n}.weight": nn.Parameter(shape, nn.init.zeros) for n in range(count)}


def timed(operation: Callable, *arguments: object) -> tuple[float, object]:
    gc.collect()
    began = time.perf_counter()
    result = operation(*arguments)
    return time.perf_counter() - began, result


def race(jobs: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each job's best time. The first word of its label names its process."""
    spawn, best = multiprocessing.get_context("spawn"), dict.fromkeys(jobs, float("inf"))
    with ExitStack() as stack:
        owners = {label.split()[0] for label in jobs}
        homes = {owner: stack.enter_context(ProcessPoolExecutor(1, spawn)) for owner in owners}
        for _ in range(rounds):
            for label, job in jobs.items():
                best[label] = min(best[label], homes[label.split()[0]].submit(job).result())
    return best


def load_once(how: str, name: str, folder: Path) -> float:
    path = folder / "weights.safetensors"
    if how == "torch":
        torch = import_torch()
        if not (folder / f"{name}.pt").exists():
            state = {key: torch.from_numpy(x) for key, x in arrays_of(name).items()}
            torch.save(state, folder / f"{name}.pt")
        seconds, found = timed(torch.load, folder / f"{name}.pt")
    elif how == "model":
        seconds, _ = timed(nn.load, found := empty_tree(name), path)
        found = {key: field.numpy() for key, field in found.items()}
    else:
        readers = {"arrays": nn.checkpoint.read, "safetensors": safetensors.numpy.load_file}
        seconds, found = timed(readers[how], path)
    assert all(np.array_equal(found[key], array) for key, array in arrays_of(name).items())
    return seconds


def loading(folder: Path, rounds: int) -> Iterator[Row]:
    for name in SETS:
        nn.checkpoint.write(folder / "weights.safetensors", arrays_of.__wrapped__(name))
        labels = "nnkit arrays", "nnkit model", "safetensors", "torch"
        best = race({x: partial(load_once, x.split()[-1], name, folder) for x in labels}, rounds)
        ours, model, stock, torch = best.values()
        yield faster(f"{name}: read, against safetensors", ours, stock, 3)
        yield faster(f"{name}: read, against torch.load", ours, torch, 1)
        yield faster(f"{name}: into a model, against torch.load", model, torch, 1)


def write_plainly(path: Path, arrays: dict[str, np.ndarray]) -> None:
    with open(path, "wb") as file:
        for array in arrays.values():
            file.write(array)
        file.flush()
        os.fsync(file.fileno())


def save_once(write: Callable, name: str, path: Path) -> float:
    seconds, _ = timed(write, path, arrays_of(name))
    path.unlink()
    os.sync()
    return seconds


def saving(folder: Path, rounds: int) -> Iterator[Row]:
    for name in SETS:
        writers = {"nnkit": nn.checkpoint.write, "plain": write_plainly}
        jobs = {x: partial(save_once, write, name, folder / x) for x, write in writers.items()}
        yield within(f"{name}: save, against plain writes", *race(jobs, rounds).values(), 1.2)


def cast_once(library: str, name: str, source: str, target: str) -> float:
    """Of a whole model, which in nnkit includes the check for overflow."""
    if library == "nnkit":
        tree = nn.visitors.convert(empty_tree(name), source)
        nn.visitors.load_state_dict(tree, arrays_of(name))
        return timed(nn.visitors.convert, tree, target)[0]
    torch = import_torch()
    values = [torch.tensor(x, dtype=getattr(torch, source)) for x in arrays_of(name).values()]
    return timed(torch.nn.ParameterList(values).to, getattr(torch, target))[0]


def casting(folder: Path, rounds: int) -> Iterator[Row]:
    pairs = [
        pair for half in ("bfloat16", "float16") for pair in (("float32", half), (half, "float32"))
    ]
    for name in SETS:
        jobs = {
            f"{library} {pair}": partial(cast_once, library, name, *pair)
            for pair in pairs
            for library in ("nnkit", "torch")
        }
        best = race(jobs, rounds)
        for pair in pairs:
            label = f"{name}: {' to '.join(pair)}, against PyTorch"
            yield faster(label, best[f"nnkit {pair}"], best[f"torch {pair}"], 1)


MEASURE = """
import re, sys, ml_dtypes, nnkit as nn
from nnkit.cli.main import main
def megabytes(key):
    return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
before = megabytes("VmRSS")
{}
print(before, megabytes("VmHWM"))
"""


def resident(statement: str, folder: Path) -> tuple[float, float]:
    """A new process's megabytes before the statement, and its peak."""
    command = [sys.executable, "-c", MEASURE.format(statement)]
    environment = {**os.environ, "PYTHONPATH": str(Path(nn.__file__).parent.parent)}
    output = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    before, peak = map(float, output.split()[-2:])
    return before, peak


def memory(folder: Path, rounds: int) -> Iterator[Row]:
    shapes = {"big": (32768, 16384), **{f"w{n}": (4096, 4096) for n in range(32)}}
    for seed, name in enumerate("ab"):
        row = np.random.default_rng(seed).standard_normal(16384, np.float32)
        arrays = {key: np.broadcast_to(row[: shape[1]], shape) for key, shape in shapes.items()}
        nn.checkpoint.write(folder / name, arrays)
    for dtype, size in (("float32", 4096), ("bfloat16", 2048)):
        tree = f"{{x: nn.Parameter(s, nn.init.zeros, {dtype!r}) for x, s in {shapes}.items()}}"
        before, peak = resident(f"nn.load({tree}, 'a')", folder)
        extra = peak - before - size
        yield Row(
            f"4 GB: load as {dtype}, MB beyond the model", extra, None, "at most 64", extra <= 64
        )
    commands = (
        "convert a c --dtype bfloat16",
        "convert a c --dtype float16",
        "diff a b",
        "average c a b",
    )
    for command in commands:
        (folder / "c").unlink(missing_ok=True)
        _, peak = resident(
            f"assert main({command.split()}) == {command.startswith('diff')}", folder
        )
        yield Row(f"4 GB: nnkit {command}, peak MB", peak, None, "under 300", peak < 300)


def inspecting(folder: Path, rounds: int) -> Iterator[Row]:
    """Whole processes, on a header like that of a transformer with 300 tensors."""
    blank = nn.zeros((256, 256), "bfloat16").numpy()
    names = [
        f"layers.{n // 10}.part{n % 10 // 2}.{'weight' if n % 2 else 'bias'}" for n in range(300)
    ]
    nn.checkpoint.write(path := folder / "header.safetensors", dict.fromkeys(names, blank))
    compileall.compile_dir(Path(nn.__file__).parent, quiet=1)  # as an installation does
    commands = ["-m", "nnkit.cli", "inspect", path], ["-c", "import numpy"]
    times = [
        [timed(subprocess.check_output, [sys.executable, *command])[0] for command in commands]
        for _ in range(4 * rounds)
    ]
    yield within("nnkit inspect, against importing NumPy", *np.min(times, axis=0), 2)


PARTS = {"load": loading, "save": saving, "cast": casting, "memory": memory, "inspect": inspecting}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    table, all_met = Table("", "nnkit", "other", "result", ""), True
    for part in options.only:
        with tempfile.TemporaryDirectory() as folder:
            for label, ours, theirs, verdict, met in PARTS[part](Path(folder), options.rounds):
                other = "" if theirs is None else f"{theirs:.1f}"
                table.add_row(label, f"{ours:.1f}", other, verdict, "met" if met else "MISSED")
                all_met &= met
        table.add_section()
    Console(width=130).print(table)
    return not all_met


if __name__ == "__main__":
    sys.exit(main())
