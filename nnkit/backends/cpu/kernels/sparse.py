"""Kernels for the sparse product and its adjoint. Both keep a stretch of one row in registers.

The block has the indices, the values, the dense matrix and the result; then the words below.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from numba.core import cgutils

from nnkit.backends.cpu.llvm.intrinsics import inlined, intrinsic
from nnkit.backends.cpu.llvm.memory import (
    emit_address,
    emit_load,
    emit_load_i64,
    emit_splat,
    emit_store,
    emit_zeros,
    load_i64,
    size_of,
)
from nnkit.backends.cpu.llvm.vectors import INDEX, Builder, Value, Vector, least
from nnkit.backends.cpu.target import LANES, sparse_stretch

__all__ = ["sparse_matmul", "sparse_outer"]

_FEATURES, _SAMPLES, _COUNT, _WIDTH, _INDEX_STRIDES, _VALUE_STRIDES = 8, 9, 10, 11, 12, 14
_TOTALS = 16  # of the adjoint: scratch memory for a stretch of every row
_STRETCH = sparse_stretch()


class _Stretch:
    """The columns from `column` on, for one sample."""

    def __init__(
        self,
        builder: Builder,
        dtype: str,
        args: Value,
        arrays: Value,
        sample: Value,
        column: Value,
    ) -> None:
        self.builder, self.dtype, self.args, self.sample = builder, dtype, args, sample
        self.indices, self.values, self.dense, self.result = (
            emit_address(builder, arrays, args, INDEX(n)) for n in range(0, 8, 2)
        )
        self.width, self.features = self._word(_WIDTH), self._word(_FEATURES)
        self.scratch_width = least(builder, self.width, INDEX(_STRETCH))
        self.columns = [builder.add(column, INDEX(n)) for n in range(0, _STRETCH, LANES)]

    def _word(self, position: int) -> Value:
        return emit_load_i64(self.builder, self.args, INDEX(position))

    def _places(self, row: Value) -> list[tuple[Value, Value]]:
        builder, start = self.builder, self.builder.mul(row, self.width)
        return [(builder.add(start, x), builder.sub(self.width, x)) for x in self.columns]

    def load(self, matrix: Value, row: Value) -> list[Vector]:
        return [emit_load(self.builder, self.dtype, matrix, *place) for place in self._places(row)]

    def store(self, vectors: list[Vector], row: Value) -> None:
        for vector, place in zip(vectors, self._places(row), strict=True):
            emit_store(vector, self.result, *place)

    def totals(self, scratch: Value, row: Value) -> list[tuple[Value, Value, Value]]:
        """The address, position and count of each vector of a row, in scratch memory."""
        builder, start = self.builder, self.builder.mul(row, self.scratch_width)
        return [
            (scratch, builder.add(start, INDEX(n * LANES)), builder.sub(self.width, column))
            for n, column in enumerate(self.columns)
        ]

    @contextmanager
    def entries(self) -> Iterator[tuple[Value, Vector]]:
        """Skips padding, and any index that another thread has spoiled since it was checked."""
        builder = self.builder
        lines = [
            (builder.mul(self.sample, self._word(strides)), self._word(strides + 1))
            for strides in (_INDEX_STRIDES, _VALUE_STRIDES)
        ]
        with cgutils.for_range(builder, self._word(_COUNT)) as loop:
            first, second = (builder.add(at, builder.mul(loop.index, step)) for at, step in lines)
            index = emit_load_i64(builder, self.indices, first)
            with builder.if_then(builder.icmp_unsigned("<", index, self.features), likely=True):
                yield index, emit_splat(builder, self.dtype, self.values, second)


@intrinsic
def _gather(
    builder: Builder, dtype: str, args: Value, arrays: Value, sample: Value, column: Value
) -> None:
    stretch, zero = (
        _Stretch(builder, dtype, args, arrays, sample, column),
        Vector.constant(builder, dtype, 0),
    )
    sums = [cgutils.alloca_once_value(builder, zero.value) for _ in stretch.columns]
    with stretch.entries() as (index, value):
        for total, term in zip(sums, stretch.load(stretch.dense, index), strict=True):
            builder.store(value.multiply_add(term, zero.holding(builder.load(total))).value, total)
    stretch.store([zero.holding(builder.load(total)) for total in sums], sample)


@intrinsic
def _scatter(
    builder: Builder, dtype: str, args: Value, arrays: Value, sample: Value, column: Value
) -> None:
    stretch = _Stretch(builder, dtype, args, arrays, sample, column)
    terms = stretch.load(stretch.dense, sample)
    scratch = emit_address(builder, arrays, args, INDEX(_TOTALS))
    with stretch.entries() as (index, value):
        for term, place in zip(terms, stretch.totals(scratch, index), strict=True):
            emit_store(value.multiply_add(term, emit_load(builder, dtype, *place)), *place)


@intrinsic
def _hand_over(
    builder: Builder, dtype: str, args: Value, arrays: Value, row: Value, column: Value
) -> None:
    stretch = _Stretch(builder, dtype, args, arrays, row, column)
    places = stretch.totals(emit_address(builder, arrays, args, INDEX(_TOTALS)), row)
    stretch.store([emit_load(builder, dtype, *place) for place in places], row)


@intrinsic
def _clear(builder: Builder, dtype: str, args: Value, arrays: Value) -> None:
    stretch = _Stretch(builder, dtype, args, arrays, INDEX(0), INDEX(0))
    size = builder.mul(builder.mul(stretch.features, stretch.scratch_width), INDEX(size_of(dtype)))
    emit_zeros(builder, emit_address(builder, arrays, args, INDEX(_TOTALS)), size)


@inlined
def sparse_matmul(dtype: str, args: int, arrays: int, first: int, last: int) -> int:
    """A unit of work is a sample."""
    for column in range(0, load_i64(args, _WIDTH), _STRETCH):
        for sample in range(first, last):
            _gather(dtype, args, arrays, sample, column)
    return 0


@inlined
def sparse_outer(dtype: str, args: int, arrays: int, first: int, last: int) -> int:
    """A unit of work is a stretch of the columns.

    It is summed apart: in the result, threads would fetch each other's lines from the same rows.
    """
    for column in range(first * _STRETCH, last * _STRETCH, _STRETCH):
        _clear(dtype, args, arrays)
        for sample in range(load_i64(args, _SAMPLES)):
            _scatter(dtype, args, arrays, sample, column)
        for row in range(load_i64(args, _FEATURES)):
            _hand_over(dtype, args, arrays, row, column)
    return 0
