"""Makes the storage of quantized fields. It travels in a tensor, which a field's `_write` takes."""

from dataclasses import replace

from nnkit.autograd.tensor import Tensor
from nnkit.backends.devices import device_named, device_of
from nnkit.checkpoint.blocks import from_device
from nnkit.checkpoint.scaled import Scaled, quantize_whole
from nnkit.core import edits
from nnkit.core.promotion import narrow
from nnkit.core.schemes import Scheme
from nnkit.core.storage import Quantized
from nnkit.graph.dtypes import DType, promote
from nnkit.ops.quantization import LARGEST, dequantize, parts_of


def in_scheme(value: Tensor, scheme: Scheme | None, name: str) -> Tensor:
    """`value` quantized so or, with None, as floats. It keeps its dtype, device and emptiness."""
    data = value._data
    if value.is_empty:
        return Tensor.wrap(data._replace(scheme=scheme))
    if scheme is None:
        return value.detach()
    edits.forbid_while_tracing("a quantized field")
    if value.scheme == scheme:
        return Tensor.wrap(data)
    floats = as_scaled(data, name) if value.scheme else from_device(data, name)
    integers, scales = quantize_whole(floats, scheme, name)
    return placed(Quantized(integers, scales, scheme, value.shape, value.dtype), value.device)


def retyped(data: Quantized, dtype: DType, name: str) -> Quantized:
    """The same integers and scales, read as `dtype`. Raises if a value would overflow that."""
    if promote(dtype, data.dtype) != dtype:
        integers, scales = parts_of(Tensor.wrap(data))
        if float(scales.abs().max()) * 2 ** (data.scheme.bits - 1) > LARGEST[dtype.name]:
            narrow(dequantize(integers, scales, data.shape[1], data.scheme.group), dtype, name)
    return replace(data, dtype=dtype)


def placed(data: Quantized, device: str | None) -> Tensor:
    if device not in (None, data.device):
        source, target = device_of(data.integers), device_named(device)
        integers, scales = (target.upload(source.download(x)) for x in (data.integers, data.scales))
        data = replace(data, integers=integers, scales=scales)
    return Tensor.wrap(data)


def as_scaled(data: Quantized, name: str) -> Scaled:
    """As a checkpoint takes it."""
    parts = from_device(data.integers, name), from_device(data.scales, name)
    return Scaled.of(*parts, data.scheme, data.shape[1])
