"""Data parallel: the same state and gradients on every rank. One process is left as it is."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from nnkit.autograd.gradients import Gradients, dense
from nnkit.autograd.streams import RandomStream, derive_key
from nnkit.autograd.tensor import Tensor
from nnkit.core.conversion import widen
from nnkit.core.dispatch import apply
from nnkit.core.modes import modes, no_grad
from nnkit.core.promotion import TensorLike, as_floating, as_tensor
from nnkit.core.storage import Quantized
from nnkit.core.tape import Op
from nnkit.errors import DeviceError
from nnkit.fields.quantized import placed
from nnkit.fields.tensors import Field, Parameter
from nnkit.graph.primitives import Array, Kind, Primitive
from nnkit.ops.creation import arange, zeros_like
from nnkit.ops.joining import concatenate
from nnkit.ops.logic import where
from nnkit.ops.row_sparse import RowSparseGradient
from nnkit.train.world import world
from nnkit.visitors.members import Tree
from nnkit.visitors.visitor import Visitor
from nnkit.visitors.walk import is_absent, walk

T = TypeVar("T")

BUCKET_BYTES = 32 << 20


def broadcast(tree: T) -> T:
    """Gives every rank the fields that rank 0 has; the others' may be empty. Returns the tree.

    Each rank's random streams get a key of their own, made from rank 0's, so dropout masks differ.
    Raises `StructureError` if the ranks' trees differ.
    """
    ranks = world()
    if ranks.size == 1:
        return tree
    own = _Collect(ranks.rank == 0)
    own.apply(tree)
    values = ranks.share(own.values, "\n".join(["the broadcast of a tree", *own.outline]))
    return tree if ranks.rank == 0 else _Adopt(values, ranks.rank).apply(tree)


class _Collect(Visitor):
    visits_absent = True

    def __init__(self, gives_values: bool) -> None:
        self.gives_values = gives_values
        self.outline: list[str] = []
        self.values: dict[str, Any] = {}

    def visit_tensor(self, name: str, tensor: Field) -> None:
        scheme = f" as {tensor.scheme}" if tensor.scheme else ""
        self.outline.append(f"{name!r}, {tensor.dtype}{list(tensor.shape)}{scheme}")
        if self.gives_values and type(tensor._data) is Quantized:
            self.values[name] = placed(tensor._data, "cpu")._data
        elif self.gives_values and not is_absent(tensor):
            self.values[name] = tensor.current(name).numpy()

    def visit_scalar(self, name: str, value: Any) -> None:
        self.outline.append(repr(name))
        self.values[name] = value

    def visit_stream(self, name: str, stream: RandomStream) -> None:
        stream.ensure_started()
        self.visit_scalar(name, stream.tolist())


class _Adopt(Visitor):
    visits_absent = True

    def __init__(self, values: dict[str, Any], rank: int) -> None:
        self.values, self.rank = values, rank

    def visit_tensor(self, name: str, tensor: Field) -> TensorLike:
        if name not in self.values:
            return tensor.placeholder()
        value = self.values.pop(name)
        return placed(value, tensor.device) if type(value) is Quantized else value

    def visit_scalar(self, name: str, value: Any) -> Any:
        return self.values[name]

    def visit_stream(self, name: str, stream: RandomStream) -> TensorLike:
        key, counter = self.values[name]
        return np.array([derive_key(key, f"rank {self.rank}"), counter], np.uint64)


@no_grad()
def average_gradients(grads: Gradients, model: Tree, samples: TensorLike) -> Gradients:
    """The mean of every rank's gradients for `model`, weighted by its `samples`. It compiles.

    `samples` is what the loss is a mean over, such as tokens. If no rank has any, the mean is 0.
    The result is float32 or wider. A gradient that only some ranks have counts as zero on the
    others; a compiled function raises `StructureError` instead.
    """
    if world().size == 1:
        return grads
    named = list(walk(model, of=Parameter))
    stored = [grads.stored(x) if x in grads else None for _, x in named]
    # For each parameter: whether it has a gradient, and whether that is dense.
    kinds = np.array([(x is not None, isinstance(x, Tensor)) for x in stored], np.int64)
    if modes.trace is None:  # tracing is no time to wait for others, who may not be tracing
        kinds = world().sum(kinds, "the list of gradients")
    parts, chosen = [], []
    for (name, parameter), gradient, (is_used, is_dense) in zip(named, stored, kinds, strict=True):
        if is_used:
            chosen.append((parameter, is_dense))
            parts.append((name, zeros_like(parameter) if gradient is None else dense(gradient)))
            if not is_dense:
                parts.append((f"the rows of {name}", _touched(parameter, gradient)))
    means, averaged = iter(_weighted_means(parts, samples, "the gradients")), Gradients()
    for parameter, is_dense in chosen:
        mean = next(means)
        if is_dense:
            averaged[parameter] = mean
        else:  # it stays sparse, for `touched_rows_only`
            rows = where(next(means) > 0, arange(mean.shape[0], device=mean.device), -1)
            averaged[parameter] = RowSparseGradient(rows, mean, mean.shape[0])
    return averaged


@no_grad()
def average_value(value: TensorLike, samples: TensorLike) -> Tensor:
    """The mean of every rank's `value`, such as a loss, weighted by its `samples`. It compiles."""
    own = widen(as_floating(value)).detach()
    return own if world().size == 1 else _weighted_means([("value", own)], samples, "a value")[0]


def _touched(table: Tensor, gradient: Any) -> Tensor:
    if gradient is None:
        return zeros_like(table[:, 0])
    marks = (gradient.indices >= 0).to("float32")[:, None]
    return RowSparseGradient(gradient.indices, marks, table.shape[0]).dense()[:, 0]


def _weighted_means(
    parts: Sequence[tuple[str, Tensor]], samples: TensorLike, what: str
) -> list[Tensor]:
    means: list[Tensor] = []
    previous: list[Tensor] = []
    for bucket in _buckets([(name, widen(part)) for name, part in parts]):
        like = bucket[0][1]
        weight = as_tensor(samples).to(like.dtype, like.device).reshape(1)
        flat = concatenate([*(part.reshape(part.size) * weight for _, part in bucket), weight])
        purpose = "\n".join([f"the average of {what}", *(repr(name) for name, _ in bucket)])
        previous = [x for x in previous if x.device == flat.device]
        total, start = apply(_sum, flat, *previous, purpose=purpose), 0
        previous, count = [total], where(total[-1] == 0, 1, total[-1])
        for _, part in bucket:
            means.append((total[start : start + part.size] / count).reshape(part.shape))
            start += part.size
    return means


def _buckets(parts: Sequence[tuple[str, Tensor]]) -> Iterator[list[tuple[str, Tensor]]]:
    """Runs of tensors that have one dtype and device, and fit into a bucket unless alone."""
    bucket: list[tuple[str, Tensor]] = []
    filled, kind = 0, None
    for name, part in parts:
        size = part.size * part.dtype.itemsize
        if bucket and (filled + size > BUCKET_BYTES or kind != (part.dtype, part.device)):
            yield bucket
            bucket, filled = [], 0
        bucket.append((name, part))
        filled, kind = filled + size, (part.dtype, part.device)
    if bucket:
        yield bucket


def _all_reduce(xp: Any, flat: Array, *previous: Array, purpose: str) -> Array:
    """`previous` only holds a plan to the same order of buckets on every rank."""
    if isinstance(flat, np.ndarray):
        return world().sum(flat, purpose)
    return sum_on_gpu(xp, flat, purpose)


# It has no kernel, so a compiled step pauses to run it.
_sum = Op(
    Primitive(
        "all_reduce", Kind.OPAQUE, _all_reduce, lambda x, *_, **__: (x.shape, x.dtype), __name__
    )
)


def sum_on_gpu(cupy: Any, array: Array, purpose: str) -> Array:
    """`array` is flat, contiguous, float32 or float64, and on the current device."""
    nccl, communicator = _communicator(array.device.id)
    world().meet(f"{purpose}\n{array.dtype}{list(array.shape)} on a GPU")
    total, stream = cupy.empty_like(array), cupy.cuda.get_current_stream()
    dtype = nccl.NCCL_FLOAT32 if array.dtype.itemsize == 4 else nccl.NCCL_FLOAT64
    communicator.allReduce(
        array.data.ptr, total.data.ptr, array.size, dtype, nccl.NCCL_SUM, stream.ptr
    )
    return total


@cache
def _communicator(device: int) -> tuple[Any, Any]:
    """A communicator belongs to the device that is current when it is made."""
    from cupy.cuda import nccl

    if not nccl.available:
        raise DeviceError(
            f"averaging gradients on cuda:{device} needs NCCL, which CuPy cannot load; install "
            "nvidia-nccl-cu13 (or nvidia-nccl-cu12, for CUDA 12)"
        )
    ranks = world()
    name = ranks.share(nccl.get_unique_id() if ranks.rank == 0 else None, "the start of NCCL")
    return nccl, nccl.NcclCommunicator(ranks.size, name, ranks.rank)
