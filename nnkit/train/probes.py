"""Knows a model, a loss and metrics by what they compute: from saved state, on fixed batches."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from nnkit.autograd.proxies import ArrayProxy
from nnkit.autograd.tensor import Tensor
from nnkit.core.conversion import widen
from nnkit.core.modes import no_grad
from nnkit.fields.tensors import Buffer, Parameter
from nnkit.graph.primitives import Array
from nnkit.jit.structure import flatten, unflatten
from nnkit.ops.creation import tensor
from nnkit.optim.optimizer import Optimizer
from nnkit.train.batches import Batches
from nnkit.train.evaluation import Metrics
from nnkit.train.identity import Identity, is_random
from nnkit.train.means import Mean, Report
from nnkit.train.parallel import broadcast
from nnkit.train.ragged import Collation
from nnkit.train.savepoints import possibly_undefined, restoring
from nnkit.train.sources import Batch
from nnkit.train.steps import Loss, loss_of
from nnkit.train.world import world
from nnkit.visitors.members import Tree
from nnkit.visitors.training import eval_mode
from nnkit.visitors.walk import walk

Figures: TypeAlias = dict[str, list[float]]
Loader: TypeAlias = Callable[[], object]

GRADIENT, METRIC = "gradient ", "metric "  # how the names of such figures start
_ROWS, _MOST_BATCHES = 64, 8
# A gradient jumps where a last bit tips a ReLU, so small edits are for the loss to show.
_VALUE_TOLERANCE, _GRADIENT_TOLERANCE = 2e-6, 1e-3
_NUDGES, _MARGIN = {"float16": 2.0**-11, "bfloat16": 2.0**-8}, 4
_PERIOD = 1021
_BLOCK = 256 * _PERIOD
_NOISE = np.cos(np.arange(4.0 * _PERIOD) ** 2).reshape(4, _PERIOD)


class Probe:
    """`tree` is the state that the figures may depend on. Every rank must make the same calls.

    A `load` fills that tree on rank 0. Nothing that a call changes in it remains.
    """

    def __init__(
        self,
        run: Mapping[str, Tree],
        optimizers: Sequence[Optimizer],
        loss: Loss,
        validation: Batches | None,
        metrics: Metrics,
        identity: Identity,
        compile: bool,
    ) -> None:
        self.tree = {name: run[name] for name in ("model", "ema", "state", "data", "rng")}
        self.tree["clocks"] = [optimizer._clock for optimizer in optimizers]
        self._run, self._loss, self._validation, self._metrics = run, loss, validation, metrics
        self._identity, self._compile = identity, compile

    @contextmanager
    def at(self, load: Loader) -> Iterator[None]:
        """A scope with the loaded state, and with Python's and NumPy's global generators seeded."""
        generators = random.getstate(), np.random.get_state()
        with restoring(self._run):
            try:
                load()
                broadcast(self.tree)
                for name, field in walk(self.tree, of=Buffer):
                    if not field.persistent:
                        field._write(field.placeholder() if field.lazy else field.draw(0, name))
                random.seed(0)
                np.random.seed(0)
                yield
            finally:
                random.setstate(generators[0])
                np.random.set_state(generators[1])

    def measure(self, load: Loader, nudge: int = 0) -> Figures:
        """`nudge` moves the weights by a few last bits, in one direction or the other."""
        with self.at(load):
            for _, weight in walk(self.tree, of=Parameter) if nudge else ():
                if not weight.scheme:  # quantizing it again would move it by far more
                    weight.assign(_nudged(weight, nudge))
            figures = self._of_training() | self._of_validation()
        finite = {name: np.nan_to_num(x, posinf=0, neginf=0) for name, x in figures.items()}
        rounded = {name: [float(f"{x:.8g}") for x in row] for name, row in finite.items()}
        return world().share(rounded, "the probe")

    def differences(self, load: Loader, ours: Figures, theirs: Figures) -> list[str]:
        """The figures that differ by more than rounding would make them, as nudges show.

        Those that differ from one call to the next say nothing, and are passed over.
        """
        if not (names := _beyond_tolerance(ours, theirs)):
            return []
        again, *nudged = (self.measure(load, nudge) for nudge in (0, 1, -1))
        unsteady = _beyond_tolerance(ours, again)
        return [
            name
            for name in names
            if name not in unsteady
            and _distance(ours[name], theirs[name])
            > _MARGIN * max(_distance(ours[name], x[name]) for x in nudged)
        ]

    def _of_training(self) -> dict[str, Any]:
        model, batches = self._run["model"], self._run["data"]
        weights = {GRADIENT + name: x for name, x in walk(model, of=Parameter) if not x.frozen}
        figures: dict[str, Any] = {"loss": [], "count": []} | {
            name: np.zeros(5) for name in weights
        }
        for batch in self._batches(batches, "training"):
            mean = loss_of(self._loss, model, batch)
            figures["loss"].append(Report.of(mean.report(), 0).value)
            figures["count"].append(float(mean.weight(batches.samples)))
            grads = mean.value.backward()
            for name, weight in weights.items():
                figures[name] += _sketch(grads[weight]) if weight in grads else 0
        return figures

    def _of_validation(self) -> dict[str, Any]:
        if self._validation is None:
            return {}
        ema = self._run["ema"]
        figures: Figures = {}
        with eval_mode(self._run["model"] if ema is None else ema.model) as model, no_grad():
            for batch in self._batches(self._validation, "validation"):
                for name, metric in self._metrics.items():
                    values = figures.setdefault(METRIC + name, [])
                    counts = figures.setdefault(f"{METRIC}{name} count", [])
                    with possibly_undefined():  # a metric may need a trained model
                        report = Report.of(Mean(metric, (model, *batch)).report(), 0)
                        values.append(report.value)
                        counts.append(report.counted or 0)
        return figures

    def _batches(self, batches: Batches, role: str) -> Iterator[Batch]:
        """Evenly spaced rows if the batches are shuffled, and else evenly spaced batches."""
        size = min(batches.batch_size, batches.size)
        available = batches.size // size
        count = min(-(-_ROWS // size), _MOST_BATCHES, available)
        if batches.shuffle:
            rows = (
                np.linspace(0, batches.size - 1, size * count, dtype=np.int64).reshape(size, -1).T
            )
        else:
            rows = np.linspace(0, available - 1, count, dtype=np.int64)[:, None] * size
            rows = rows + np.arange(size)
        with restoring(batches.samples):
            batches._samples._write(tensor(size, "int64"))
            for positions in rows:
                batch = batches._take(positions)
                if not isinstance(batches._ragged, Collation):  # its parts are not the columns
                    batch = tuple(
                        _steady(column) if is_random(self._identity, role, number) else column
                        for number, column in enumerate(batch)
                    )
                yield _as_if_compiled(batch) if self._compile else batch


def _as_if_compiled(batch: Batch) -> Any:
    """A compiled loss may call tensor methods on arrays. Compiling the probe would take longer."""
    leaves: list[Any] = []
    structure = flatten(batch, leaves)
    proxies = (
        ArrayProxy._holding(tensor(x)._data) if isinstance(x, np.ndarray) else x for x in leaves
    )
    return unflatten(structure, [], lambda _: next(proxies))


def _steady(column: Any) -> Any:
    """Stands in for a column that a data set augments at random."""
    if isinstance(column, np.ndarray) and column.dtype.kind == "f":
        return np.resize(np.abs(_NOISE[0]), column.shape).astype(column.dtype)
    return column


def _sketch(values: Tensor) -> Array:
    """The norm and four random projections. Sketches lie about as far apart as their tensors."""
    flat, folded, squares = values._host().reshape(-1), np.zeros(_PERIOD), 0.0
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK].astype(np.float64)
            folded += np.bincount(np.arange(block.size) % _PERIOD, block, _PERIOD)
            squares += np.square(block).sum()
        return np.array([np.sqrt(squares), *(_NOISE * folded).sum(axis=1)])


def _nudged(weight: Parameter, direction: int) -> Tensor:
    """The weight, moved by a few last bits. In 16 bits, only some values move, by one bit."""
    size = _NUDGES.get(weight.dtype.name, 2.0**-20)
    wide = widen(weight.detach())
    factors = np.resize((1 + direction * size * _NOISE[0]).astype(wide.dtype), weight.shape)
    return wide * tensor(factors, device=weight.device)


def _distance(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return math.dist(ours, theirs) if len(ours) == len(theirs) else math.inf


def _beyond_tolerance(ours: Figures, theirs: Figures) -> list[str]:
    def tolerance(name: str) -> float:
        share = _GRADIENT_TOLERANCE if name.startswith(GRADIENT) else _VALUE_TOLERANCE
        return share * math.hypot(*ours[name])

    return [x for x in ours if x in theirs and _distance(ours[x], theirs[x]) > tolerance(x)]
