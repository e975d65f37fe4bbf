"""One optimizer step, in tensor ops. All that can fail comes before the first write.

Compiled, it is traced like any other code. Uncompiled on the CPU, each parameter has a plan that
measures its gradient and one that overwrites its fields; parameters of one shape share them.
"""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from nnkit.autograd.gradients import Stored, sum_of_squares
from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import Variable
from nnkit.backends.sharing import is_unique
from nnkit.checkpoint.names import abridged
from nnkit.core import cache
from nnkit.core.composite import composite
from nnkit.core.conversion import cast, move, widen
from nnkit.core.dispatch import check
from nnkit.core.modes import modes, no_grad
from nnkit.core.promotion import narrow
from nnkit.errors import NonFiniteError, ShapeError
from nnkit.graph.dtypes import FLOAT16, FLOAT64
from nnkit.graph.primitives import Array
from nnkit.interrupts import atomic
from nnkit.ops.arithmetic import maximum, minimum
from nnkit.ops.creation import full, zeros
from nnkit.ops.gathering import put_rows, take_rows
from nnkit.ops.joining import concatenate
from nnkit.ops.logic import isfinite, isnan, where
from nnkit.ops.row_sparse import RowSparseGradient
from nnkit.optim.binding import Bound, Job
from nnkit.optim.clock import Clock
from nnkit.optim.rule import RuleWithOptions

_NORM_EPSILON = 1e-6  # joins the norm that `clip_norm` is divided by
_storage = operator.attrgetter("_data")
_SHRINK = 2.0**-600  # brings the square of any float64 within range
_LEAST_FACTOR = 2.0**-100  # a smaller scale is applied in two parts, each of which fits float32


class _Write(NamedTuple):
    """A field's new value or, with `indices`, that of some of its rows."""

    field: Any
    value: Tensor
    indices: Tensor | None = None

    def commit(self) -> None:
        if self.indices is None:
            self.field._write(self.value)
        else:
            self.field._write_rows(self.indices, self.value)


class _Overwrite(NamedTuple):
    """A plan that takes some arrays and then the storage of `fields`, which it overwrites."""

    run: cache.Run
    arrays: list[Array]
    fields: Sequence[Variable]

    def commit(self) -> None:
        arrays = [*self.arrays, *map(_storage, self.fields)]
        self.run(arrays)
        for field, array in zip(self.fields, arrays[len(self.arrays) :]):  # noqa: B905
            field._data = array  # a copy, if another thread has just taken the old one


@no_grad()
def step(jobs: Sequence[Job], clock: Clock, clip_norm: float | None, may_skip: bool) -> None:
    home, clips = clock.steps.device, clip_norm is not None
    is_cached = modes.trace is None and not modes.watchers
    jobs = [(bound, _padded(gradient) if is_cached else gradient) for bound, gradient in jobs]
    values = [x.values if isinstance(x, RowSparseGradient) else x for _, x in jobs]
    measures = [move(cache.run(_measured, x, clips)[0], home) for x in values]
    accepted, *scales = _verdict(clip_norm, *measures)
    if clip_norm is not None and any(x.dtype == FLOAT64 for x in values):
        scales[0] = where(scales[0] == 0, _huge_scale(values, clip_norm, home), scales[0])
    if not may_skip:
        check(accepted, partial(_nonfinite_error, [bound.name for bound, _ in jobs]), *measures)

    writes: list[_Write | _Overwrite] = []
    controls: dict[object, list[Tensor | None]] = {}
    for bound, gradient in jobs:
        group = bound.lr, bound.lr_scale, bound.device
        if group not in controls:
            lr = clock.rate_tensor(bound.lr)
            lr = lr if bound.lr_scale == 1 else lr * bound.lr_scale
            given = lr, scales[0] if clips else None, accepted if may_skip else None
            controls[group] = [x if x is None else move(x, bound.device) for x in given]
        arguments = [*_parts(gradient), *controls[group]]
        overwrite = _overwrite(bound, arguments) if is_cached and bound.key else None
        writes += (
            [overwrite] if overwrite else _update(bound.name, bound.rule, *arguments, *bound.fields)
        )
    writes.append(_Write(clock.steps, clock.steps + 1))
    if may_skip:
        writes.append(_Write(clock.skipped, clock.skipped + ~accepted))
    with atomic():
        for write in writes:
            write.commit()


def _parts(gradient: Stored) -> Sequence[Tensor | None]:
    if isinstance(gradient, RowSparseGradient):
        return gradient.values, gradient.indices
    return gradient, None


def _padded(gradient: Stored) -> Stored:
    """Rows at one of a few lengths, so that batches of any size share plans."""
    if not isinstance(gradient, RowSparseGradient):
        return gradient
    indices, values, height = gradient
    spare = -len(indices) % (1 << max(len(indices).bit_length() - 3, 4))
    blank = zeros((spare, values.shape[1]), values.dtype, values.device)
    absent = full(spare, -1, indices.dtype, indices.device)
    return RowSparseGradient(concatenate([absent, indices]), concatenate([blank, values]), height)


def _overwrite(bound: Bound, arguments: Sequence[Any]) -> _Overwrite | None:
    """Its checks have been made, and no other tensor holds the storage of its fields."""
    values, indices, _, scale, accepted = arguments
    data, fields = values._data, bound.fields
    if type(data) is not np.ndarray:
        return None
    key = (
        bound.key,
        data.shape,
        data.strides,
        data.dtype,
        indices is None,
        scale is None,
        accepted is None,
    )
    entry: Any = cache.find(key)
    if entry is None:
        function = partial(_new_values, bound.name, bound.rule)
        entry = cache.native(key, function, [*arguments, *fields], overwrites=len(fields))
    if not entry:
        return None
    arrays = [x._data for x in arguments if x is not None]
    if entry.dry_run is not None:
        entry.dry_run([*arrays, *map(_storage, fields)])
    if not is_unique(*fields):
        for field in fields:
            field._unshare()
    return _Overwrite(entry.run, arrays, fields)


def _new_values(*arguments: Any) -> list[Tensor]:
    return [
        value if indices is None else put_rows(field, indices, value[None])
        for field, value, indices in _update(*arguments)
    ]


def _measured(gradient: Tensor, for_clipping: bool) -> list[Tensor]:
    """NaN unless the gradient is finite. Otherwise its squared norm, or 0 if that is not needed."""
    size = sum_of_squares(gradient) if for_clipping else 0.0
    return [cast(where(isfinite(gradient).all(), size, math.nan), FLOAT64)]


@composite
def _verdict(clip_norm: float | None, *measures: Tensor) -> list[Tensor]:
    """Whether all gradients are finite; and then, if they are clipped, by what factor."""
    total = reduce(operator.add, measures)
    if clip_norm is None:
        return [~isnan(total)]
    return [~isnan(total), minimum(clip_norm / (total.sqrt() + _NORM_EPSILON), 1)]


def _huge_scale(gradients: Sequence[Tensor], clip_norm: float, device: str) -> Tensor:
    """What clips float64 gradients whose squared norm overflows."""
    sizes = (move(sum_of_squares(cast(x, FLOAT64) * _SHRINK), device) for x in gradients)
    return minimum(clip_norm / reduce(operator.add, sizes).sqrt() * _SHRINK, 1)


def _nonfinite_error(names: Sequence[str], *measures: float) -> NonFiniteError:
    culprits = [name for name, size in zip(names, measures, strict=True) if math.isnan(size)]
    return NonFiniteError(
        f"the gradients of {abridged(culprits)} hold NaN or infinity, so no weight was changed; "
        'check the data and the learning rate, or pass on_nonfinite="skip"'
    )


def _update(
    name: str,
    rule: RuleWithOptions,
    gradient: Any,
    indices: Tensor | None,
    lr: Any,
    scale: Tensor | None,
    accepted: Tensor | None,
    *fields: Any,
) -> list[_Write]:
    """`fields` are the count of steps, the parameter, the rule's state, and any master copy.

    The gradient is multiplied by `scale`. With `indices`, it has those rows, and only they change.
    Unless `accepted` turns out true, everything keeps its value.
    """
    count, *tables = fields
    old, changes = tables, accepted
    if indices is not None:
        old = [take_rows(table[None], indices)[0] for table in tables]
        changes = indices[:, None] >= 0 if accepted is None else (indices[:, None] >= 0) & accepted

    step = count + 1
    new = _advanced(rule, old, gradient, lr, scale, cast(step, FLOAT64))
    writes = [_Write(count, step if accepted is None else where(accepted, step, count))]
    for table, before, value in zip(tables, old, new, strict=True):
        if value.shape != before.shape:
            raise ShapeError(
                f"expected {type(rule.rule).__name__} to keep shape {before.shape}, "
                f"got {value.shape}"
            )
        value = value if changes is None else where(changes, value, before)
        if table.dtype == FLOAT16:  # its range is one that ordinary training can leave
            value = narrow(value, FLOAT16, f"the update of {name!r}")
        writes.append(_Write(table, cast(value, table.dtype), indices))
    return writes


def _advanced(
    rule: RuleWithOptions,
    old: Sequence[Tensor],
    gradient: Tensor,
    lr: Tensor,
    scale: Tensor | None,
    step: Tensor,
) -> list[Tensor]:
    """The new weight, state and master, all in the working dtype."""
    parameter, *buffers = old
    state = dict(zip(rule.state(), buffers, strict=False))
    weight, masters = widen(parameter), buffers[len(state) :]
    for master in masters:
        # Only its rounding error is used, since another optimizer may have moved the parameter.
        exact = weight + (master - master.to(parameter.dtype).to(master.dtype))
        weight = where(exact.to(parameter.dtype) == parameter, exact, weight)
    gradient = gradient.to(weight.dtype)
    if scale is not None:
        factor = maximum(scale, _LEAST_FACTOR)
        gradient = gradient * factor.to(weight.dtype) * (scale / factor).to(weight.dtype)
    weight, new_state = rule.update(weight, gradient, state, lr.to(weight.dtype), step)
    return [
        x.detach() for x in (weight, *(new_state[key] for key in state), *[weight] * len(masters))
    ]
