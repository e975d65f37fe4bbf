"""Times training steps beside PyTorch and JAX. Needs the `bench` extra."""

import argparse
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table

from benchmarks.contenders import OURS, PEERS
from benchmarks.race import Timing, race
from benchmarks.workloads import WORKLOADS


def table_of(name: str, timings: dict[str, Timing], peers: Iterable[str]) -> Table:
    fastest_peer = min(timings[peer].step_seconds for peer in peers)
    widths, batch_size = WORKLOADS[name]
    title = f"{name}: {'-'.join(map(str, widths))}, batch {batch_size}"
    table = Table("", "ms a step", "over the fastest peer", "first call, s", title=title)
    for contender, (step, first_call) in timings.items():
        table.add_row(
            contender, f"{step * 1e3:.4f}", f"{fastest_peer / step:.2f}x", f"{first_call:.2f}"
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["tiny", "mlp"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of one round")
    options = parser.parse_args()
    console = Console()
    for name in options.workloads:
        timings = race(OURS | PEERS, WORKLOADS[name], options.rounds, options.seconds)
        console.print(table_of(name, timings, PEERS))


if __name__ == "__main__":
    main()
