"""Products with a quantized weight. The activations are quantized too, on the fly, to 8 bits."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from nnkit.core.composite import composite
from nnkit.core.conversion import cast
from nnkit.core.dispatch import custom_vjp, results_of
from nnkit.core.tape import TapeNode
from nnkit.core.views import reshape_unchecked
from nnkit.graph.dtypes import FLOAT32, as_dtype
from nnkit.graph.passes.products import QUANTIZED_MATMUL
from nnkit.graph.primitives import RUN
from nnkit.graph.sizes import fixed
from nnkit.ops.control_flow import target_for
from nnkit.ops.products import product
from nnkit.ops.quantization import dequantize, in_groups
from nnkit.ops.shapes import broadcast_to

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

_TINY = float(np.finfo(FLOAT32).tiny)


def quantized_product(x: Tensor, integers: Tensor, scales: Tensor, group: int | None) -> Tensor:
    """`x @ weight.T`, in the dtype of `x`. The gradient passes straight through the rounding."""
    width = x.shape[-1]

    def forward(x: Tensor) -> Tensor:
        return cast(_multiplied(cast(x, FLOAT32), integers, scales, group), x.dtype)

    def vjp(node: TapeNode, g: Tensor, wanted: Sequence[int]) -> list[Tensor]:
        return [product(g, cast(dequantize(integers, scales, width, group), g.dtype))]

    return custom_vjp("quantized_product", forward, vjp, [x], forward(x.detach()))


@composite(name="quantized_product")
def _multiplied(x: Tensor, integers: Tensor, scales: Tensor, group: int | None) -> Tensor:
    width, group = fixed((x.shape[-1], group))
    runs = in_groups(x, RUN)
    steps = runs.abs().max(-1, keepdims=True) * (1 / 127)
    levels = (runs * (1 / steps.clip(_TINY))).round()
    if not target_for(x).folds_products:
        rounded = (levels * steps).flatten(-2)[..., :width]
        return product(rounded, dequantize(integers, scales, width, group), transposed=True)
    if group not in (None, RUN):
        repeated = broadcast_to(scales[..., None], (*scales.shape, group // RUN))
        scales = repeated.flatten(1)[:, : runs.shape[-2]]
    rows, count = prod(x.shape[:-1]), runs.shape[-2]
    unsigned = reshape_unchecked(cast(levels + 128, as_dtype("uint8")), (rows, count * RUN))
    operands = unsigned, reshape_unchecked(steps, (rows, count)), integers, scales
    y = results_of(QUANTIZED_MATMUL, operands, {})
    return reshape_unchecked(y, (*x.shape[:-1], y.shape[1]))
