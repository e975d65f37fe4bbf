"""The tensor fields: `Parameter`, which trains, and `Buffer`, which does not."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, overload

import numpy as np

from nnkit.autograd.sparse import SparseBatch
from nnkit.autograd.streams import derive_key
from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import Variable
from nnkit.backends.narrowing import FEW, narrowed
from nnkit.backends.sharing import aliases
from nnkit.core import edits
from nnkit.core.modes import modes
from nnkit.core.promotion import TensorLike, as_array_like, is_tensor
from nnkit.core.storage import Empty, Quantized
from nnkit.errors import DTypeError, EmptyFieldError, GradientError, StructureError, hints
from nnkit.fields.construction import construction
from nnkit.fields.init import Constant, ResetRule, Uniform
from nnkit.fields.origins import Origin
from nnkit.fields.quantized import in_scheme, placed, retyped
from nnkit.fields.sparse import SparseBuffer
from nnkit.graph.dtypes import (
    FLOAT32,
    FLOAT64,
    DType,
    DTypeLike,
    as_dtype,
    is_floating,
    is_half,
    is_supported,
)
from nnkit.graph.primitives import Shape
from nnkit.interrupts import imported
from nnkit.ops.shapes import Ints, as_shape


def _refusing(sign: str) -> Callable[[Field, object], NoReturn]:
    """An in-place operator. Python's would bind the name to a new tensor, and leave the field."""

    def refuse(field: Field, value: object) -> NoReturn:
        raise StructureError(
            f"{sign}= cannot change a {type(field).__name__}; write field.assign(field {sign} "
            f"value), which cuts gradients, or x = x {sign} value for a new tensor that keeps them"
        )

    return refuse


class Field(Variable):
    """A shape, a dtype and a reset rule. It is empty until `build` or `load` fills it."""

    trains: ClassVar[bool] = False
    persistent = True
    lazy = False
    derivable = False  # a lazy buffer that a file may lack, even if it has its neighbours
    is_sparse_part = False  # values that mean nothing apart from their indices
    resets = 0  # lets an optimizer see that its state for this field is out of date
    origin: Origin | None = None  # lets `fit` see that a run started elsewhere
    _would_train = False  # once it is no longer quantized

    @hints.checks_omission
    def __init__(
        self,
        shape: Ints,
        reset: ResetRule,
        dtype: DTypeLike = "float32",
        full_precision: bool = False,
    ) -> None:
        if not callable(reset) or isinstance(reset, type):
            raise DTypeError(
                f"expected a reset rule such as nn.init.Normal(), got {reset!r:.40}; "
                f"to start from given values, use {type(self).__name__}.of(values)"
            )
        self.rule, self.full_precision = reset, full_precision
        dtype = self.admitted(as_dtype(dtype))
        if self.trains and not is_floating(dtype):
            raise DTypeError(
                f'a Parameter must be floating, got {dtype}; pass dtype="float32" to train it, or '
                "use a Buffer, which never trains"
            )
        self._data = _declared(shape, dtype)
        self._source, self._tracked = None, self.trains

    @classmethod
    def of(cls, values: TensorLike, dtype: DTypeLike | None = None, **options: Any) -> Self:
        """A field that holds `values` now, and resets to them.

        It has their dtype, except that plain float64 data gives float32. No gradient flows back to
        `values`.
        """
        array = values.numpy() if is_tensor(values) else np.array(as_array_like(values))
        if dtype is None:
            dtype = FLOAT32 if array.dtype == FLOAT64 and not is_tensor(values) else array.dtype
        field = cls(array.shape, Constant(array), dtype=dtype, **options)
        device = values.device if is_tensor(values) else "cpu"
        field._write(field._fit(array, f"this {cls.__name__}").to(device))
        return field

    def assign(self, value: TensorLike) -> None:
        super().assign(value)
        if construction.ids and not self.lazy and modes.trace is None:
            self.rule = Constant(self.numpy())

    if not TYPE_CHECKING:
        __iadd__, __isub__, __imul__, __itruediv__ = map(_refusing, "+-*/")
        __ifloordiv__, __imod__, __ipow__, __imatmul__ = map(_refusing, "// % ** @".split())
        __iand__, __ior__, __ixor__, __ilshift__, __irshift__ = map(
            _refusing, "& | ^ << >>".split()
        )

    @property
    def averages(self) -> bool:
        """Whether a mean of this field's values means anything."""
        return self.is_floating and self.persistent and not self.is_sparse_part

    def current(self, name: str) -> Tensor:
        """The value, or an `EmptyFieldError` that calls this field `name`."""
        if self.is_empty:
            raise EmptyFieldError(f"{name!r} has no value yet; call build() or load() first")
        return self.detach()

    def admitted(self, dtype: DType) -> DType:
        """The dtype that this field takes when it is asked for `dtype`."""
        return FLOAT32 if self.full_precision and is_half(dtype) else dtype

    def draw(self, seed: int, name: str) -> Tensor:
        """The first value of the field that is called `name` in a tree built from `seed`."""
        rule, shape = self.rule, self._data.shape
        if isinstance(rule, Constant):  # it needs no generator, and a misfit is named below
            values = rule.value
            if np.shape(values) == shape[len(shape) - np.ndim(values) :]:
                values = np.broadcast_to(values, shape)
        else:
            values = run_rule(rule, derive_key(seed, name), shape)
            if isinstance(rule, Uniform):
                values = rule.held_within(values, self.dtype)
        return self._fit(values, f"the reset rule's result for {name!r}")

    def _track(self, wanted: bool) -> None:
        if wanted and self.scheme:
            raise unfreezing_error("this field")
        super()._track(wanted)
        if self.scheme:
            self._would_train = False

    def _fit(self, value: TensorLike, name: str) -> Tensor:
        if not (scheme := getattr(self._data, "scheme", None)):
            return self._fit_values(value, name)
        data = getattr(value, "_data", None)
        if type(data) is Quantized and (data.scheme, data.shape) == (scheme, self.shape):
            return placed(retyped(data, self.dtype, name), self.device)
        return in_scheme(self._fit_values(value, name), scheme, name)

    # These two are short cuts for NumPy arrays, since a model may have a great many fields.

    def _fit_values(self, value: TensorLike, name: str) -> Tensor:
        own = self._data
        if type(value) is np.ndarray and value.shape == own.shape and own.device == "cpu":
            if value.dtype is own.dtype:
                return Tensor.wrap(value.copy())
            if value.size <= FEW and is_floating(own.dtype) and is_supported(value.dtype):
                return Tensor.wrap(narrowed(value, own.dtype, name))
        return super()._fit(value, name)

    def _write(self, value: Tensor) -> None:
        old, new = self._data, value._data
        is_whole = type(new) is np.ndarray and new.base is None and new.flags.c_contiguous
        if not is_whole or id(new) in aliases or modes.trace is not None:
            super()._write(value)
        else:
            self._data = new
            if type(old) is not np.ndarray or old.dtype is not new.dtype:
                edits.note()
        was_floats = getattr(old, "scheme", None) is None
        if was_floats != (getattr(new, "scheme", None) is None):  # it is frozen while quantized
            self._would_train, self._tracked = self._tracked, not was_floats and self._would_train
            edits.note()


def unfreezing_error(name: str) -> GradientError:
    return GradientError(
        f"{name} is quantized, and integers cannot train; call model.dequantize() first"
    )


def _declared(shape: Ints, dtype: DType) -> Empty:
    if type(shape) is tuple:
        for size in shape:
            if type(size) is not int:  # 2.0 would pass for 2 in the cache
                break
        else:
            return _shared_empty(shape, dtype)
    return Empty(as_shape(shape), dtype, "cpu")


@lru_cache(256)
def _shared_empty(shape: Ints, dtype: DType) -> Empty:
    return Empty(as_shape(shape), dtype, "cpu")


class Parameter(Field):
    """A floating tensor that optimizers train. `full_precision` keeps it at float32 or wider."""

    trains = True
    output_axis = 0  # `parametrize` copies it from the layer, for `make` to read

    @property
    def frozen(self) -> bool:
        return not self._tracked


class Buffer(Field):
    """State that never trains.

    One that is not `persistent` is never saved, and `load` makes it by its rule. `full_precision`
    keeps it at float32 or wider. A `lazy` one stays empty, unseen by visitors and absent from
    files, until its owner assigns to it; `reset` empties it again.
    """

    @hints.checks_omission
    def __init__(
        self,
        shape: Ints,
        reset: ResetRule,
        dtype: DTypeLike = "float32",
        persistent: bool = True,
        full_precision: bool = False,
        lazy: bool = False,
    ) -> None:
        super().__init__(shape, reset, dtype, full_precision)
        self.persistent, self.lazy = persistent, lazy

    @overload
    @classmethod
    def of(
        cls, values: SparseBatch, dtype: DTypeLike | None = None, **options: Any
    ) -> SparseBuffer: ...
    @overload
    @classmethod
    def of(cls, values: TensorLike, dtype: DTypeLike | None = None, **options: Any) -> Self: ...
    @classmethod
    def of(cls, values: Any, dtype: DTypeLike | None = None, **options: Any) -> Any:
        """A buffer that holds `values` now, and resets to them. They may be a `SparseBatch`."""
        if not isinstance(values, SparseBatch):
            return super().of(values, dtype, **options)
        entries = super().of(values.stored_values(), dtype, **options)
        entries.is_sparse_part = True
        return SparseBuffer(super().of(values.indices, **options), values.size, entries)


# Making a generator costs five times as much as filling a small field, so they are reused.
_idle: list[np.random.Generator] = []
_ZEROS = (0, 0, 0, 0)


def run_rule(rule: ResetRule, key: int, shape: Shape) -> Any:
    """What `rule` makes of a new `Generator(Philox(key=key))`."""
    try:
        generator = _idle.pop()
    except IndexError:
        random = imported("numpy.random")  # which NumPy loads at first use
        generator = random.Generator(random.Philox(key=0))
    generator.bit_generator.state = {
        "bit_generator": "Philox",
        "state": {"counter": _ZEROS, "key": (key, 0)},
        "buffer": _ZEROS,
        "buffer_pos": len(_ZEROS),
        "has_uint32": 0,
        "uinteger": 0,
    }
    values = rule(generator, shape)
    _idle.append(generator)
    return values
