"""Runs a function once on stand-ins, and keeps what it did."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnkit.autograd.proxies import is_mirrored, proxy
from nnkit.autograd.tensor import Tensor
from nnkit.backends.plans import CPU_TARGET
from nnkit.core.modes import tracing
from nnkit.core.storage import TensorBase
from nnkit.core.tape import TapeNode
from nnkit.core.tracing import Trace
from nnkit.errors import CompileError
from nnkit.graph.dtypes import as_dtype, is_supported
from nnkit.graph.ir import INPUT, Graph, Node
from nnkit.graph.passes.decompose import decompose
from nnkit.graph.passes.simplify import simplify
from nnkit.graph.primitives import Array
from nnkit.graph.sizes import Symbols, spelled
from nnkit.jit.structure import (
    ARRAY,
    INTERIOR,
    LEAF,
    NUMBER,
    TENSOR,
    Call,
    Static,
    Structure,
    flatten,
    parts,
    unflatten,
)
from nnkit.ops.creation import tensor

_FROM_OUTSIDE = (
    "gradients cannot flow out of a compiled function into the history of its argument; compute "
    "that argument inside the function too, or pass it with .detach()"
)


class Recording(NamedTuple):
    """`result` is the structure of what the function returned. Its new leaves are the graph's first
    outputs, or, where `captured` has one, tensors from outside whose identity matters."""

    trace: Trace
    graph: Graph
    takes_array: dict[int, bool]  # by position among the leaves; the other inputs are tensors
    result: Structure
    captured: list[TensorBase | None]
    overwritten: list[int]  # the arrays among the leaves whose new values are the last outputs
    numbers: list[Any]  # the symbols in the result

    def signature(self, is_fixed: bool = False) -> object:
        """Equal for two traces that do the same: for all sizes, or just for those of this call."""
        fields = [id(field) for field in self.trace.fields.values()]
        captured, graph, numbers = [id(x) for x in self.captured], self.graph, self.numbers
        if is_fixed:
            with self.trace.symbols.at(self.trace.symbols.inputs()).active() as symbols:
                symbols.fix_inputs()
                graph, numbers = graph.with_sizes(symbols.adopt), symbols.evaluated(numbers)
                graph = simplify(decompose(graph, CPU_TARGET))  # a size of 1 leaves idle ops
        return (
            graph,
            fields,
            _outline(self.result),
            spelled(numbers),
            captured,
            self.overwritten,
        )


def _outline(result: Structure) -> list[object]:
    """A structure without its sizes and symbols."""
    return [
        (part[0], *part[2:]) if part[0] in (ARRAY, TENSOR, NUMBER) else part
        for _, part in parts(result, "")
    ]


def record(
    function: Callable[..., Any], call: Call, symbols: Symbols, is_symbolic: bool
) -> Recording:
    """Unless it `is_symbolic`, the function gets real numbers, and the trace serves only those."""
    general = call.generalized(symbols.input)
    if not is_symbolic:
        symbols.fix_inputs()
    with symbols.active():
        return _record(function, general if is_symbolic else call, Trace(symbols, proxy=proxy))


def _record(function: Callable[..., Any], call: Call, trace: Trace) -> Recording:
    def stand_in(part: Structure) -> TensorBase | None:
        if part[0] not in (ARRAY, TENSOR):
            return None
        if not is_supported(part[2]):
            raise CompileError(
                f"a compiled function takes arrays of bools, integers and floats; got {part[2]}: "
                "convert it to numbers outside the function"
            )
        node = trace.argument(Node(INPUT, shape=part[1], dtype=as_dtype(part[2])))
        if part[0] == ARRAY:
            return proxy(node, part[3])
        trace.placed(node, part[3])
        source = TapeNode(obstacle=_FROM_OUTSIDE) if part[4] == INTERIOR else None
        argument = Tensor.wrap(node, source)
        argument._tracked |= part[4] == LEAF
        return argument

    leaves: list[Any] = []
    arguments, options = call.arguments(leaves, stand_in)
    takes_array = {n: x.is_weak for n, x in enumerate(leaves) if isinstance(x, TensorBase)}
    arrays = {n: (leaves[n], leaves[n]._data) for n in takes_array if takes_array[n]}
    given = _contents(*arguments, options)
    with tracing(trace):
        returned = function(*arguments, **options)
        if _contents(*arguments, options) != given:
            raise CompileError(
                "the function changes a list, dict or object among its arguments, but it is given "
                "copies, and later calls run no Python; return the new values instead"
            )
        result, values = _flatten_result(returned, leaves)
        captured = [x if x._tracked and type(x._data) is not Node else None for x in values]
        outputs = [trace.read(x) for x, kept in zip(values, captured, strict=True) if kept is None]
    changed = {n: array._data for n, (array, node) in arrays.items() if array._data is not node}
    graph = trace.graph([*outputs, *changed.values()])
    numbers = [x[1].value for _, x in parts(result, "") if x[0] == NUMBER]
    return Recording(trace, graph, takes_array, result, captured, list(changed), numbers)


def _contents(*values: object) -> tuple[Structure, list[Static]]:
    leaves: list[Any] = []
    return flatten(values, leaves), [Static(leaf) for leaf in leaves]


def _flatten_result(returned: object, given: list[Any]) -> tuple[Structure, list[TensorBase]]:
    """An argument comes back as itself if it is a container or has a gradient, else as a copy."""
    leaves = [object() if isinstance(x, TensorBase) and not x._tracked else x for x in given]
    result = flatten(returned, leaves)
    for path, part in parts(result, "the result"):
        if part[0] == ARRAY and not is_mirrored(part[3]):
            raise CompileError(
                f"{path} is a {part[3].__name__}, which a compiled function cannot return; "
                "return nn.tensor(x) instead of x"
            )
    new = [x for x in leaves[len(given) :] if isinstance(x, TensorBase | np.ndarray)]
    return result, [x if isinstance(x, TensorBase) else tensor(x) for x in new]


def rebuilt(part: Structure, array: Array) -> Any:
    """An `ARRAY` among the results, as the array or the number that it was."""
    kind = part[3]
    return array if kind is np.ndarray else kind(array[()])


def require_writable(leaves: Sequence[Any], positions: Sequence[int]) -> None:
    """Before a run that changes these arguments. Its trace took each as contiguous and apart."""
    for position in positions:
        array, others = leaves[position], (*leaves[:position], *leaves[position + 1 :])
        if not (array.flags.writeable and array.flags.c_contiguous) or any(
            type(other) is np.ndarray and np.may_share_memory(array, other) for other in others
        ):
            raise CompileError(
                "the function changes an array in place, which must then be contiguous, writable "
                "and apart from the other arguments; write x = x / 2 instead of x /= 2"
            )


def run_uncompiled(function: Callable[..., Any], call: Call, leaves: list[Any]) -> Any:
    """For a call that gets no plan. Its arrays have the methods that they have in a trace."""
    given = iter(leaves)

    def stand_in(part: Structure) -> Any:
        leaf = next(given)
        return proxy(tensor(leaf)._data, part[3]) if part[0] == ARRAY else leaf

    made: list[Any] = []
    arguments, options = call.arguments(made, stand_in)
    arrays = {n: x._data for n, x in enumerate(made) if isinstance(x, TensorBase) and x.is_weak}
    returned = function(*arguments, **options)
    for position, before in arrays.items():
        if made[position]._data is not before:
            require_writable(leaves, [position])
            leaves[position][...] = made[position]._data
    results: list[Any] = []
    structure = flatten(returned, results)
    values = iter(results)

    def real(part: Structure) -> Any:
        value = next(values)
        is_proxy = part[0] == ARRAY and isinstance(value, TensorBase)
        return rebuilt(part, np.array(value._data)) if is_proxy else value

    return unflatten(structure, [], real)
