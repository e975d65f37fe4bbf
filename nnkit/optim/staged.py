"""A step in tensor ops, whose writes wait until all are known. It traces, and runs anywhere."""

import operator
from collections.abc import Sequence
from functools import partial, reduce

from nnkit.core.conversion import move
from nnkit.core.dispatch import check
from nnkit.core.modes import no_grad
from nnkit.graph.dtypes import FLOAT64
from nnkit.interrupts import atomic
from nnkit.ops.arithmetic import minimum
from nnkit.ops.logic import isinf, isnan, where
from nnkit.ops.row_sparse import RowSparseGradient
from nnkit.optim.binding import Job
from nnkit.optim.clock import Clock
from nnkit.optim.update import NORM_EPSILON, Write, huge_scale, measured, nonfinite_error, update


@no_grad()
def step(jobs: Sequence[Job], clock: Clock, clip_norm: float | None, may_skip: bool) -> None:
    rates = {own: clock.rate_tensor(own) for own in dict.fromkeys(bound.lr for bound, _ in jobs)}
    values = [
        gradient.values if isinstance(gradient, RowSparseGradient) else gradient
        for _, gradient in jobs
    ]
    measures = [move(measured(x, clip_norm is not None), clock.steps.device) for x in values]
    total = reduce(operator.add, measures)
    scale = None if clip_norm is None else minimum(clip_norm / (total.sqrt() + NORM_EPSILON), 1)
    if clip_norm is not None and scale is not None and any(x.dtype == FLOAT64 for x in values):
        scale = where(isinf(total), huge_scale(values, clip_norm, total.device), scale)
    accepted = ~isnan(total)
    if not may_skip:
        check(accepted, partial(nonfinite_error, [bound.name for bound, _ in jobs]), *measures)

    writes = []
    for bound, gradient in jobs:
        lr = rates[bound.lr] if bound.lr_scale == 1 else rates[bound.lr] * bound.lr_scale
        device = bound.parameter.device
        lr = move(lr, device)
        controls = [
            x if x is None else move(x, device) for x in (scale, accepted if may_skip else None)
        ]
        writes += update(bound.name, bound.rule, bound.fields, gradient, lr, *controls)
    writes.append(Write(clock.steps, clock.steps + 1))
    if may_skip:
        writes.append(Write(clock.skipped, clock.skipped + ~accepted))
    with atomic():
        for write in writes:
            write.commit()
