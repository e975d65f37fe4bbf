"""Connectionist temporal classification (Graves et al., 2006), by the forward algorithm.

An alignment walks through the *states* of a target: its labels, with a blank around each. At each
step it stays, moves on, or skips a blank between two labels that differ.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

from numpy.typing import NDArray

from nnkit.autograd.tensor import Tensor
from nnkit.core.cache import LARGE_WINDOWED
from nnkit.core.composite import composite, gradients_of
from nnkit.core.conversion import cast, move, widen
from nnkit.core.dispatch import check, custom_vjp
from nnkit.core.modes import modes
from nnkit.core.promotion import TensorLike, as_tensor
from nnkit.core.tape import TapeNode
from nnkit.core.views import broadcast_unchecked
from nnkit.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from nnkit.functional.losses import Reduction, reduce_losses
from nnkit.graph.dtypes import INT64
from nnkit.graph.sizes import minimum
from nnkit.ops.arithmetic import maximum
from nnkit.ops.control_flow import scan
from nnkit.ops.creation import arange, zeros_like
from nnkit.ops.gathering import take_checked
from nnkit.ops.joining import pad
from nnkit.ops.logic import where

_NEVER = -1e30  # stands in for the logarithm of 0, whose differences would be NaN


def ctc_loss(
    log_probs: TensorLike,
    targets: TensorLike,
    input_lengths: TensorLike,
    target_lengths: TensorLike,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The negative log-probability of each target, summed over its alignments with the input.

    `log_probs` is `(time, batch, classes)`, or `(time, classes)` for one sample. The `targets` are
    padded to `(batch, longest)`, or laid end to end; what lies past a length is not read. `"mean"`
    first divides each loss by its target's length. A target that no alignment gives has an infinite
    loss or, with `zero_infinity`, a loss and a gradient of 0. Raises `OutOfRangeError` for a length
    that does not fit, and for a label that is the blank or no class.
    """
    scores = widen(as_tensor(log_probs))
    if scores.ndim not in (2, 3) or scores.shape[0] < 1:
        raise ShapeError(
            f"expected log_probs of shape (time, batch, classes) with at least one step, got "
            f"{scores.shape}"
        )
    if not 0 <= blank < scores.shape[-1]:
        raise ArgumentError(f"expected a blank among the {scores.shape[-1]} classes, got {blank}")
    is_batched, scores = scores.ndim == 3, scores if scores.ndim == 3 else scores[:, None]
    given = {"targets": targets, "input_lengths": input_lengths, "target_lengths": target_lengths}
    labels, steps, counts = (_integers(name, x, scores) for name, x in given.items())
    if not is_batched:
        labels, steps, counts = (x.flatten() for x in (labels, steps, counts))
    labels = _padded(labels if is_batched else labels[None], steps, counts, scores.shape)
    emissions, skips = _lattice(scores, labels, steps, counts, blank)
    losses = _losses(_forward_variables(emissions, skips), steps, counts, zero_infinity)
    if reduction == "mean":
        losses = losses / counts.clip(1)
    return reduce_losses(losses if is_batched else losses[0], reduction)


def _integers(name: str, value: TensorLike, like: Tensor) -> Tensor:
    x = move(as_tensor(value, like), like.device)  # PyTorch's lengths stay on the host
    if x.dtype.kind not in "iu" and x.size:
        raise DTypeError(f'expected integers as {name}, got {x.dtype}; use .astype("int64")')
    return cast(x, INT64)


def _require_lengths(name: str, lengths: Tensor, most: int) -> None:
    def failure(values: NDArray[Any]) -> OutOfRangeError:
        wrong = values[(values < 0) | (values > most)][0]
        return OutOfRangeError(f"expected {name} from 0 to {most}, got {wrong}")

    check(((lengths >= 0) & (lengths <= most)).all(), failure, lengths)


def _padded(labels: Tensor, steps: Tensor, counts: Tensor, shape: Sequence[int]) -> Tensor:
    """Checks the lengths, and gives a row of labels for each sample."""
    time, batch, _ = shape
    if (
        steps.shape != (batch,)
        or counts.shape != (batch,)
        or not (labels.ndim == 1 or (labels.ndim == 2 and labels.shape[0] == batch))
    ):
        raise ShapeError(
            f"for log_probs of shape {shape}, with time first, expected targets and lengths of "
            f"{batch} samples; got shapes {labels.shape}, {steps.shape} and {counts.shape}"
        )
    _require_lengths("input_lengths", steps, time)
    _require_lengths("target_lengths", counts, total := labels.shape[-1])
    if labels.ndim == 2:
        return labels
    check(
        counts.sum() == total,
        lambda x: ShapeError(f"expected target_lengths that add up to {total}, got {x.sum()}"),
        counts,
    )
    # A trace cannot read the longest, but a target that outlasts the input has no alignment.
    width = minimum(total, time + 1) if modes.trace else max(counts.tolist(), default=0)
    positions = (counts.cumsum(0) - counts)[:, None] + arange(width, device=labels.device)
    return take_checked(labels[None], where(positions < total, positions, 0), 1)


@composite(threshold=LARGE_WINDOWED)
def _states(labels: Tensor, counts: Tensor, classes: int, blank: int) -> list[Tensor]:
    """The class of each state, and whether an alignment can skip to it."""

    def failure(values: NDArray[Any], mask: NDArray[Any]) -> OutOfRangeError:
        return OutOfRangeError(
            f"expected labels from 0 to {classes - 1} other than the blank {blank}, "
            f"got {values[mask][0]}"
        )

    counted = arange(labels.shape[1], device=labels.device) < counts[:, None]
    wrong = counted & ((labels < 0) | (labels >= classes) | (labels == blank))
    check(~wrong.any(), failure, labels, wrong)
    pairs = pad(where(counted, labels, blank)[..., None], [(0, 0), (1, 1), (1, 0)], value=blank)
    states = pairs.flatten(1)[:, :-1]
    return [states[:, 2:], states[:, 2:] != states[:, :-2]]


def _lattice(
    scores: Tensor, labels: Tensor, steps: Tensor, counts: Tensor, blank: int
) -> tuple[Tensor, Tensor]:
    """The log-probability of each state at each step, and that of being allowed to skip to it."""
    states, may_skip = _states(labels, counts, scores.shape[2], blank)
    emissions = _emissions(scores, states, steps)
    skips = where(may_skip, zeros_like(emissions[0]), _NEVER)
    return emissions, broadcast_unchecked(skips, emissions.shape)


@composite
def _emissions(scores: Tensor, states: Tensor, steps: Tensor) -> Tensor:
    is_read = (arange(scores.shape[0], device=steps.device)[:, None] < steps)[..., None]
    return take_checked(where(is_read, maximum(scores, _NEVER), 0), states[None], 2)


@composite
def _losses(history: Tensor, steps: Tensor, counts: Tensor, zero_infinity: bool) -> Tensor:
    """An alignment ends on the last label, or on the blank after it."""
    last = take_checked(history, steps[None, :, None], 0)[0]
    states = arange(last.shape[1], device=last.device) - 2 * counts[:, None]
    losses = -where((states == 0) | (states == -1), last, _NEVER).logsumexp(1)
    is_impossible = losses > -_NEVER / 2
    if zero_infinity:
        return where(is_impossible, 0, losses)
    return losses * cast(where(is_impossible, inf, 1.0), losses.dtype)  # nor has it a gradient


def _forward_variables(emissions: Tensor, skips: Tensor) -> Tensor:
    """The log-probability of being in each state, before the first step and after each."""

    def vjp(node: TapeNode, g: Tensor, wanted: Sequence[int]) -> Sequence[Tensor]:
        emissions, skips = node.all_operands()
        if modes.grad_enabled:
            return gradients_of(_scanned, wanted, g, emissions, skips)
        return [_backward(g.detach(), g.wrap(node.result), skips)]

    return custom_vjp("ctc", None, vjp, [emissions, skips], _forward(emissions.detach(), skips))


def _scanned(emissions: Tensor, skips: Tensor) -> Tensor:
    is_first = arange(skips.shape[2], device=skips.device) == 0
    return scan(_step, [where(is_first, zeros_like(skips[0]), _NEVER)], [emissions, skips], [])[0]


_forward = composite(_scanned, name="ctc", threshold=LARGE_WINDOWED)


@composite(name="ctc_gradient", threshold=LARGE_WINDOWED)
def _backward(g: Tensor, history: Tensor, skips: Tensor) -> Tensor:
    return scan(_step_gradient, [g[-1]], [g[:-1], history[:-1], skips], [], reverse=True)[0][1:]


def _arrivals(earlier: Tensor, skips: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The likeliest way into each state, and the odds of staying, moving on and skipping."""
    padded = pad(earlier, [(0, 0), (2, 0)], value=_NEVER)
    ways = earlier, padded[:, 1:-1], padded[:, :-2] + skips
    best = maximum(maximum(ways[0], ways[1]), ways[2]).detach()
    return best, [(x - best).exp() for x in ways]


@composite(name="ctc_step")
def _step(earlier: Tensor, emissions: Tensor, skips: Tensor) -> list[Tensor]:
    best, (stay, move_on, skip) = _arrivals(earlier, skips)
    return [(stay + move_on + skip).log() + best + emissions]


@composite(name="ctc_step_gradient")
def _step_gradient(later: Tensor, own: Tensor, earlier: Tensor, skips: Tensor) -> list[Tensor]:
    """Each state hands its gradient back along the ways into it, in proportion to their odds."""
    _, (stay, move_on, skip) = _arrivals(earlier, skips)
    share = later / (stay + move_on + skip)
    moved, skipped = (pad(share * x, [(0, 0), (0, 2)]) for x in (move_on, skip))
    return [own + share * stay + moved[:, 1:-1] + skipped[:, 2:]]
