"""The means of metrics over a data set."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

from nnkit.autograd.tensor import Tensor
from nnkit.core.dispatch import check
from nnkit.core.modes import modes, no_grad
from nnkit.core.promotion import TensorLike, as_tensor
from nnkit.errors import DTypeError, OutOfRangeError, ShapeError
from nnkit.functional.losses import reduce_losses
from nnkit.graph.primitives import Array
from nnkit.jit.compiled import Compiled
from nnkit.ops.creation import tensor
from nnkit.train.batches import Batches
from nnkit.train.means import Mean, Report, combined, needs_pooling, pool
from nnkit.train.sources import require_rectangular
from nnkit.train.world import world
from nnkit.visitors.members import Tree
from nnkit.visitors.training import eval_mode

Metrics: TypeAlias = Mapping[str, Callable[..., TensorLike | tuple[TensorLike, TensorLike]]]


def evaluate(
    model: Tree, batches: Batches, metrics: Metrics, compile: bool = True
) -> dict[str, float]:
    """The mean of each `metric(model, *batch)` over all the data, on all ranks, in eval mode.

    A metric returns its mean over the batch's samples, `(mean, count)`, or values to take the mean
    of. A mean cross-entropy, NLL or accuracy brings its own count. A mean over nothing is NaN.
    """
    return Evaluation(model, batches, metrics, compile)(batches._ranks > 1)


class Evaluation:
    """When it is compiled, metrics that call the model alike share one forward pass."""

    def __init__(self, model: Tree, batches: Batches, metrics: Metrics, compile: bool) -> None:
        require_batches(batches, compile)
        if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
            raise DTypeError(
                f'expected metrics such as {{"accuracy": nn.train.accuracy}}, got {metrics!r:.80}'
            )
        functions = tuple(metrics.values())

        def measure(*batch: Any) -> list[Tensor]:
            return [Mean(x, (model, *batch)).report() for x in functions]

        def measure_pooled(pools: dict[int, Tensor], *batch: Any) -> list[Tensor]:
            return [Mean(functions[n], (model, *batch), x).report() for n, x in pools.items()]

        self._model, self._batches, self._names = model, batches, list(metrics)
        self._measure = Compiled(measure) if compile else measure
        self._measure_pooled = Compiled(measure_pooled) if compile else measure_pooled

    def __call__(self, is_joint: bool = True) -> dict[str, float]:
        """If it `is_joint`, all ranks call it, and their batches count together."""
        reports_of = partial(self._reports, is_joint=is_joint)
        with eval_mode(self._model), no_grad():
            reports = dict(enumerate(reports_of(self._measure, len(self._names))))
            pools = {n: tensor(pool(x), "float64") for n, x in reports.items() if needs_pooling(x)}
            if pools:
                again = reports_of(partial(self._measure_pooled, pools), len(pools))
                reports.update(zip(pools, again, strict=True))
        return {
            name: combined(reports[n], n in pools, empty=math.nan)[0]
            for n, name in enumerate(self._names)
        }

    def _reports(
        self, measure: Callable[..., list[Tensor]], count: int, is_joint: bool
    ) -> list[list[Report]]:
        """For each of `count` metrics, the reports of all batches on all ranks."""
        rows = []
        for batch in self._batches.whole():
            numbers = measure(*batch)
            if samples := int(self._batches.samples):
                rows.append([Report.of(x, samples) for x in numbers])
        if is_joint:
            rows = [*chain(*world().gather(rows, "an evaluation"))]
        return [[row[n] for row in rows] for n in range(count)]


def require_batches(batches: object, compile: bool) -> None:
    if not isinstance(batches, Batches):
        raise DTypeError(
            f"expected nn.train.Batches(*arrays, batch_size=...), got {type(batches).__name__}"
        )
    if compile:
        require_rectangular(batches._sources)


def accuracy(model: Any, *batch: Any, ignore_index: int = -100) -> Tensor:
    """The share of labels that have the best score: a metric for batches of inputs and then labels.

    The classes lie on axis 1 of the scores. Labels that are `ignore_index` do not count. Raises
    `OutOfRangeError` for any other label outside the classes.
    """
    scores = model(*batch[:-1])
    guesses, labels = scores.argmax(axis=1), as_tensor(batch[-1], like=scores)
    classes = scores.shape[1]
    if guesses.shape != labels.shape or classes < 2:
        raise ShapeError(
            "expected scores (batch, classes, ...) for two or more classes, and labels "
            f"(batch, ...); got {scores.shape} and {labels.shape}"
        )

    def failure(values: Array, are_odd: Array, classes: Array) -> OutOfRangeError:
        label = values[are_odd][0]
        return OutOfRangeError(
            f"label {label} is out of range for {classes} classes; if it marks padding, use "
            f"functools.partial(nn.train.accuracy, ignore_index={label})"
        )

    labels = labels if labels.is_floating else labels.to("int64")
    counted = labels != ignore_index
    are_odd = counted & ((labels < 0) | (labels >= classes))
    check(~are_odd.any(), failure, labels, are_odd, as_tensor(classes, like=scores))
    count = counted.sum()
    mean = reduce_losses(((guesses == labels) & counted).to("float64"), "mean", count)
    return mean if modes.on_mean is None else modes.on_mean(mean, count)
