"""Batching: runs a graph that was traced for one example on many at once.

A value that differs between examples has them along a new first axis. There is a rule for each kind
of primitive; an opaque one that has none of its own takes any leading axes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from nnkit.backends.plans import CPU_TARGET
from nnkit.core.conversion import cast, move, widen
from nnkit.core.dispatch import apply, check, create, results_of
from nnkit.core.modes import modes
from nnkit.core.regions import check_each
from nnkit.core.storage import TensorBase
from nnkit.core.tape import Op
from nnkit.core.views import broadcast_unchecked, reshape_unchecked
from nnkit.graph import primitives as p
from nnkit.graph.ir import CALLBACK, CHECK, CONSTANT, RESULT, SCAN, Node, postorder
from nnkit.graph.passes.decompose import decompose
from nnkit.graph.passes.products import QUANTIZED_MATMUL
from nnkit.graph.primitives import Kind, Primitive
from nnkit.graph.sizes import identical, same_shape
from nnkit.ops.control_flow import body_of
from nnkit.ops.creation import arange, zeros
from nnkit.ops.logic import where
from nnkit.ops.products import product, stacked_product
from nnkit.ops.shapes import moveaxis

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

_op, _ELEMENTWISE = cache(Op), Kind.ELEMENTWISE


@dataclass(slots=True)
class Value:
    tensor: Any  # or, for a node with several results, a list of tensors or of values
    is_batched: bool = False


_is_batched = attrgetter("is_batched")


def _run(primitive: Primitive, *operands: Tensor, **params: Any) -> Tensor:
    return apply(_op(primitive), *operands, **params)


def _merged(x: Tensor, axis: int = 0) -> Tensor:
    """With this axis and the next as one."""
    shape = x.shape
    return reshape_unchecked(x, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))


class Batcher:
    """Computes nodes on demand, from the `values` of the inputs. It records no gradients."""

    def __init__(self, size: int, values: Mapping[Node, Value], failures: Sequence[Any]) -> None:
        self.size, self.values, self._failures = size, dict(values), failures

    def value(self, node: Node) -> Value:
        known = self.values
        for each in postorder(node, known):
            if each.kind is _ELEMENTWISE:  # as most are
                known[each] = self._elementwise(each)
            else:
                known[each] = self._computed(each, [*map(known.__getitem__, each.operands)])
        return known[node]

    def _elementwise(self, node: Node) -> Value:
        ndim, tensors, is_batched = len(node.shape), [], False
        for operand in node.operands:
            x = self.values[operand]
            is_batched |= x.is_batched
            is_short = x.is_batched and len(operand.shape) < ndim
            tensors.append(self._aligned(x, ndim) if is_short else x.tensor)
        return Value(apply(_op(node.primitive), *tensors, **node.params), is_batched)

    def batched(self, node: Node) -> Tensor:
        return self._lifted(self.value(node))

    def _lifted(self, value: Value) -> Tensor:
        x: Tensor = value.tensor
        return x if value.is_batched else broadcast_unchecked(x, (self.size, *x.shape))

    def _computed(self, node: Node, operands: list[Value]) -> Value:
        primitive, is_batched = node.primitive, any(map(_is_batched, operands))
        if primitive is RESULT:
            result = operands[0].tensor[node.params["index"]]
            return result if type(result) is Value else Value(result, is_batched)
        if primitive is CHECK:
            condition, *evidence = (self._lifted(x) if is_batched else x.tensor for x in operands)
            failure = self._failures[node.params["number"]]
            (check_each if is_batched else check)(condition, failure, *evidence)
            return Value(None)
        if not is_batched:
            return Value(self._as_it_is(node, [x.tensor for x in operands], node.params))
        shape = self.size, *node.shape
        if node.kind is Kind.OPAQUE and not node.results and identical(self.size * node.size, 0):
            return Value(zeros(shape, node.dtype, node.device), True)
        rule = _RULES.get(primitive) or _RULES[node.kind]
        result = rule(self, node, *operands)
        if node.results:
            return Value(result, True)
        own = result._data.shape
        if own != shape if modes.trace is None else not same_shape(own, shape):
            result = reshape_unchecked(result, shape)
        if primitive is p.reshape and node.device != node.operands[0].device:
            result = move(result, node.device)
        return Value(result, True)

    def _as_it_is(self, node: Node, tensors: Sequence[Tensor], params: dict[str, Any]) -> Any:
        if node.primitive is CONSTANT:
            return move(TensorBase.wrap(params["value"]), node.device)
        if node.primitive is CALLBACK:
            return self._called_back(node, tensors, params)
        if node.results:
            return results_of(node.primitive, tensors, params)
        if node.primitive is p.matmul:
            return stacked_product(tensors[0], tensors[1], params["transposed"], node.dtype)
        if not tensors:
            return create(node.primitive, node.device, **params)
        result = _run(node.primitive, *tensors, **params)
        return (
            move(result, node.device) if node.primitive is p.reshape else result
        )  # as it is traced

    def _called_back(self, node: Node, tensors: Sequence[Tensor], params: dict[str, Any]) -> Any:
        if trace := modes.trace:
            call = trace.add_on(node.device, CALLBACK, *map(trace.read, tensors), **params)
            return [TensorBase.wrap(trace.add(RESULT, call, index=n)) for n in range(2)]
        results = [np.empty(*each) for each in CALLBACK.infer(*tensors, **params)]
        self._failures[params["number"]].compute(*results, *(x._host() for x in tensors))
        return [move(TensorBase.wrap(x), node.device) for x in results]

    def total(self, end: Node) -> Tensor:
        """The sum over the examples. It moves back through linear ops, into products and scatters,
        so that the gradient of a shared weight is never made for each example."""
        totals: dict[Node, Tensor] = {}
        pending = [end]
        while pending:
            node = pending.pop()
            if node in totals:
                continue
            if node in self.values or not _is_linear(node):
                totals[node] = self._summed(node)
            elif missing := [x for x in node.operands if x not in totals]:
                pending += node, *missing
            else:
                totals[node] = self._as_it_is(
                    node, [*map(totals.__getitem__, node.operands)], node.params
                )
        return totals[end]

    def _summed(self, node: Node) -> Tensor:
        operands, params = node.operands, node.params
        if node not in self.values and node.primitive in (p.matmul, p.scatter_add):
            x, y = map(self.value, operands)
            if (
                node.primitive is p.matmul
                and len(node.shape) == 2
                and x.is_batched
                and y.is_batched
            ):
                right = y.tensor.mT if params["transposed"] else y.tensor
                left = _merged(x.tensor.mT).mT
                return product(left, _merged(right), dtype=node.dtype)
            if node.primitive is p.scatter_add and len(operands[1].shape) == 1:
                rows = _merged(moveaxis(self._lifted(x), 0, 1), 1)
                return _run(p.scatter_add, rows, _merged(self._lifted(y)), **params)
        return cast(widen(self.batched(node)).sum(0), node.dtype)

    # The rules. Each gives the elements in order, in any shape.

    def _aligned(self, x: Value, ndim: int) -> Tensor:
        """So that it broadcasts as one example's operand did, in a result of `ndim` axes."""
        tensor: Tensor = x.tensor
        if not x.is_batched or len(tensor._data.shape) > ndim:
            return tensor
        spare = (1,) * (ndim + 1 - tensor.ndim)
        return reshape_unchecked(tensor, (self.size, *spare, *tensor.shape[1:]))

    def _reduction(self, node: Node, x: Value) -> Tensor:
        return _run(node.primitive, x.tensor, axes=tuple(n + 1 for n in node.params["axes"]))

    def _view(self, node: Node, x: Value) -> Tensor:
        params = node.params
        if node.primitive is p.windows:  # its own axes come first, and any others after them
            return moveaxis(_run(p.windows, moveaxis(x.tensor, 0, -1), **params), -1, 0)
        if node.primitive is p.broadcast_to:
            return broadcast_unchecked(self._aligned(x, len(node.shape)), (self.size, *node.shape))
        if node.primitive is p.transpose:
            return _run(p.transpose, x.tensor, axes=(0, *(n + 1 for n in params["axes"])))
        if node.primitive is p.basic_slice:
            return _run(p.basic_slice, x.tensor, key=(slice(None), *params["key"]))
        return x.tensor  # type: ignore[no-any-return]

    def _stacked(self, node: Node, *operands: Value) -> Any:
        params = node.params
        if node.primitive is CALLBACK:
            params = params | {"stack": params["stack"] + 1}
        return self._as_it_is(node, [*map(self._lifted, operands)], params)

    def _assemble(self, node: Node, *pieces: Value) -> Tensor:
        keys = tuple(key if key == (...,) else (slice(None), *key) for key in node.params["keys"])
        params = node.params | {"shape": (self.size, *node.shape), "keys": keys}
        return _run(p.assemble, *map(self._lifted, pieces), **params)

    def _matmul(self, node: Node, x: Value, y: Value) -> Tensor:
        left, right = self._aligned(x, len(node.shape)), self._aligned(y, len(node.shape))
        transposed, wide = node.params["transposed"], node.params["accumulator"]
        if identical(node.operands[0].shape[-1], 1) and modes.trace is None:  # NumPy is slow at it
            # The result's size decides if a kernel is used.
            left = broadcast_unchecked(cast(left, wide), (self.size, *node.shape))
            return cast(left * cast(right.mT if transposed else right, wide), node.dtype)
        copies = node.operands[0].primitive is p.transpose  # if its axes were merged
        return (stacked_product if copies else product)(left, right, transposed, node.dtype)

    def _by_rows(self, node: Node, *operands: Value) -> Tensor:
        """For a primitive whose batched operands all have its rows."""
        given = [_merged(x.tensor) if x.is_batched else x.tensor for x in operands]
        return _run(node.primitive, *given, **node.params)

    def _indexed(self, node: Node, x: Value, indices: Value) -> Tensor:
        """`take` and `scatter_add`."""
        if node.primitive is p.take and not x.is_batched:
            picks = _merged(moveaxis(indices.tensor, 0, -2), indices.tensor.ndim - 2)
            outer, count, width = node.shape
            rows = _run(p.take, x.tensor, picks)
            return moveaxis(reshape_unchecked(rows, (outer, self.size, count, width)), 1, 0)
        lines, picks = self._lifted(x), indices.tensor
        if indices.is_batched or picks.ndim > 1:
            shape = *lines.shape[:2], picks.shape[-1]
            picks = _merged(broadcast_unchecked(self._aligned(indices, 2), shape))
        return _run(node.primitive, _merged(lines), picks, **node.params)

    def _apart(self, indices: Value, size: int) -> Tensor:
        """Indices into the examples' tables of `size` rows, laid end to end."""
        starts = Value(arange(self.size, device=indices.tensor.device) * size, True)
        picks = cast(self._lifted(indices), starts.tensor.dtype)
        return picks + self._aligned(starts, picks.ndim - 1)

    def _put(self, node: Node, x: Value, indices: Value, values: Value) -> Tensor:
        table, rows = self._lifted(x), self._lifted(values)
        if not (indices.is_batched and rows.size):
            return _run(p.put, table, indices.tensor, _merged(rows)) if rows.size else table
        _, outer, _, width = rows.shape
        size = node.size // (outer * width)
        table = moveaxis(reshape_unchecked(table, (self.size, outer, size, width)), 0, 1)
        picks = self._apart(indices, size) + where(indices.tensor < 0, size, 0)
        result = _run(p.put, table, _merged(picks), _merged(moveaxis(rows, 0, 1), 1))
        return moveaxis(result, 1, 0)

    def _sparse(self, node: Node, indices: Value, values: Value, dense: Value) -> Tensor:
        picks, params = self._lifted(indices), node.params
        if node.primitive is p.sparse_matmul and not dense.is_batched:
            table = dense.tensor
        else:
            table = _merged(self._lifted(dense))
            size = params["size"] if params else node.operands[2].shape[0]
            picks = where(picks < 0, -1, self._apart(indices, size))
            params = params and {"size": self.size * size}
        return _run(node.primitive, _merged(picks), _merged(self._lifted(values)), table, **params)

    def _scan(self, node: Node, *operands: Value) -> list[Value]:
        """One loop, whose body is batched. Time stays the first axis of its sequences.

        A state that is the same for all examples, such as a random stream, stays unbatched.
        """
        params, body = node.params, decompose(node.params["body"], CPU_TARGET)
        states, end = params["states"], params["states"] + params["sequences"]
        tensors, shapes = [x.tensor for x in operands], [x.tensor.shape for x in operands]
        for n in range(states, end):
            tensors[n] = moveaxis(tensors[n], 0, 1) if operands[n].is_batched else tensors[n]
            shapes[n] = tensors[n].shape[1:]
        outputs: list[Value] = []

        def step(*inputs: Tensor) -> list[Tensor]:
            values = [Value(x, each.is_batched) for x, each in zip(inputs, operands, strict=True)]
            inner = Batcher(self.size, dict(zip(body.inputs, values, strict=True)), self._failures)
            for each in body.nodes:
                inner.value(each)
            outputs[:] = map(inner.value, body.outputs)
            outputs[:states] = map(inner._as_wide, outputs[:states], operands)
            return [x.tensor for x in outputs]

        changed = {"body": body_of(step, tensors, shapes), "has_samples": False}
        if any(outputs[n].is_batched != operands[n].is_batched for n in range(states)):
            firsts = map(self._as_wide, operands[:states], outputs)
            return self._scan(node, *firsts, *operands[states:])
        results = results_of(SCAN, tensors, params | changed)
        stacks = len(results) - params["sums"]
        return [
            Value(moveaxis(x, 1, 0) if n < stacks and y.is_batched else x, y.is_batched)
            for n, (x, y) in enumerate(zip(results, outputs, strict=True))
        ]

    def _as_wide(self, value: Value, other: Value) -> Value:
        return Value(self._lifted(value), True) if other.is_batched else value


def _is_linear(node: Node) -> bool:
    """Vectors do not count: their sums cost little, and so stay unrounded to the end."""
    is_floating = all(x.dtype.kind not in "biu" for x in node.operands)
    return node.primitive in _LINEAR and len(node.shape) > 1 and is_floating


_LINEAR = p.add, p.cast, p.reshape, p.transpose, p.basic_slice, p.assemble
_RULES: dict[Kind | Primitive, Callable[..., Any]] = {
    Kind.REDUCTION: Batcher._reduction,
    Kind.VIEW: Batcher._view,
    Kind.OPAQUE: Batcher._stacked,
    p.assemble: Batcher._assemble,
    p.matmul: Batcher._matmul,
    p.cumsum: Batcher._by_rows,
    QUANTIZED_MATMUL: Batcher._by_rows,
    p.take: Batcher._indexed,
    p.scatter_add: Batcher._indexed,
    p.put: Batcher._put,
    p.sparse_matmul: Batcher._sparse,
    p.sparse_outer: Batcher._sparse,
    SCAN: Batcher._scan,
}
