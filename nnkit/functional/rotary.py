"""Rotary position embeddings."""

from nnkit.autograd.tensor import Tensor
from nnkit.core.composite import composite
from nnkit.core.conversion import cast, widen
from nnkit.core.promotion import TensorLike, as_floating, as_tensor
from nnkit.errors import ShapeError
from nnkit.ops.joining import concatenate, stack


@composite
def rotary_embedding(
    x: TensorLike, cos: TensorLike, sin: TensorLike, interleaved: bool = False
) -> Tensor:
    """Turns each pair of features of `x`, which is `(..., 2 * n)`, by its own angle.

    `cos` and `sin` broadcast to `(..., n)`. Feature `i` pairs with `i + n`; if `interleaved`,
    neighbours pair up.
    """
    x = as_floating(x)
    wide = widen(x)
    cos, sin = as_tensor(cos, like=wide), as_tensor(sin, like=wide)
    if not cos.shape or cos.shape != sin.shape or x.shape[-1:] != (2 * cos.shape[-1],):
        raise ShapeError(
            f"expected an input whose last axis has two features for each angle, got shape "
            f"{x.shape} with cosines {cos.shape} and sines {sin.shape}"
        )
    n = cos.shape[-1]
    a, b = (wide[..., ::2], wide[..., 1::2]) if interleaved else (wide[..., :n], wide[..., n:])
    cos, sin = cos.broadcast_to(a.shape), sin.broadcast_to(a.shape)
    turned = [cast(a * cos - b * sin, x.dtype), cast(b * cos + a * sin, x.dtype)]
    return stack(turned, -1).reshape(x.shape) if interleaved else concatenate(turned, -1)
