"""Times the ports beside PyTorch, on batches whose sizes vary. Fails if a goal is missed."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.goals import Row, report
from benchmarks.ports import NAMES, port
from benchmarks.race import CHECKED_STEPS, race


class Job(NamedTuple):
    """Takes the place of a workload in a race."""

    name: str
    dtype: str = "float32"

    def weights(self) -> dict:
        return port(self.name).weights(small=False)

    def batches(self) -> list:
        return port(self.name).batches(CHECKED_STEPS, small=False)


def _step(library: str, compiled: bool, job: Job, weights: dict) -> Callable:
    import nnkit as nn

    step = getattr(port(job.name), f"{library}_step")(weights, small=False)
    return nn.compile(step) if compiled else step


CONTENDERS = {
    "PyTorch": partial(_step, "torch", False),
    "compiled": partial(_step, "nnkit", True),
    "uncompiled": partial(_step, "nnkit", False),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    times = {name: race(CONTENDERS, Job(name), options.rounds, 0.5) for name in options.only}
    missed = False
    for mode, least in (("compiled", 1.0), ("uncompiled", 0.5)):
        rows = []
        for name, timings in times.items():
            ours, theirs = (timings[x].step_seconds * 1e3 for x in (mode, "PyTorch"))
            rows.append(Row(name, f"{ours:.2f}", "PyTorch", f"{theirs:.2f}", theirs / ours, least))
        mean = geometric_mean(row.ratio for row in rows)
        rows.append(Row("geometric mean", ratio=mean, least=2.0 if mode == "compiled" else None))
        missed |= report(rows, f"Milliseconds a step, {mode}")
    return missed


if __name__ == "__main__":
    sys.exit(main())
