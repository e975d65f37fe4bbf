"""An uncompiled step on the CPU: one native pass measures each gradient, and one applies it.

The second overwrites the fields, so all that can fail comes before the first of those. Passes are
traced for each recipe and layout, and shared by all parameters and optimizers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from nnkit.autograd.gradients import Stored
from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import Variable
from nnkit.backends.devices import kernels_allowed
from nnkit.backends.large import (
    MOST_PLANS,
    input_for,
    input_like,
    layout_key,
    pure_plan,
    unguarded_plan,
)
from nnkit.core.modes import modes, no_grad, tracing
from nnkit.core.tracing import Trace
from nnkit.graph.dtypes import FLOAT16, FLOAT64, DType
from nnkit.graph.ir import CHECK
from nnkit.graph.primitives import Array, Shape
from nnkit.ops.row_sparse import RowSparseGradient
from nnkit.optim import staged
from nnkit.optim.binding import Bound, Job
from nnkit.optim.clock import Clock
from nnkit.optim.overwriting import Overwrite, overwrite
from nnkit.optim.rule import RuleWithOptions
from nnkit.optim.update import NORM_EPSILON, huge_scale, measured, nonfinite_error, update

if TYPE_CHECKING:
    from nnkit.backends.cpu.plan import Plan

Layout: TypeAlias = tuple[Shape, DType, Shape]
Run: TypeAlias = Callable[[list[Array]], list[Array]]


class _Passes(NamedTuple):
    """`measure` takes a gradient's values. The others take its arrays, the controls and fields."""

    measure: Run
    rehearse: Run | None  # makes the update's checks, if it has any, and writes nothing
    overwrite: Plan


def is_possible(jobs: Sequence[Job], clock: Clock) -> bool:
    if modes.trace is not None or modes.watchers or not kernels_allowed():
        return False
    for _, gradient in jobs:
        if (
            type((gradient.values if isinstance(gradient, RowSparseGradient) else gradient)._data)
            is not np.ndarray
        ):
            return False
    return type(clock.steps._data) is np.ndarray


def step(jobs: Sequence[Job], clock: Clock, clip_norm: float | None, may_skip: bool) -> None:
    steps = clock.steps._data.item()
    rate = clock.rate(steps, clock.lr._data.item())
    work, measures = [], []
    for bound, gradient in jobs:
        arrays = _padded(gradient) if isinstance(gradient, RowSparseGradient) else [gradient._data]
        passes = _passes_for(bound, arrays, clip_norm is not None)
        if passes.overwrite.pauses:  # as for a sort, so the step cannot be one call
            staged.step(jobs, clock, clip_norm, may_skip)
            return
        measures.append(passes.measure(arrays[:1])[0].item())
        work.append((bound, passes, arrays))

    total, counters = sum(measures), [clock.steps]
    if math.isnan(total):
        if not may_skip:
            raise nonfinite_error([bound.name for bound, _ in jobs], *measures)
        counters, work = [clock.steps, clock.skipped], []
    scale = 1.0 if clip_norm is None else min(clip_norm / (math.sqrt(total) + NORM_EPSILON), 1.0)
    if clip_norm is not None and math.isinf(total):
        values = [Tensor.wrap(arrays[0]) for _, _, arrays in work]
        scale = huge_scale(values, clip_norm, "cpu").item()

    writes: list[Overwrite] = []
    for bound, passes, arrays in work:
        lr = rate if bound.lr is None else bound.lr.at(steps)
        arrays.append(np.array([lr * bound.lr_scale, scale]))
        if passes.rehearse is not None:
            passes.rehearse([*arrays, *(field._data for field in bound.fields)])
        writes.append((passes.overwrite, arrays, bound.fields))
    overwrite(writes, counters, [np.array(x._data.item() + 1) for x in counters])


def _padded(rows: RowSparseGradient) -> list[Array]:
    """Values and indices, at one of a few lengths, so that batches of any size share passes."""
    values, indices = rows.values._data, rows.indices._data
    spare = -len(indices) % (1 << max(len(indices).bit_length() - 3, 4))
    if spare:
        values = np.concatenate([np.zeros((spare, values.shape[1]), values.dtype), values])
        indices = np.concatenate([np.full(spare, -1), indices])
    return [values, np.ascontiguousarray(indices)]


def _passes_for(bound: Bound, gradient: list[Array], clips: bool) -> _Passes:
    key = layout_key(gradient[0]), len(gradient) > 1, clips
    passes: _Passes | None = bound.passes.get(key)
    if passes is None:
        name = bound.name if bound.parameter.dtype == FLOAT16 else ""  # only its check names it
        types = tuple((field.shape, field.dtype) for field in bound.fields)
        passes = bound.passes[key] = _traced(name, bound.rule, types, *key)
    return passes


@lru_cache(MOST_PLANS)
def _traced(
    name: str,
    rule: RuleWithOptions,
    types: tuple[tuple[Shape, DType], ...],
    layout: Layout,
    is_rows: bool,
    clips: bool,
) -> _Passes:
    trace = Trace()
    with tracing(trace), no_grad():
        values = Tensor.wrap(trace.argument(input_for(*layout)))
        gradient: Stored = values
        if is_rows:
            indices = trace.argument(input_like(np.arange(layout[0][0])))
            gradient = RowSparseGradient(Tensor.wrap(indices), values, types[1][0][0])
        lr, scale = Tensor.wrap(trace.argument(input_for((2,), FLOAT64, (FLOAT64.itemsize,))))
        fields = [Variable(np.broadcast_to(np.zeros((), dtype), shape)) for shape, dtype in types]
        for field in fields:
            trace.read(field)  # which fixes the order of the inputs
        for write in update(name, rule, fields, gradient, lr, scale if clips else None):
            write.commit()
    graph = trace.graph([])
    checks = (
        pure_plan(graph._replace(writes={}).pruned(), trace.failures) if trace.failures else None
    )
    unchecked = graph._replace(nodes=[x for x in graph.nodes if x.primitive is not CHECK]).pruned()
    return _Passes(
        _measuring(layout, clips), checks.run if checks else None, unguarded_plan(unchecked)
    )


@lru_cache(MOST_PLANS)
def _measuring(layout: Layout, clips: bool) -> Run:
    trace = Trace()
    with tracing(trace), no_grad():
        measure = trace.read(measured(Tensor.wrap(trace.argument(input_for(*layout))), clips))
    return pure_plan(trace.graph([measure])).run
