"""What a loss or metric is a mean over, so that several batches add up as one would."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnkit.autograd.tensor import Tensor
from nnkit.core.dispatch import check
from nnkit.core.modes import modes, reporting_means
from nnkit.errors import ArgumentError, DTypeError, ShapeError
from nnkit.jit.compiled import Compiled
from nnkit.ops.creation import tensor
from nnkit.ops.joining import stack
from nnkit.ops.logic import where


class Mean:
    """One call of a loss or metric.

    `inner` has the mean and count of each cross-entropy or accuracy in it. `count` is None if the
    result has none of its own. With `pooled`, the inner means are those that `pool` gave.
    """

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], pooled: Tensor | None = None
    ) -> None:
        self.inner: list[tuple[Tensor, Tensor]] = []
        self._pooled, self._trace = pooled, modes.trace
        if isinstance(function, Compiled):  # it would hide its inner means
            function = function._function
        with reporting_means(self._note):
            self.value = function(*arguments)
        self.count = next((count for mean, count in self.inner if mean is self.value), None)
        if isinstance(self.value, tuple) and len(self.value) == 2:
            self.value, self.count, self.inner = self.value[0], _as_count(self.value[1]), []

    def _note(self, mean: Tensor, count: Tensor) -> Tensor:
        if modes.trace is not self._trace:  # its values cannot leave the body of a loop
            return mean
        if self._pooled is not None and len(self.inner) < self._pooled.shape[0]:
            whole, usual = self._pooled[len(self.inner)].to(mean.dtype, mean.device)
            share = count.to(mean.dtype) / where(usual == 0, 1, usual)
            gradient_only = where(mean.isfinite(), mean - mean.detach(), 0)
            mean = whole + gradient_only * share
        self.inner.append((mean, count))
        return mean

    def weight(self, samples: Tensor) -> Tensor:
        """The batch's weight among others. A rank's stand-in batch has no samples, and none."""
        if self.count is None:
            return samples
        return where(samples.to(self.count.device) > 0, self.count, 0)

    def report(self) -> Tensor:
        """The numbers for `Report.of`, in one tensor, since each result of a call takes time."""
        values = tensor(self.value, "float64")
        value = values.mean() if values.size else values.sum()
        count = -1 if self.count is None else self.count
        numbers = [value, count, values.size, *(x for pair in self.inner for x in pair)]
        return packed(numbers, value.device)


def packed(numbers: Sequence[Any], device: str) -> Tensor:
    return stack([tensor(x, "float64", device).reshape(()) for x in numbers])


def _as_count(count: Any) -> Tensor:
    if not isinstance(count, Tensor | np.ndarray | np.number | int | float):
        raise DTypeError(f"expected (mean, count) to end in a number, got {type(count).__name__}")
    wide = tensor(count, "float64")
    if wide.size != 1:
        raise ShapeError(
            f"expected (mean, count) to end in one number, got shape {wide.shape}; "
            "count a mask with mask.sum()"
        )
    check((wide >= 0).all(), lambda x: ArgumentError(f"expected a count from 0 up, got {x}"), wide)
    return wide.reshape(())


class Report(NamedTuple):
    """A `Mean` in numbers. It has `size` values, and `counted` is None if it has no count."""

    samples: int
    value: float
    counted: float | None
    size: float
    means: list[float]
    counts: list[float]

    @classmethod
    def of(cls, numbers: Tensor, samples: int) -> "Report":
        value, count, size, *inner = numbers.tolist()
        return cls(samples, value, None if count < 0 else count, size, inner[::2], inner[1::2])


def needs_pooling(reports: Sequence[Report], if_uneven: bool = False) -> bool:
    """Whether the value is computed from inner means, so that no one weight for a batch is right.

    With `if_uneven`, not if their counts are in proportion to the samples, which then serve.
    """
    if len(reports) < 2 or all(x.counted is not None or not x.counts for x in reports):
        return False
    lengths = {len(x.counts) for x in reports}
    shares = {(n, count / x.samples) for x in reports for n, count in enumerate(x.counts)}
    by_samples = all(x.counted in (None, x.samples) for x in reports)
    is_even = by_samples and len(shares) == max(lengths)
    if len(lengths) == 1:
        return not (if_uneven and is_even)
    if is_even or (by_samples and len({count for x in reports for count in x.counts}) == 1):
        return False  # the latter takes one mean for each sample
    raise ArgumentError(
        f"a loss or metric is made of {min(lengths)} mean cross-entropies in one batch and of "
        f"{max(lengths)} in another, so its count is unknown; return (mean, count), such as "
        "(loss, x.shape[0]) for a mean over samples"
    )


def pool(reports: Sequence[Report], own: int = 1) -> list[tuple[float, float]]:
    """Each inner mean over all batches, and the count that a batch of `own` samples has on average.

    With these, batches that are weighed by samples give the value and gradient of a joint batch.
    """
    samples = sum(x.samples for x in reports)
    columns = zip(*(zip(x.means, x.counts, strict=True) for x in reports), strict=True)
    return [(mean, count * own / samples) for mean, count in (weighted(x, 0.0) for x in columns)]


def combined(reports: Sequence[Report], are_pooled: bool, empty: float) -> tuple[float, float]:
    """The mean of all batches, and its count."""
    by_size = len({x.size for x in reports}) > 1  # or they may be a fixed list of batch means

    def weight(report: Report) -> float:
        if report.counted is not None and not are_pooled:
            return report.counted
        return report.size if by_size else report.samples

    return weighted([(x.value, weight(x)) for x in reports], empty)


def weighted(means: Sequence[tuple[float, float]], empty: float) -> tuple[float, float]:
    """A mean over nothing is left out, since it may be NaN."""
    total = sum(count for _, count in means)
    return (sum(mean * count for mean, count in means if count) / total if total else empty), total
