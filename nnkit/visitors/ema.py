"""`EMA`: an exponential moving average of a model."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, Generic, TypeVar

from nnkit.autograd.conversion import cast
from nnkit.autograd.fusing import fused
from nnkit.autograd.modes import untraced
from nnkit.autograd.ops.creation import tensor
from nnkit.autograd.ops.logic import isfinite, where
from nnkit.autograd.tensor import Tensor
from nnkit.backends.cpu.locks import atomic
from nnkit.errors import ArgumentError
from nnkit.fields.scalars import Scalar
from nnkit.fields.tensors import Buffer, Field
from nnkit.graph.dtypes import working_dtype
from nnkit.visitors.copy import copy
from nnkit.visitors.freeze import freeze
from nnkit.visitors.snapshots import Snapshotted
from nnkit.visitors.training import train
from nnkit.visitors.visitor import Visitor
from nnkit.visitors.walk import is_absent, walk

T = TypeVar("T")


class EMA(Snapshotted, Generic[T]):
    """`.model` is a frozen copy of `model`, in eval mode, that each `update()` moves towards it.

    Floating fields are averaged in float32, or float64 if they are that; the rest is copied. An EMA
    is a tree, so it is saved and loaded as a model is. One that was made of an empty model, or was
    reset, starts from the values that its next update sees.
    """

    def __init__(self, model: T, decay: float = 0.999) -> None:
        self._source, self.decay = model, decay
        self.model = train(freeze(_Follow().apply(copy(model), model)), False)
        self._started = Buffer.of(False)
        self._started._write(tensor(not any(field.is_empty for _, field in walk(model))))

    @atomic()
    def update(self) -> None:
        """Sets each average to `decay * average + (1 - decay) * value`. Works under `nn.compile`.

        Raises `StructureError`, and changes nothing, if the model has gained or lost a field.
        """
        with untraced():
            _Follow().apply(self.model, self._source)
        _Blend(1 - self.decay, self._started).apply(self.model, self._source)
        self._started.assign(True)

    def _members(self) -> Iterable[tuple[str, object]]:
        return [("model", self.model), ("started", self._started)]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "decay":
            if not (isinstance(value, Real) and 0 <= float(value) <= 1):
                raise ArgumentError(f"expected a decay from 0 to 1, such as 0.999; got {value!r}")
            value = float(value)
        super().__setattr__(name, value)


class _Follow(Visitor):
    """Takes over what a compiled step cannot write: scalars, dtypes, devices and emptiness."""

    visits_absent = _snapshots_others = True

    def visit_tensor(self, name: str, average: Field, source: Field) -> Tensor | None:
        dtype = working_dtype(source.dtype) if source.is_floating else source.dtype
        if is_absent(source) or (source.is_empty and average.is_empty):
            return source.placeholder(dtype)
        if average.is_empty:
            return source.to(dtype)
        if (average.dtype, average.device) != (dtype, source.device):
            return average.to(dtype, source.device)
        return None

    def visit_scalar(self, name: str, value: Any, source: Any) -> Any:
        return None if Scalar.same(value, source) else source


class _Blend(Visitor):
    _snapshots_others = True

    def __init__(self, weight: float, started: Tensor) -> None:
        self.weight, self.started = weight, started

    def visit_tensor(self, name: str, average: Field, source: Field) -> Tensor:
        value = source.current(name)
        if not source.averages:
            return value.to(average.dtype)
        return _blended(average, value, self.weight, self.started.to(average.device))


@fused
def _blended(average: Tensor, source: Tensor, weight: float, started: Tensor) -> Tensor:
    value = cast(source, average.dtype)
    # A mask of infinities would turn into NaN.
    return where(started & isfinite(average), average + (value - average) * weight, value)
