"""One parameter's update, in tensor ops. Every way of taking a step runs this."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from nnkit.autograd.gradients import Stored, sum_of_squares
from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import Variable
from nnkit.checkpoint.names import abridged
from nnkit.core.conversion import cast, move, widen
from nnkit.core.promotion import narrow
from nnkit.errors import NonFiniteError, ShapeError
from nnkit.graph.dtypes import FLOAT16, FLOAT64
from nnkit.ops.arithmetic import maximum, minimum
from nnkit.ops.gathering import take_rows
from nnkit.ops.logic import isfinite, where
from nnkit.ops.row_sparse import RowSparseGradient
from nnkit.optim.rule import RuleWithOptions

NORM_EPSILON = 1e-6  # joins the norm that `clip_norm` is divided by
_SHRINK = 2.0**-600  # brings the square of any float64 within range
_LEAST_FACTOR = 2.0**-100  # a smaller scale is applied in two parts, each of which fits float32


class Write(NamedTuple):
    """A field's new value or, with `indices`, that of some of its rows."""

    field: Variable
    value: Tensor
    indices: Tensor | None = None

    def commit(self) -> None:
        if self.indices is None:
            self.field._write(self.value)
        else:
            self.field._write_rows(self.indices, self.value)


def measured(gradient: Tensor, for_clipping: bool) -> Tensor:
    """NaN unless the gradient is finite. Otherwise its squared norm, or 0 if that is not needed."""
    size = sum_of_squares(gradient) if for_clipping else 0.0
    return cast(where(isfinite(gradient).all(), size, math.nan), FLOAT64)


def huge_scale(gradients: Sequence[Tensor], clip_norm: float, device: str) -> Tensor:
    """What clips float64 gradients whose squared norm overflows."""
    sizes = (move(sum_of_squares(cast(x, FLOAT64) * _SHRINK), device) for x in gradients)
    return minimum(clip_norm / reduce(operator.add, sizes).sqrt() * _SHRINK, 1)


def nonfinite_error(names: Iterable[str], *measures: float) -> NonFiniteError:
    culprits = [name for name, size in zip(names, measures, strict=True) if math.isnan(size)]
    return NonFiniteError(
        f"the gradients of {abridged(culprits)} hold NaN or infinity, so no weight was changed; "
        'check the data and the learning rate, or pass on_nonfinite="skip"'
    )


def update(
    name: str,
    rule: RuleWithOptions,
    fields: Sequence[Variable],
    gradient: Stored,
    lr: Tensor,
    scale: Tensor | None = None,
    accepted: Tensor | None = None,
) -> list[Write]:
    """`fields` are the count of steps, the parameter, the recipe's state, and any master copy.

    The gradient is multiplied by `scale`. If it is row-sparse, only its merged rows change.
    Unless `accepted` turns out true, everything keeps its value.
    """
    count, *tables = fields
    old: Sequence[Tensor] = tables
    indices, changes = None, accepted
    if isinstance(gradient, RowSparseGradient):
        indices, gradient = gradient.indices, gradient.values
        old = [take_rows(table[None], indices)[0] for table in tables]
        changes = indices[:, None] >= 0 if accepted is None else (indices[:, None] >= 0) & accepted

    step = count + 1
    new = _advanced(rule, old, gradient, lr, scale, cast(step, FLOAT64))
    writes = [Write(count, step if accepted is None else where(accepted, step, count))]
    for table, before, value in zip(tables, old, new, strict=True):
        if value.shape != before.shape:
            raise ShapeError(
                f"expected {type(rule.rule).__name__} to keep shape {before.shape}, "
                f"got {value.shape}"
            )
        value = value if changes is None else where(changes, value, before)
        if table.dtype == FLOAT16:  # its range is one that ordinary training can leave
            value = narrow(value, FLOAT16, f"the update of {name!r}")
        writes.append(Write(table, cast(value, table.dtype), indices))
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
