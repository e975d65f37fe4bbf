"""`jvp`: forward-mode derivatives, by transposing the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

from nnkit.autograd.tensor import Tensor
from nnkit.autograd.transforms import trees
from nnkit.autograd.transforms.tapes import Reach, pull_back
from nnkit.core.conversion import cast, snapshot
from nnkit.core.modes import Watcher, modes, set_grad_enabled, watched_by
from nnkit.core.promotion import as_tensor
from nnkit.core.tape import TapeNode, source_of
from nnkit.core.views import reshape_unchecked
from nnkit.errors import DTypeError, GradientError, ShapeError
from nnkit.ops.creation import full_like, zeros_like

_PROBE = 2.0**-10  # any value serves, but zero would hide a gradient rule that reads it


class _Passes(Watcher):
    """Under any watcher, a compiled function runs op by op, and so leaves a tape."""

    saw_backward = saw_graph = False

    def differentiated(self, node: TapeNode, upstream: Tensor, gradients: Sequence[Tensor]) -> None:
        self.saw_backward = True
        self.saw_graph |= any(x._tracked for x in gradients)


def jvp(fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`fn(*primals)`, and its derivative in the direction of `tangents`.

    The two are tuples of floating tensors, or of containers of them, in the same shapes.
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise DTypeError("expected tuples of primals and tangents, as in nn.jvp(fn, (x,), (v,))")
    points = trees.leaves(primals)
    directions = [*map(_direction, trees.matching(tangents, primals, "the tangents"), points)]
    was_enabled, since = modes.grad_enabled, TapeNode().time
    with set_grad_enabled(True):
        inputs = [_followed(x, was_enabled) for x in points]
        with watched_by(*modes.watchers, passes := _Passes()):
            returned = fn(*trees.filled(primals, inputs))
        outputs = trees.leaves(returned)
        is_cut = passes.saw_backward and not passes.saw_graph
        if is_cut and any(y.is_floating and not y._tracked for y in outputs):
            raise GradientError(
                "expected results that can be differentiated, but fn takes a gradient and returns "
                "a constant; write nn.grad(y, x, create_graph=True)"
            )
        # The backward pass is linear in these, so its gradient for them is the forward derivative.
        probes = [
            Tensor.wrap(full_like(y, _PROBE if y.is_floating else 0)._data, TapeNode())
            for y in outputs
        ]
        gradients = pull_back(outputs, probes, [*map(source_of, inputs)], since)
    pairs = [(g, v) for g, v in zip(gradients, directions, strict=True) if g is not None]
    found = pull_back(
        [g for g, _ in pairs], [v for _, v in pairs], [*map(source_of, probes)], since
    )
    slopes = [zeros_like(y) if x is None else x for x, y in zip(found, outputs, strict=True)]

    def kept(x: Tensor) -> Tensor:
        """With a tape only if that leads outside."""
        reach = Reach.of(x, since)
        return x if was_enabled and (reach.edges or reach.obstacle) else x.detach()

    return trees.filled(returned, map(kept, outputs)), trees.filled(returned, map(kept, slopes))


def _direction(given: Any, point: Tensor) -> Tensor:
    if not point.is_floating:
        raise DTypeError(f"expected floating primals, got {point.dtype}; let fn capture the others")
    direction = cast(snapshot(as_tensor(given, point)), point.dtype)
    if direction.shape != point.shape:
        raise ShapeError(f"expected a tangent of shape {point.shape}, got {direction.shape}")
    return direction


def _followed(x: Tensor, passes_on: bool) -> Tensor:
    """With a tape node of its own, so that no other use of `x` counts."""
    if x._tracked and passes_on:
        return reshape_unchecked(x, x.shape)
    return Tensor.wrap(x._data, TapeNode())
