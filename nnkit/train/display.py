"""The progress bar of `fit`, and a line for each epoch. Both go to standard error."""

import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from nnkit.train.folder import Record
from nnkit.train.run import Run

_REDRAW_SECONDS = 0.5


class Display:
    """The progress bar. It draws between steps, since a thread would fight them for the GIL."""

    def __init__(self, run: Run, epochs: int, steps: int, changes: list[str]) -> None:
        self._run, self._epochs, self._changes = run, epochs, changes
        console = Console(stderr=True)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[figures]}"),
            TimeRemainingColumn(),
            console=console,
            disable=not console.is_terminal,
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("", total=steps, completed=run.step, figures="")
        self._drawn_at, self._drawn_step = time.monotonic(), run.step

    def __enter__(self) -> Self:
        if self._run.step:
            changed = f", with a change in {' and '.join(self._changes)}" if self._changes else ""
            self._say(f"resumed at step {self._run.step}{changed}")
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()

    def update(self, now: float) -> None:
        run = self._run
        if run.metrics is not None:
            self._say(f"epoch {run.epoch}/{self._epochs}: {_figures(run.metrics)}")
        if now - self._drawn_at >= _REDRAW_SECONDS:
            rate = (run.step - self._drawn_step) / (now - self._drawn_at)
            self._bar.update(
                self._task,
                description=f"epoch {min(run.epoch + 1, self._epochs)}/{self._epochs}",
                completed=run.step,
                figures=f"loss {run.loss:.4g}, {rate:,.1f} steps/s",
                refresh=True,
            )
            self._drawn_at, self._drawn_step = now, run.step

    def _say(self, line: str) -> None:
        self._bar.console.print(Text(line), soft_wrap=True)


def _figures(record: Record) -> str:
    shown = {key: value for key, value in record.items() if key not in ("step", "epoch")}
    return ", ".join(f"{repr(key)[1:-1]} {value:.4g}" for key, value in shown.items())
