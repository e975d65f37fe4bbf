"""Compares a call of `fit` with those that have trained in its folder, and records it there."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from nnkit.optim.optimizer import Optimizer
from nnkit.train import settings
from nnkit.train.folder import Folder
from nnkit.train.identity import Identity
from nnkit.train.probes import METRIC, Probe
from nnkit.train.savepoints import possibly_undefined
from nnkit.train.world import world
from nnkit.visitors.members import Tree

COMPUTATION = "the loss or the model's code"
# These may change which epoch is the best. Probes of two batch sizes cannot tell.
OF_THE_BEST = {COMPUTATION, settings.METRICS, settings.GOAL, settings.BATCH_SIZE}

# A stage has `settings`, with its schedules read for `steps` steps, and `first`: the figures of the
# probe file that was written at `probe_step`. It has `last`, those of its checkpoint, if it ended.
# In older folders `steps` is 0, and there are no figures.
Stage: TypeAlias = dict[str, Any]


@dataclass
class Stages:
    """Every rank makes the same calls, though only rank 0 has the `folder`.

    A callback may change what the loss reads, and a program that is run again will not have done
    so yet. Figures are therefore taken before any step, from state that is saved once for the run.
    """

    folder: Folder | None
    tree: dict[str, Tree]
    optimizers: list[Optimizer]
    probe: Probe
    constant: Identity
    _earlier: list[Stage] = field(default_factory=list)

    def begin(self, step: int, steps: int, is_finished: bool, is_past: bool) -> list[str]:
        """Returns what differs from the latest stage. A finished run may match any earlier one."""
        folder = self.folder
        found = folder and (folder.stages, folder.probe_step())
        earlier, probe_step = world().share(found, "the stages") or ([], None)
        if not step or (probe_step is None and not is_finished):
            probe_step = step
            if folder is not None:
                folder.save_probe(self.probe.tree, step)
        self._probe_step, self._assigned = probe_step, settings.assigned_rates(self.optimizers)
        self._first = None if probe_step is None else self.probe.measure(self._load_first)
        self._own: Stage = {"steps": steps, "settings": self._settings(steps)}
        self._own |= {"probe_step": probe_step, "first": self._first}
        differences = [self._differences(stage) for stage in earlier]
        # Too little is known of a stage in an older folder to say that this call repeats it.
        rows = list(zip(earlier, differences, strict=True))
        self._earlier = [stage for stage, odd in rows if odd or not stage["steps"]]
        if not earlier:
            return []
        changes, latest = differences[-1], earlier[-1]
        if changes:
            is_repeat = any(not odd and (is_past or stage["steps"]) for stage, odd in rows)
            return [] if is_finished and is_repeat else changes
        self._own["settings"] = latest["settings"] | self._own["settings"]
        if "last" in latest and not is_past:
            ours = self.probe.measure(self._load_last)
            changes = _in_words(self.probe.differences(self._load_last, ours, latest["last"]))
        return changes

    def record(self, is_finished: bool) -> list[Stage]:
        """The stages to save now. Trained weights show edits that the first weights hide."""
        own = dict(self._own)
        with possibly_undefined():  # a loss need not be defined after the last step
            if is_finished and self.probe.measure(self._load_first) == self._first:
                own["last"] = self.probe.measure(lambda: None)
        return [*self._earlier, own]

    def _load_first(self) -> None:
        if self.folder is not None and self._probe_step is not None:
            self.folder.load_probe(self.probe.tree)

    def _load_last(self) -> None:
        if self.folder is not None:
            self.folder.resume(self.tree, allow_unexpected="run")

    def _settings(self, steps: int) -> Identity:
        with self.probe.at(self._load_first):  # a schedule may read the run's state
            found = settings.of_schedules(self.optimizers, self._assigned, self.tree["ema"], steps)
        return world().share(self.constant | found, "the settings")

    def _differences(self, stage: Stage) -> list[str]:
        is_alike = stage["steps"] == self._own["steps"]
        ours = self._own["settings"] if is_alike else self._settings(stage["steps"])
        odd = settings.differences(ours, stage["settings"])
        is_comparable = stage.get("probe_step") == self._probe_step
        if self._first is not None and is_comparable and settings.BATCH_SIZE not in odd:
            odd += _in_words(self.probe.differences(self._load_first, self._first, stage["first"]))
        return [*dict.fromkeys(odd)]


def _in_words(figures: list[str]) -> list[str]:
    """Whatever changes the loss will change the metrics too."""
    if all(x.startswith(METRIC) and not x.startswith(f"{METRIC}validation_loss") for x in figures):
        return [settings.METRICS] if figures else []
    return [COMPUTATION]
