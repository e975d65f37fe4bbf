"""A bar for each workload: how many times faster than the fastest peer a compiled step is."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure


def draw(speedups: Mapping[str, float], path: Path) -> None:
    figure = Figure((6.4, 1 + 0.26 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(speedups), list(speedups.values())), fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("compiled nnkit over the fastest of PyTorch, torch.compile and jax.jit")
    figure.savefig(path, metadata={"Software": None})
