"""The loop of `fit`: what happens at each step, at an epoch's end, and when the run is saved."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from nnkit.autograd.streams import RandomStream
from nnkit.fields.tensors import Buffer
from nnkit.optim.optimizer import Optimizer
from nnkit.train.batches import Batches
from nnkit.train.evaluation import Evaluation
from nnkit.train.folder import Folder, Record
from nnkit.train.parallel import broadcast
from nnkit.train.run import Run
from nnkit.train.signals import SIGNALS
from nnkit.train.sources import Batch
from nnkit.train.steps import Steps
from nnkit.train.world import world
from nnkit.visitors.members import Tree
from nnkit.visitors.walk import walk

_SAVE_SECONDS = 600


@dataclass
class Loop:
    """`tree` is all that is saved, but for `run`. Only rank 0 has a `folder`."""

    run: Run
    tree: dict[str, Tree]
    optimizer: Optimizer
    batches: Batches
    steps: Steps
    validate: Evaluation | None
    folder: Folder | None
    callback: Callable[[Run], object] | None
    epochs: int
    accumulate: int
    patience: int | None
    log_every: int
    save_every: int | None

    def start(self) -> None:
        """Resumes from the folder, and brings all ranks to rank 0's state."""
        for _, stream in walk(self.tree, of=RandomStream):  # or the first save would
            stream.ensure_started()
        tree, history = {**self.tree, "run": self.run._as_state()}, []
        if self.folder is not None:
            self.folder.resume(tree)
            history = self.folder.rewind_history(tree["run"].records)
        self.run._restore(broadcast(tree)["run"])
        self.run.history = world().share(history, "the history")
        if not self.batches.remaining:
            self.batches._next_epoch()

    def total_steps(self) -> int:
        first, others = (
            -(-n // self.accumulate) for n in (self.batches.remaining, len(self.batches))
        )
        return self.run.step + first + others * (self.epochs - self.run.epoch - 1)

    def train(self, signals: list[int], show: Callable[[float], None] | None) -> None:
        run, self._saved_at = self.run, time.monotonic()
        while run.epoch < self.epochs and not (run._is_stopping or self._is_stale()):
            with closing(iter(self.batches)) as batches:
                self._train_epoch(batches, signals, show)
        world().meet("the end of fit")  # no rank may end the job while rank 0 saves

    def _is_stale(self) -> bool:
        return self.patience is not None and self.run.epoch - self.run.best_epoch >= self.patience

    def _train_epoch(
        self, batches: Iterator[Batch], signals: list[int], show: Callable[[float], None] | None
    ) -> None:
        run, steps, accumulate, ranks = self.run, self.steps, self.accumulate, world()
        drifting = self._drifting() if ranks.size > 1 else None
        for left in range(self.batches.remaining, 0, -accumulate):
            ends_epoch, is_logged = left <= accumulate, (run.step + 1) % self.log_every == 0
            if ends_epoch or is_logged:  # now, since a schedule may end with this step
                self._rate = self.optimizer.lr
            if accumulate == 1:
                losses, samples = steps.on_one(next(batches))
            else:
                losses, samples = steps.on_several(islice(batches, min(left, accumulate)))
            if drifting is not None:
                losses, samples = ranks.sum(np.array([losses, samples]), "the loss").tolist()
            run._count(losses, int(samples))
            if is_logged:
                self._record({"step": run.step, "loss": run._take_mean("recent")})
            if ends_epoch:
                broadcast(drifting)
                self._end_epoch()
            if self.callback is not None:
                self.callback(run)
            now = time.monotonic()
            if show is not None:
                show(now)
            is_due = now - self._saved_at >= _SAVE_SECONDS
            is_due |= self.save_every is not None and run.step % self.save_every == 0
            if drifting is not None:
                broadcast(drifting)
                self._agree(signals)
            elif signals:
                run.stop()
            if run._is_stopping or ends_epoch or is_due:
                self._save()
            if run._is_stopping:
                return

    def _drifting(self) -> dict[str, Any]:
        """What each rank changes in its own way, while a checkpoint holds only rank 0's."""
        models = {name: self.tree[name] for name in ("model", "rng")}
        models["ema"] = self.run.ema and self.run.ema.model
        rows = walk(models, of=(Buffer, RandomStream))
        return {name: field for name, field in rows if getattr(field, "persistent", True)}

    def _agree(self, signals: list[int]) -> None:
        """A signal or a `stop` on any rank counts on all."""
        own = np.array([self.run._is_stopping, *(x in signals for x in SIGNALS)], np.int64)
        votes = world().sum(own, "the end of a step")
        signals += [x for x, n in zip(SIGNALS, votes[1:], strict=True) if n and x not in signals]
        self.run._is_stopping = bool(votes.any())

    def _end_epoch(self) -> None:
        run = self.run
        self.batches._next_epoch()
        run.epoch += 1
        record = {"step": run.step, "epoch": run.epoch, "loss": run._take_mean("epoch")}
        run.metrics = self._record(record | (self.validate() if self.validate else {}))
        if run._improves(run.metrics) and self.folder is not None:
            self.folder.save_best(run.ema.model if run.ema else self.tree["model"])

    def _record(self, record: Record) -> Record:
        record["lr"] = self._rate
        if self.run.loss_scale is not None:
            record["loss_scale"] = float(self.run.loss_scale.value)
        if self.optimizer.skipped:
            record["skipped"] = self.optimizer.skipped
        self.run.history.append(record)
        if self.folder is not None:
            self.folder.append(record)
        return record

    def _save(self) -> None:
        if self.folder is not None:
            self.folder.save({**self.tree, "run": self.run._as_state()}, self.run.step)
        self._saved_at = time.monotonic()
