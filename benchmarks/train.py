"""Times training steps beside PyTorch and JAX, and fails if a goal is missed."""

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

from rich.console import Console
from rich.table import Table

from benchmarks.contenders import OURS, PEERS, TORCH
from benchmarks.goals import Row, report
from benchmarks.race import Timing, race
from benchmarks.workloads import MAIN, WORKLOADS

MEAN_GOAL = 2.3
# For each dtype: the peers, the workloads that the goals are for, and the goal of each of those.
GOALS = {
    "float32": (PEERS, list(MAIN), 1.3),
    "bfloat16": (TORCH, ["mlp", "wide", "cnn", "gpt", "llama", "lstm"], 1.4),
}


def speedup(timings: dict[str, Timing], contender: str, peers: Iterable[str]) -> float:
    return min(timings[peer].step_seconds for peer in peers) / timings[contender].step_seconds


def table_of(title: str, timings: dict[str, Timing], peers: Iterable[str]) -> Table:
    headings = "", "ms a step", "over the fastest peer", "first call, s", "peak MB"
    table = Table(*headings, title=title)
    for contender, (step, first_call, peak) in timings.items():
        ratio = f"{speedup(timings, contender, peers):.2f}x"
        table.add_row(contender, f"{step * 1e3:.4f}", ratio, f"{first_call:.2f}", f"{peak >> 20}")
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=GOALS, default="float32")
    parser.add_argument("--workloads", "--only", nargs="+", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of one round")
    parser.add_argument("--cold", action="store_true", help="start from empty compilers' caches")
    parser.add_argument("--chart", type=Path, help="a PNG file to draw the speedups in")
    options = parser.parse_args()
    peers, judged, least = GOALS[options.dtype]
    console, compiled, eager, rows = Console(), {}, {}, []
    for name in options.workloads or judged:
        workload = WORKLOADS[name]._replace(dtype=options.dtype)
        with TemporaryDirectory() as empty:
            if options.cold:
                os.environ.update(NNKIT_CACHE=f"{empty}/nnkit", TORCHINDUCTOR_CACHE_DIR=empty)
            timings = race(OURS | peers, workload, options.rounds, options.seconds)
        console.print(table_of(name, timings, peers))
        compiled[name] = speedup(timings, "nnkit compiled", peers)
        peer = min(peers, key=lambda peer: timings[peer].step_seconds)
        ours, theirs = (f"{timings[x].step_seconds * 1e3:.3f} ms" for x in ("nnkit compiled", peer))
        rows.append(
            Row(name, ours, peer, theirs, compiled[name], least if name in judged else None)
        )
        eager[name] = speedup(timings, "nnkit eager", ["PyTorch eager"])
    for title, ratios in {
        "compiled over the fastest peer": compiled,
        "eager over PyTorch": eager,
    }.items():
        for label, group in {"main": judged, "other": WORKLOADS.keys() - judged}.items():
            if found := [ratios[name] for name in group if name in ratios]:
                mean = f"{geometric_mean(found):.2f}x in the geometric mean"
                console.print(f"{title}, {label} workloads: {mean}, least {min(found):.2f}x")
    if options.chart:
        from benchmarks.chart import draw

        draw(compiled, options.chart)
    if compiled.keys() >= set(judged):
        mean = geometric_mean(compiled[name] for name in judged)
        rows.append(Row("geometric mean", ratio=mean, least=MEAN_GOAL))
    return report(rows, f"Compiled training in {options.dtype}")


if __name__ == "__main__":
    sys.exit(main())
