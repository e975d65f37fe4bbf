"""Checks nnkit on a real GPU, then times it there. Needs a `cuda` extra and the `test` extra."""

import importlib.util
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from rich.console import Console

import nnkit as nn
from benchmarks.contenders import OURS, TORCH
from benchmarks.peers import import_torch
from benchmarks.race import race
from benchmarks.train import speedup, table_of
from benchmarks.workloads import GPT2_SMALL, MAIN


def torch_has_gpu() -> bool:
    return importlib.util.find_spec("torch") is not None and import_torch().cuda.is_available()


def main() -> None:
    try:
        nn.zeros(1, device="cuda")
    except nn.errors.DeviceError as error:
        sys.exit(f"Nothing was checked: {error}")
    root = Path(__file__).parent.parent
    if subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/cuda"], cwd=root
    ).returncode:
        sys.exit("The GPU tests failed, so nothing was timed")

    if not torch_has_gpu():
        sys.exit("The GPU tests passed. Timing needs a CUDA build of PyTorch")
    contenders = {name: partial(make, device="cuda") for name, make in (OURS | TORCH).items()}
    console, ratios = Console(), {peer: [] for peer in TORCH}
    for name, workload in (MAIN | {"GPT-2 small, bfloat16": GPT2_SMALL}).items():
        timings = race(contenders, workload, rounds=3, seconds=0.5)
        console.print(table_of(name, timings, TORCH))
        for peer, found in ratios.items():
            found.append(speedup(timings, "nnkit compiled", [peer]))
    for peer, found in ratios.items():
        console.print(f"compiled over {peer}: {geometric_mean(found):.2f}x in the mean")


if __name__ == "__main__":
    main()
