"""The loop of `fit`: what happens at each step, at an epoch's end, and when the run is saved."""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from nnkit.autograd.streams import RandomStream
from nnkit.fields.tensors import Buffer
from nnkit.optim.optimizer import Optimizer
from nnkit.train import settings
from nnkit.train.batches import Batches
from nnkit.train.evaluation import Evaluation
from nnkit.train.folder import Folder, Record
from nnkit.train.parallel import broadcast
from nnkit.train.run import Run
from nnkit.train.savepoints import restoring
from nnkit.train.sources import Batch
from nnkit.train.stages import OF_THE_BEST, Stages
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
    optimizers: list[Optimizer]
    batches: Batches
    steps: Steps
    validate: Evaluation | None
    folder: Folder | None
    stages: Stages | None
    callback: Callable[[Run], object] | None
    epochs: int
    accumulate: int
    patience: int | None
    log_every: int
    save_every: int | None

    def start(self) -> list[str]:
        """Resumes, and brings all ranks to rank 0's state. Returns the settings that changed."""
        for _, stream in walk(self.tree, of=RandomStream):  # or the first save would
            stream.ensure_started()
        run, folder, saved = self.run, self.folder, {"run": self.run._as_state()}
        model = self.tree["model"]
        if folder is not None:
            folder.resume(saved, only="run")
        run._restore(broadcast(saved)["run"])
        self._is_replay = (run.epoch, self._saved_position()) > (self.epochs, 0)
        changes = self._compare() if self.epochs else []
        history = [] if folder is None else folder.rewind_history(saved["run"].records)
        run.history = world().share(history, "the history")
        if not OF_THE_BEST.isdisjoint(changes):
            with restoring(self._judged()):
                self._judge_best_again()
        with settings.keeping_new_rates(self.optimizers, settings.RATE in changes):
            if folder is not None:
                # What the program did to the model between two stages holds.
                is_kept = folder.has_left(model, run.step) and not self._is_finished()
                folder.resume(self.tree | saved, skip="model" if is_kept else ())
        broadcast(self.tree)
        if folder is not None:
            folder.adopt(model)
        if not self.batches.remaining:
            self.batches._next_epoch()
        return changes

    def _compare(self) -> list[str]:
        """Raises, before anything has changed, if the folder's run is no answer to this call."""
        run, folder, is_finished = self.run, self.folder, self._is_finished()
        if folder is not None:
            folder.require_same_start(self.tree["model"])
        if self.stages is None:
            return []
        steps = self.epochs * -(-len(self.batches) // self.accumulate)
        changes = self.stages.begin(run.step, steps, is_finished, self._is_replay)
        if run.epoch >= self.epochs and any(map(settings.has_new_rate, self.optimizers)):
            changes = changes or [settings.RATE]
        if changes and is_finished and folder is not None:
            problem = f"it is finished, and differs in {' and '.join(changes)}"
            raise folder.other_run(problem, may_load=True)
        return changes

    def _saved_position(self) -> int:
        with restoring(self.batches):
            if self.folder is not None:
                self.folder.resume({"data": self.batches}, only="data")
            return world().share(self.batches.position, "the position")

    def _judge_best_again(self) -> None:
        """The best figure may now mean something else. Only validation can be repeated."""
        run, judged = self.run, self._judged()
        run.best, run.best_epoch = math.nan, run.epoch
        if self.validate is not None and run._figure != "loss":
            epoch = 0 if self.folder is None else self.folder.load_best(judged)
            if epoch := world().share(epoch, "the best epoch"):
                broadcast(judged)
                if run._improves(self.validate()):
                    run.best_epoch = epoch

    def _judged(self) -> Tree:
        return self.run.ema.model if self.run.ema else self.tree["model"]

    def total_steps(self) -> int:
        first, others = (
            -(-n // self.accumulate) for n in (self.batches.remaining, len(self.batches))
        )
        return self.run.step + first + others * (self.epochs - self.run.epoch - 1)

    def train(self, signals: list[int], show: Callable[[float], None] | None) -> None:
        run, self._saved_at = self.run, time.monotonic()
        while not (run._is_stopping or self._is_finished()):
            with closing(iter(self.batches)) as batches:
                self._train_epoch(batches, signals, show)
        settings.note_end(self.optimizers, self._is_replay)
        if self.folder is not None:
            self.folder.adopt(self.tree["model"], 0 if self._is_replay else run.step)
        world().meet("the end of fit")  # no rank may end the job while rank 0 saves

    def _is_finished(self) -> bool:
        run = self.run
        return run.epoch >= self.epochs or run.epoch - run.best_epoch >= (self.patience or math.inf)

    def _train_epoch(
        self, batches: Iterator[Batch], signals: list[int], show: Callable[[float], None] | None
    ) -> None:
        run, steps, accumulate, ranks = self.run, self.steps, self.accumulate, world()
        drifting = self._drifting() if ranks.size > 1 else None
        for left in range(self.batches.remaining, 0, -accumulate):
            ends_epoch, is_logged = left <= accumulate, (run.step + 1) % self.log_every == 0
            if ends_epoch or is_logged:  # now, since a schedule may end with this step
                self._rate = self.optimizers[0].lr
            if accumulate == 1 and drifting is None:
                loss, count = steps.on_one(next(batches))
            else:
                loss, count = steps.on_several(islice(batches, min(left, accumulate)))
            run._count(loss, count)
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
            self.folder.save_best(self._judged(), run.epoch)

    def _record(self, record: Record) -> Record:
        record["lr"] = self._rate
        if self.run.loss_scale is not None:
            record["loss_scale"] = float(self.run.loss_scale.value)
        if self.optimizers[0].skipped:
            record["skipped"] = self.optimizers[0].skipped
        self.run.history.append(record)
        if self.folder is not None:
            self.folder.append(record)
        return record

    def _save(self) -> None:
        stages = [] if self.stages is None else self.stages.record(self._is_finished())
        if self.folder is not None:
            self.folder.save({**self.tree, "run": self.run._as_state()}, self.run.step, stages)
        self._saved_at = time.monotonic()


SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Lists the signals that arrive, and raises the first again when the scope ends.

    A second Ctrl-C does not wait. Only the main thread gets signals, and ignored ones stay so.
    """
    caught: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    chosen = [x for x in SIGNALS if is_main and signal.getsignal(x) not in (signal.SIG_IGN, None)]
    handlers = {number: signal.signal(number, note) for number in chosen}
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if caught:
        sys.stdout.flush()  # SIGTERM would not
        signal.raise_signal(caught[0])
