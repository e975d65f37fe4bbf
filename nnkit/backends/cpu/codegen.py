"""Writes the kernel for a fused group.

Sizes and strides are run-time arguments, so one kernel serves every layer and batch size with the
same formula. Lanes run along the last axis. Loops over kept axes are outermost; inside them, each
round of reductions is one sweep over the reduced axes. Long columns are the exception: their rows
stream past in memory's order.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod

from nnkit.backends.cpu.target import BAND, LANES
from nnkit.backends.cpu.tasks import Task, shared_out
from nnkit.graph import primitives
from nnkit.graph.dtypes import is_floating
from nnkit.graph.layouts import Layout, layout_of
from nnkit.graph.loops import loops_over
from nnkit.graph.nodes import Node
from nnkit.graph.primitives import LONGEST_FLOAT32_CHAIN, Kind
from nnkit.graph.steps import Domain

_WORTH_A_THREAD = 1 << 14  # vector instructions, roughly
_SHORT = 8  # operations; the loop around so few is worth writing twice


def loop_tasks(
    domain: Domain, nodes: Sequence[Node], stores: Mapping[Node, Layout], threads: int
) -> list[Task]:
    inside = set(nodes)
    loads = {x: layout_of(x) for node in nodes for x in node.operands if x not in inside}
    writer = _Writer(domain, nodes, loads, stores)
    parts = min(threads, writer.cost() // _WORTH_A_THREAD)
    return shared_out(writer.source(), writer.block, writer.units, parts)


def _start(reduction: Node, domain: Domain) -> str:
    """An empty accumulator. It is float64 where float32 could drift or overflow on the way."""
    is_long = (
        domain.spans_batch or reduction.operands[0].size > reduction.size * LONGEST_FLOAT32_CHAIN
    )
    is_long &= reduction.primitive is primitives.reduce_sum
    is_wide = is_floating(reduction.dtype) and (
        is_long or reduction.primitive is primitives.reduce_prod
    )
    return f"{reduction.primitive}_start({'float64' if is_wide else reduction.dtype})"


class _Writer:
    def __init__(
        self,
        domain: Domain,
        nodes: Sequence[Node],
        loads: Mapping[Node, Layout],
        stores: Mapping[Node, Layout],
    ) -> None:
        self.nodes, self.loads, self.stores = nodes, loads, stores
        self.layouts = {**loads, **stores}
        self.loops = loops_over(domain, list(self.layouts.values()))
        self.domain = domain
        self.last = len(self.loops) - 1
        self.kept = [n for n, loop in enumerate(self.loops) if not loop.reduced]
        self.reduced = [n for n, loop in enumerate(self.loops) if loop.reduced]
        self.number = {node: n for n, node in enumerate(dict.fromkeys([*self.layouts, *nodes]))}

        # A node's round is how many sweeps must end before it can be computed.
        self.round = dict.fromkeys(loads, 0)
        self.swept = {x for x in loads if any(self._stride(x, n) for n in self.reduced)}
        for node in nodes:
            reduces = node.kind is Kind.REDUCTION
            self.round[node] = max(self.round[operand] for operand in node.operands) + reduces
            if not reduces and not self.swept.isdisjoint(node.operands):
                self.swept.add(node)

        outermost = self.loops[self.kept[0]].size if self.kept else 1
        self.units = -(-outermost // LANES) if self.kept == [self.last] else outermost
        self.block: list[int | Layout] = []
        self.words = 0
        self.prologue: dict[str, str] = {}
        self.lines: list[str] = []
        self.depth = 1

    def cost(self) -> int:
        *outer, inner = self.loops
        moves = sum(3 if stride == 1 else LANES if stride else 0 for stride in inner.strides)
        vectors = prod(loop.size for loop in outer) * -(-inner.size // LANES)
        return vectors * (len(self.nodes) + moves)

    def source(self) -> str:
        ready: set[Node] = set()
        self._compute([x for x in self.loads if self._is_uniform(x)], ready)
        if self.domain.is_tall:
            self._stream(ready)
        else:
            self._sweep_in_rounds(ready)
        arguments = [f"    {name} = {value}" for name, value in self.prologue.items()]
        header = "def loops(block, arrays, first, last):"
        return "\n".join([header, *arguments, *self.lines, ""])

    def _sweep_in_rounds(self, ready: set[Node]) -> None:
        with self._looping(self.kept):
            for current in range(max(self.round.values()) + 1):
                outer = [x for x in self.round if x not in self.swept and self.round[x] <= current]
                self._compute(outer, ready)
                self._store(x for x in outer if self.round[x] == current and not self._sweeps(x))
                self._sweep(current, ready)

    def _stream(self, ready: set[Node]) -> None:
        """Takes whole rows in turn, and keeps the totals of a band of columns on the stack."""
        reductions = [x for x in self.nodes if x.kind is Kind.REDUCTION]
        totals = {x: f"totals{self.number[x]}, i{self.last} - left" for x in reductions}
        starts = {x: _start(x, self.domain) for x in reductions}
        for node in reductions:
            self._line(f"totals{self.number[node]} = new_band()")
        with self._looping(self.kept[:-1]):
            start, stop = self._lane_bounds()
            self._open(f"for left in loop({start}, {stop}, {BAND}):")
            band = "left", f"least(left + {BAND}, {stop})"
            with self._looping([self.last], band):
                for node in reductions:
                    self._line(f"store({starts[node]}, {totals[node]}, {LANES})")
            with self._looping([*self.reduced, self.last], band):
                stored = [x for x in self.stores if x not in reductions]
                self._compute([*(node.operands[0] for node in reductions), *stored], set(ready))
                self._store(stored)
                for node in reductions:
                    total, value = f"total{self.number[node]}", self._name(node.operands[0])
                    self._line(f"{total} = load_like({starts[node]}, {totals[node]})")
                    self._line(f"{total} = {node.primitive}_step({total}, {value}, {LANES})")
                    self._line(f"store({total}, {totals[node]}, {LANES})")
            with self._looping([self.last], band):
                for node in reductions:
                    total = f"load_like({starts[node]}, {totals[node]})"
                    self._line(f"{self._name(node)} = cast({total}, {node.dtype})")
                self._store(reductions)

    def _sweeps(self, node: Node) -> bool:
        """Whether storing `node` takes a sweep: it may be the same all along one, yet fill it."""
        return node in self.stores and any(self._stride(node, n) for n in self.reduced)

    def _sweep(self, current: int, ready: set[Node]) -> None:
        reductions = [
            x for x in self.nodes if x.kind is Kind.REDUCTION and self.round[x] == current + 1
        ]
        stored = [x for x in self.stores if self._sweeps(x) and self.round[x] == current]
        if not reductions and not stored:
            return
        for node in reductions:
            self._line(f"total{self.number[node]} = Total({_start(node, self.domain)})")
        with self._looping(self.reduced):
            self._compute([*(node.operands[0] for node in reductions), *stored], set(ready))
            self._store(stored)
            for node in reductions:
                total, value = f"total{self.number[node]}.value", self._name(node.operands[0])
                count = "count" if self.last in self.reduced else LANES
                self._line(f"{total} = {node.primitive}_step({total}, {value}, {count})")
        for node in reductions:
            total = f"total{self.number[node]}.value"
            merged = f"{node.primitive}_across({total})" if self.last in self.reduced else total
            self._line(f"{self._name(node)} = cast({merged}, {node.dtype})")
            ready.add(node)

    def _compute(self, wanted: Iterable[Node], ready: set[Node]) -> None:
        for node in wanted:
            if node in ready:
                continue
            if node in self.loads:
                expression = self._load(node)
            else:
                self._compute(node.operands, ready)
                arguments = [*map(self._name, node.operands), *map(str, node.params.values())]
                expression = f"{node.primitive}({', '.join(arguments)})"
            self._line(f"{self._name(node)} = {expression}")
            ready.add(node)

    def _load(self, node: Node) -> str:
        layout, stride = self.layouts[node], self._stride(node, self.last)
        if layout.base.primitive is primitives.arange:
            start = self._argument(f"start{self.number[node]}", layout.offset)
            return f"count_from({start} + {self._position(node)}, {self._step(node, self.last)})"
        if stride == 0:
            return f"splat({node.dtype}, {self._element(node)})"
        if stride == 1:
            return f"load({node.dtype}, {self._element(node)}, count)"
        return f"gather({node.dtype}, {self._element(node)}, {self._step(node, self.last)}, count)"

    def _store(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node in self.stores:
                target = f"{self._name(node)}, {self._element(node)}"
                stride = self._stride(node, self.last)
                if stride == 0:
                    self._line(f"store_one({target})")
                elif stride == 1:
                    self._line(f"store({target}, count)")
                else:
                    self._line(f"scatter({target}, {self._step(node, self.last)}, count)")

    def _element(self, node: Node) -> str:
        pointer = self._argument(f"p{self.number[node]}", self.layouts[node])
        return f"{pointer}, {self._position(node)}"

    def _position(self, node: Node) -> str:
        moving = [n for n in range(len(self.loops)) if self._stride(node, n)]
        terms = [f"i{n} * {self._step(node, n)}".removesuffix(" * 1") for n in moving]
        return " + ".join(terms) or "0"

    def _step(self, node: Node, loop: int) -> str:
        stride = self._stride(node, loop)
        if loop == self.last and stride in (0, 1):
            return str(stride)
        return self._argument(f"s{self.number[node]}_{loop}", stride)

    def _stride(self, node: Node, loop: int) -> int:
        return self.loops[loop].strides[self.number[node]]

    def _is_uniform(self, node: Node) -> bool:
        return not any(self._stride(node, n) for n in range(len(self.loops)))

    def _name(self, node: Node) -> str:
        return f"v{self.number[node]}"

    def _argument(self, name: str, value: int | Layout) -> str:
        if name not in self.prologue:
            is_address = isinstance(value, Layout)
            reader = "address(arrays, " if is_address else "word("
            self.prologue[name] = f"{reader}block, {self.words})"
            self.block.append(value)
            self.words += 2 if is_address else 1
        return name

    def _lane_bounds(self) -> tuple[str, str]:
        size = self._argument(f"n{self.last}", self.loops[self.last].size)
        if self.kept == [self.last]:  # then the threads share this loop
            return f"first * {LANES}", f"least(last * {LANES}, {size})"
        return "0", size

    @contextmanager
    def _looping(self, loops: Sequence[int], band: tuple[str, str] | None = None) -> Iterator[None]:
        depth = self.depth
        for loop in loops:
            if loop == self.last:
                start, stop = band or self._lane_bounds()
                kind = "vectors_twice" if len(self.nodes) <= _SHORT else "vectors"
                self._open(f"for i{loop}, count in {kind}({start}, {stop}):")
            elif self.kept[:1] == [loop]:
                self._open(f"for i{loop} in loop(first, last):")
            else:
                size = self._argument(f"n{loop}", self.loops[loop].size)
                self._open(f"for i{loop} in loop(0, {size}):")
        yield
        self.depth = depth

    def _open(self, header: str) -> None:
        self._line(header)
        self.depth += 1

    def _line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)
