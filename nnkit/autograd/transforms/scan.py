"""`scan`: a loop with a carry, which compiles to one node whatever its length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nnkit.autograd.proxies import in_own_dtype, standing_for
from nnkit.autograd.tensor import Tensor
from nnkit.autograd.transforms import trees
from nnkit.autograd.transforms.tapes import Cotangents, Reach, apart, joined, pull_back
from nnkit.backends.devices import kernels_allowed
from nnkit.backends.plans import NUMPY_TARGET
from nnkit.core import cache
from nnkit.core.conversion import cast, snapshot, widen
from nnkit.core.dispatch import results_of
from nnkit.core.modes import modes, no_grad
from nnkit.core.promotion import as_tensor, is_tensor
from nnkit.core.regions import Region, check_each
from nnkit.core.tape import Edge
from nnkit.errors import ArgumentError, DTypeError, ShapeError
from nnkit.graph.ir import CALLBACK, INPUT, SCAN, Graph, Node, postorder
from nnkit.graph.sizes import equate, fixed
from nnkit.ops.batching import Batcher, Value
from nnkit.ops.creation import zeros, zeros_like
from nnkit.ops.joining import concatenate, stack

Step = Callable[[Any, Any], tuple[Any, Any]]

_MOST_VALUES = 256  # that a native loop's body takes and gives


def scan(
    step: Step, carry: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` for each `x` along the first axis of `xs`.

    Returns the last carry, and the `y`s stacked. All three may be tensors, containers of them, or
    None; with no `xs`, give the `length`. The carry keeps its shapes and dtypes. `step` runs once,
    to be traced, so it may read no tensor's value. A gradient that it takes stops at its arguments.
    """
    given = trees.beside(xs, xs, "")
    tensors = [x for x in (*trees.beside(carry, carry, ""), *given) if is_tensor(x)]
    first = trees.leaves(carry, next((x for x in tensors if x.is_floating), None))
    sequences = [*map(in_own_dtype, given)]
    lengths = [*([] if length is None else [length]), *(x.shape[0] for x in sequences if x.shape)]
    if not lengths or not all(x.shape for x in sequences) or any(n != lengths[0] for n in lengths):
        shapes = [x.shape for x in sequences]
        raise ShapeError(f"expected xs with one length, or a length; got {shapes} and {length}")
    if lengths[0] < 0:
        raise ArgumentError(f"expected a length from 0, got {length}")
    result: list[Any] = [None]

    def flat(
        states: Sequence[Tensor], items: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        # A gradient that the step takes is of that step alone, compiled or not.
        own, links = apart([*states, *items])
        own[len(states) :] = map(standing_for, given, own[len(states) :])
        returned = step(*trees.filled((carry, xs), own))
        for node, edges in links:
            node.edges = edges
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise DTypeError("expected the step to return (carry, y), with None for no y")
        following, result[0] = trees.matching(returned[0], carry, "the next carry"), returned[1]
        return [*map(_carried, following, states)], trees.leaves(returned[1])

    if (kernels_allowed() and not modes.watchers) or not lengths[0]:
        last, ys = _traced(flat, first, sequences, lengths[0], reverse)
    else:  # step by step, for whoever wants to see the values
        last, rows, order = first, [], slice(None, None, -1 if reverse else 1)
        for time in range(lengths[0])[order]:
            last, row = flat(last, [x[time] for x in sequences])
            rows.append(row)
        ys = [stack(column) for column in zip(*rows[order], strict=True)]
    return trees.filled(carry, last), trees.filled(result[0], ys)


def _carried(given: Any, old: Tensor) -> Tensor:
    new = snapshot(as_tensor(given, old))
    if new.shape != old.shape:
        raise ShapeError(f"expected the next carry to keep shape {old.shape}, got {new.shape}")
    if new.dtype != old.dtype:
        raise DTypeError(
            f"expected the next carry to stay {old.dtype}, got {new.dtype}; start it in that dtype"
        )
    return new


def _traced(
    flat: Callable[..., Any],
    first: list[Tensor],
    sequences: list[Tensor],
    length: int,
    reverse: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    region = Region("nn.scan", NUMPY_TARGET)
    states = [region.stand_in(x.shape, x, True) for x in first]
    items = [region.stand_in(x.shape[1:], x, x._tracked) for x in sequences]
    with region.entered():
        following, ys = flat(states, items)
    loop = _Loop(region, length, reverse, [*map(_State, states, first, following)], ys)
    loop.items += zip(items, sequences, strict=True)
    # A field that the step assigns, such as a random stream, is carried too.
    written = dict(region.writes)
    for target, value in written.items():
        loop.states.append(_State(Tensor.wrap(target), region.captured[target], Tensor.wrap(value)))
    last, ys, _ = loop.run()
    for target, final in zip(written, last[len(first) :], strict=True):
        region.fields[target]._write(final)
    return last[: len(first)], ys


def _planned(operands: Sequence[Tensor], params: dict[str, Any]) -> list[Tensor]:
    """Runs a loop by itself, through the trace cache. One plan serves all lengths."""
    states, moving = params["states"], params["states"] + params["sequences"]

    def scan(*tensors: Tensor) -> Any:
        equate(*(x.shape[0] for x in tensors[states:moving]))
        fixed([x.shape[states <= n < moving :] for n, x in enumerate(tensors)])
        return results_of(SCAN, tensors, params)

    call = cache.describe(operands, [family := (SCAN, repr(params))])
    entry = call and cache.native(call[0], scan, operands, family)
    return [*map(Tensor.wrap, entry.run(call[2]))] if call and entry else []


class _State(NamedTuple):
    stand_in: Tensor
    first: Tensor
    following: Tensor


@dataclass
class _Loop:
    """A loop over a region's graph. Its backward pass is another, over the same region."""

    region: Region
    length: int
    reverse: bool
    states: list[_State]
    ys: list[Tensor]
    sums: list[Tensor] = field(default_factory=list)  # outputs that add up over the steps
    items: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # a stand-in, and its sequence

    def run(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The last states, the stacked `ys`, and the `sums`."""
        count, following = len(self.states), [x.following for x in self.states]
        with no_grad():
            results = self._computed()
            last = [x[0 if self.reverse else -1] for x in results[:count]]
        fed = {id(x): whole for x, whole, *_ in (*self.states, *self.items)}
        outputs = [*following, *following, *self.ys, *self.sums]
        reaches = [
            self._reach(x, own)
            for x, own in zip(outputs, [*self.states * 2, *outputs], strict=False)
        ]
        results = joined(self.region, [*last, *results], reaches, fed, self._backward)
        self._histories, end = results[count : 2 * count], len(results) - len(self.sums)
        return results[:count], results[2 * count : end], results[end:]

    def _reach(self, output: Tensor, own: object) -> Reach:
        """What reaches a state reaches all that is computed from it in the next step."""
        edges: dict[int, Edge] = {}
        pending, obstacle = [output], None
        pending += [own.stand_in] if isinstance(own, _State) else []
        following = {id(x.stand_in): x.following for x in self.states}
        while pending:
            reach = Reach.of(pending.pop(), self.region.since)
            pending += [following.pop(key) for key in reach.edges if key in following]
            edges, obstacle = edges | reach.edges, obstacle or reach.obstacle
        return Reach(edges, obstacle)

    def _computed(self) -> list[Tensor]:
        """Each state over time, with its first value; then the `ys` and the `sums`."""
        region, count = self.region, len(self.states)
        checks, evidence = region.checks, [x for check in region.checks for x in check.operands]
        with region.entered():
            stacked = [*map(region.read, [*(x.following for x in self.states), *self.ys])]
            sums = [region.read(widen(x)) for x in self.sums]
        nodes: dict[Node, None] = {}
        for end in (*checks, *stacked, *sums):
            for node in postorder(end, nodes):
                nodes[node] = None
        moving = {x.stand_in._data: x.first for x in self.states}
        # With no sequence, an empty one says how long the loop is.
        clock = zeros((self.length, 0), "bool", "cpu")
        items = {x._data: whole for x, whole in self.items if x._data in nodes}
        moving |= items or {Node(INPUT, shape=(0,), dtype=clock.dtype): clock}
        given = moving | {
            x: region.captured[x] for x in nodes if x.primitive is INPUT and x not in moving
        }
        body = Graph(
            [*{**dict.fromkeys(given), **nodes}], [*given], [*stacked, *evidence, *sums], {}
        )
        params: dict[str, Any] = {
            "states": count,
            "sequences": len(moving) - count,
            "sums": len(sums),
            "reverse": self.reverse,
        }
        operands = [x.detach() for x in given.values()]
        params |= {"body": body, "has_samples": False}
        results = self._is_native(body) and (
            results_of(SCAN, operands, params) if modes.trace else _planned(operands, params)
        )
        if not results:
            return self._unrolled(body, operands, len(stacked), len(sums), len(moving))
        shown = iter(results[len(stacked) :])
        for check in checks:
            held, *others = (next(shown) for _ in check.operands)
            check_each(held, region.failures[check.params["number"]], *others)
        return [*results[: len(stacked)], *shown]

    def _is_native(self, body: Graph) -> bool:
        calls_back = any(x.primitive is CALLBACK for x in body.nodes)
        is_small = len(body.inputs) + len(body.outputs) <= _MOST_VALUES
        if trace := modes.trace:
            has_loops = trace.target is None or trace.target.has_loops
        else:
            has_loops = self.length * max(x.size for x in body.nodes) >= cache.LARGE_COMPOSITE
        return has_loops and is_small and self.length > 0 and not (calls_back or self.region.gpu)

    def _unrolled(
        self, body: Graph, operands: list[Tensor], stacked: int, sums: int, moving: int
    ) -> list[Tensor]:
        count, order = len(self.states), slice(None, None, -1 if self.reverse else 1)
        states, rows = operands[:count], []
        for time in range(self.length)[order]:
            given = [*states, *(x[time] for x in operands[count:moving]), *operands[moving:]]
            values = dict(zip(body.inputs, map(Value, given), strict=True))
            batcher = Batcher(0, values, self.region.failures)
            for node in body.nodes:
                batcher.value(node)
            rows.append([batcher.value(x).tensor for x in body.outputs])
            states = rows[-1][:count]
        columns = [
            stack([row[n] for row in rows[order]])
            if rows
            else zeros((0, *x.shape), x.dtype, x.device)
            for n, x in enumerate(body.outputs)
        ]
        histories = [
            concatenate([x[None], y][order])
            for x, y in zip(operands[:count], columns, strict=False)
        ]
        return [
            *histories,
            *columns[count:stacked],
            *(x.sum(0) for x in columns[len(columns) - sums :]),
        ]

    def _backward(self, cotangents: Cotangents, edges: list[Edge]) -> list[Tensor]:
        region, count = self.region, len(self.states)
        start, before, after = (
            (-1, slice(1, None), slice(-1)) if self.reverse else (0, slice(-1), slice(1, None))
        )
        back = _Loop(region, self.length, not self.reverse, [], [], [], list(self.items))
        back.items += [
            (x.stand_in, h[before]) for x, h in zip(self.states, self._histories, strict=True)
        ]

        def item(whole: Tensor) -> Tensor:
            back.items.append((region.stand_in(whole.shape[1:], whole, whole._tracked), whole))
            return back.items[-1][0]

        moving = [n for n, x in enumerate(self.states) if x.stand_in._tracked]
        lasts = [
            cotangents[n] if n in cotangents else zeros_like(self.states[n].first) for n in moving
        ]
        carried = [region.stand_in(x.shape, x, True) for x in lasts]
        pairs = [(self.states[n].following, x) for n, x in zip(moving, carried, strict=True)]
        outputs = [*(x.following for x in self.states), *self.ys, *self.sums]
        for n, g in ((n - count, g) for n, g in cotangents.items() if n >= count):
            is_sum = n >= len(outputs) - len(self.sums)
            pairs.append((outputs[n], g if is_sum else item(g[after] if n < count else g)))
        states = {id(self.states[n].stand_in): n for n in moving}
        sequences = {id(x) for x, _ in self.items}
        others = [edge for edge in edges if id(edge[1]) not in states]
        with region.entered():
            sources = [*(self.states[n].stand_in for n in moving), *(edge[1] for edge in others)]
            given = [cast(g, y.dtype) for y, g in pairs]
            found = pull_back([y for y, _ in pairs], given, sources, region.since)
            earlier = [
                zeros_like(x) if g is None else g for g, x in zip(found, carried, strict=False)
            ]
        back.states = [*map(_State, carried, lasts, earlier)]
        for edge, gradient in zip(others, found[len(moving) :], strict=True):
            assert gradient is not None
            (back.ys if id(edge[1]) in sequences else back.sums).append(gradient)
        firsts, ys, sums = map(iter, back.run())
        of_states = {
            n: x + cotangents[count + n][start] if count + n in cotangents else x
            for n, x in zip(moving, firsts, strict=True)
        }
        return [
            of_states[states[key]]
            if (key := id(edge[1])) in states
            else next(ys if key in sequences else sums)
            for edge in edges
        ]
