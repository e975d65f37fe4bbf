"""Checks nnkit on a real GPU, then times it there. Needs a `cuda` extra and the `test` extra."""

import importlib.util
import subprocess
import sys
from functools import partial
from pathlib import Path

from rich.console import Console

import nnkit as nn
from benchmarks.contenders import nnkit_step, torch_step
from benchmarks.race import race
from benchmarks.train import table_of
from benchmarks.workloads import WORKLOADS


def torch_has_gpu() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


def main() -> None:
    try:
        nn.zeros(1, device="cuda")
    except nn.errors.DeviceError as error:
        sys.exit(f"Nothing was checked: {error}")
    root = Path(__file__).parent.parent
    if subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], cwd=root).returncode:
        sys.exit("The GPU tests failed, so nothing was timed")

    ours = {"nnkit eager, GPU": partial(nnkit_step, compiled=False, device="cuda")}
    peers = {"nnkit compiled, CPU": partial(nnkit_step, compiled=True)}
    if torch_has_gpu():
        peers["PyTorch eager, GPU"] = partial(torch_step, compiled=False, device="cuda")
    for name in ("tiny", "mlp", "wide"):
        timings = race(ours | peers, WORKLOADS[name], rounds=3, seconds=0.5)
        Console().print(table_of(name, timings, peers))


if __name__ == "__main__":
    main()
