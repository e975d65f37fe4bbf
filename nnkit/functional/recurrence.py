"""Recurrent cells, and one layer of them in one direction.

A cell takes the projections of the input and of the hidden state, and then the states. It gives
the next states, the hidden one first, and works element by element.
"""

from collections.abc import Sequence

from nnkit.autograd.conversion import cast, widen
from nnkit.autograd.dispatch import check
from nnkit.autograd.operands import TensorLike, as_floating, as_tensor, unify
from nnkit.autograd.ops.arithmetic import relu
from nnkit.autograd.ops.creation import arange, zeros
from nnkit.autograd.ops.logic import where
from nnkit.autograd.ops.products import product
from nnkit.autograd.recurrent import Cell, States, state_history
from nnkit.autograd.tensor import Tensor
from nnkit.errors import DTypeError, OutOfRangeError, ShapeError


def tanh_cell(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> States:
    return ((from_input + from_hidden).tanh(),)


def relu_cell(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> States:
    return (relu(from_input + from_hidden),)


def lstm_cell(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, memory: Tensor) -> States:
    admit, keep, candidate, emit = (from_input + from_hidden).split(sections=4, axis=-1)
    memory = keep.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def gru_cell(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> States:
    new, old = (x.split(sections=3, axis=-1) for x in (from_input, from_hidden))
    reset, keep = ((new[gate] + old[gate]).sigmoid() for gate in (0, 1))
    candidate = (new[2] + reset * old[2]).tanh()
    return (candidate + keep * (hidden - candidate),)


def recur(
    cell: Cell,
    x: TensorLike,
    state: Sequence[TensorLike],
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    weight_hr: Tensor | None = None,
    lengths: TensorLike | None = None,
    reverse: bool = False,
) -> tuple[Tensor, States]:
    """The hidden state after each step of `x`, which is `(time, batch, in)`; and the last states.

    Steps past a sample's length are skipped, and give zeros. The work is in float32 or wider.
    """
    x, weight_ih, *first = map(as_floating, unify(x, weight_ih, *state))
    if x.ndim != 3 or x.shape[2] != weight_ih.shape[1] or not len(x):
        raise ShapeError(
            f"expected at least one step of samples with {weight_ih.shape[1]} features, got "
            f"shape {x.shape}"
        )
    widths = [weight_hh.shape[1], weight_hh.shape[1] if weight_hr is None else weight_hr.shape[1]]
    for each, width in zip(first, widths, strict=False):
        if each.shape != (x.shape[1], width):
            raise ShapeError(f"expected a state of shape {(x.shape[1], width)}, got {each.shape}")

    dtype, steps = x.dtype, [widen(x)]
    if lengths is not None:
        active = _active(as_tensor(lengths, x), *x.shape[:2])
        steps = [where(active, steps[0], 0), active]  # padding may hold anything
    steps = [each.flip(0) for each in steps] if reverse else steps
    steps[0] = product(steps[0], widen(weight_ih), transposed=True)
    no_bias = zeros(len(weight_ih), steps[0].dtype, x.device)
    biases = [no_bias if bias is None else widen(bias) for bias in (bias_ih, bias_hh)]
    outputs, last = state_history(
        cell,
        steps,
        [widen(each) for each in first],
        widen(weight_hh),
        biases,
        None if weight_hr is None else widen(weight_hr),
    )
    outputs = outputs if lengths is None else where(steps[1], outputs, 0)
    outputs = outputs.flip(0) if reverse else outputs
    return cast(outputs, dtype), tuple(cast(each, dtype) for each in last)


def _active(lengths: Tensor, steps: int, batch: int) -> Tensor:
    if lengths.dtype.kind not in "iu":
        raise DTypeError(f"expected integer lengths, got {lengths.dtype}")
    if lengths.shape != (batch,):
        raise ShapeError(f"expected a length for each of {batch} samples, got {lengths.shape}")
    lengths = lengths.to("int64")
    check(
        ((lengths >= 0) & (lengths <= steps)).all(),
        lambda: OutOfRangeError(f"expected lengths from 0 to the {steps} steps of the input"),
    )
    return (arange(steps, device=lengths.device)[:, None] < lengths)[..., None]
