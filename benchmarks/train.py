"""Times training steps beside PyTorch and JAX. Needs the `bench` extra."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

from rich.console import Console
from rich.table import Table

from benchmarks.contenders import OURS, PEERS
from benchmarks.race import Timing, race
from benchmarks.workloads import MAIN, OTHERS, WORKLOADS


def speedup(timings: dict[str, Timing], contender: str, peers: Iterable[str]) -> float:
    return min(timings[peer].step_seconds for peer in peers) / timings[contender].step_seconds


def table_of(title: str, timings: dict[str, Timing], peers: Iterable[str]) -> Table:
    headings = "", "ms a step", "over the fastest peer", "first call, s", "peak MB"
    table = Table(*headings, title=title)
    for contender, (step, first_call, peak) in timings.items():
        ratio = f"{speedup(timings, contender, peers):.2f}x"
        table.add_row(contender, f"{step * 1e3:.4f}", ratio, f"{first_call:.2f}", f"{peak >> 20}")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(MAIN))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of one round")
    parser.add_argument("--cold", action="store_true", help="start from empty compilers' caches")
    parser.add_argument("--chart", type=Path, help="a PNG file to draw the speedups in")
    options = parser.parse_args()
    console, compiled, eager = Console(), {}, {}
    for name in options.workloads:
        with TemporaryDirectory() as empty:
            if options.cold:
                os.environ.update(NNKIT_CACHE=f"{empty}/nnkit", TORCHINDUCTOR_CACHE_DIR=empty)
            timings = race(OURS | PEERS, WORKLOADS[name], options.rounds, options.seconds)
        console.print(table_of(name, timings, PEERS))
        compiled[name] = speedup(timings, "nnkit compiled", PEERS)
        eager[name] = speedup(timings, "nnkit eager", ["PyTorch eager"])
    for title, ratios in {
        "compiled over the fastest peer": compiled,
        "eager over PyTorch": eager,
    }.items():
        for label, group in {"main": MAIN, "other": OTHERS}.items():
            if found := [ratios[name] for name in group if name in ratios]:
                mean = f"{geometric_mean(found):.2f}x in the geometric mean"
                console.print(f"{title}, {label} workloads: {mean}, least {min(found):.2f}x")
    if options.chart:
        from benchmarks.chart import draw

        draw(compiled, options.chart)


if __name__ == "__main__":
    main()
