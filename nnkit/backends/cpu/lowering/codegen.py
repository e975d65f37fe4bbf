"""Code generation for a fused loop nest, vectorized along the last axis.

A reduction down long columns is loop-interchanged and tiled, so that rows stream in memory order.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import prod

from nnkit.backends.cpu.target import BAND, LANES
from nnkit.backends.cpu.tasks import Task, shared_out
from nnkit.backends.nests import Nest, NestWriter
from nnkit.graph import primitives
from nnkit.graph.dtypes import is_floating
from nnkit.graph.ir import Node
from nnkit.graph.primitives import LONGEST_FLOAT32_CHAIN, Kind
from nnkit.graph.sizes import exceeds

_WORTH_A_THREAD = 1 << 14  # vector instructions, roughly
_SHORT = 8  # operations; the loop around so few is worth peeling


def loop_task(nest: Nest, threads: int) -> Task:
    writer = _Writer(nest)
    worth = writer.cost() // _WORTH_A_THREAD
    return shared_out(writer.source(), writer.args, writer.units(), threads, worth)


class _Writer(NestWriter):
    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        # A softmax keeps its exponentials where its result will go, and so computes them once.
        summed = {x.operands[0] for x in self.nodes if x.kind is Kind.REDUCTION}
        finals = [x for x in self.stores if self.round[x] == max(self.round.values())]
        self._spills = {
            x: final
            for final in finals
            for x in final.operands[:1]
            if x.primitive is primitives.exp and x in summed and x not in self.loads
            if x in self.swept and (x.shape, x.dtype) == (final.shape, final.dtype)
            if self.round[x] < self.round[final]
        }
        self._spilled: set[Node] = set()

    def units(self) -> int:
        """The trip count of the outermost kept loop, which threads share."""
        outermost = self.loops[self.kept[0]].size if self.kept else 1
        return -(-outermost // LANES) if self.kept == [self.last] else outermost

    def cost(self) -> int:
        *outer, inner = self.loops
        moves = sum(3 if stride == 1 else LANES if stride else 0 for stride in inner.strides)
        vectors = prod(loop.size for loop in outer) * -(-inner.size // LANES)
        return vectors * (len(self.nodes) + moves)

    def source(self) -> str:
        ready: set[Node] = set()
        self._compute([x for x in self.loads if not self._moves(x, range(len(self.loops)))], ready)
        if self.space.is_tall:
            self._stream(ready)
        else:
            with self._looping(self.kept):
                self._in_rounds(ready)
        prologue = [
            f"    {name} = {'address(arrays, ' if is_address else 'load_i64('}args, {word})"
            for name, (word, is_address) in self.arguments.items()
        ]
        return "\n".join(
            ["def loops(args, arrays, first, last) -> None:", *prologue, *self.lines, ""]
        )

    def _stream(self, ready: set[Node]) -> None:
        """Takes whole rows in turn, and keeps the totals of a band of columns on the stack."""
        reductions = [x for x in self.nodes if x.kind is Kind.REDUCTION]
        totals = {x: f"{self._total(x)}, i{self.last} - left" for x in reductions}
        so_far = {x: f"load({self._start(x)}.dtype, {totals[x]}, {LANES})" for x in reductions}
        for node in reductions:
            self._line(f"{self._total(node)} = on_stack(int64, {BAND})")
        with self._looping(self.kept[:-1]):
            start, stop = self._lane_bounds()
            self._open(f"for left in loop({start}, {stop}, {BAND}):")
            band = "left", f"least(left + {BAND}, {stop})"
            with self._looping([self.last], band):
                for node in reductions:
                    self._line(f"store({self._start(node)}, {totals[node]}, {LANES})")
            with self._looping([*self.reduced, self.last], band):
                stored = [x for x in self.stores if x not in reductions]
                self._compute([*(node.operands[0] for node in reductions), *stored], set(ready))
                self._store(stored)
                for node in reductions:
                    term = self._name(node.operands[0])
                    total = f"{node.primitive}_step({so_far[node]}, {term}, {LANES})"
                    self._line(f"store({total}, {totals[node]}, {LANES})")
            with self._looping([self.last], band):
                for node in reductions:
                    self._line(f"{self._name(node)} = cast({so_far[node]}, {node.dtype})")
                self._store(reductions)

    def _start(self, reduction: Node) -> str:
        """An empty accumulator. It is float64 where float32 could drift or overflow on the way."""
        terms = reduction.operands[0].size // reduction.size
        is_wide = is_floating(reduction.dtype) and (
            reduction.primitive is primitives.reduce_prod
            or (reduction.primitive is primitives.reduce_sum and self._is_long(terms))
        )
        return f"{reduction.primitive}_start({'float64' if is_wide else reduction.dtype})"

    def _is_long(self, terms: int) -> bool:
        """Whether some lane adds too many terms for float32."""
        if self.space.spans_batch or terms > LANES * LONGEST_FLOAT32_CHAIN:
            return True
        if self.reduced == [self.last]:
            return False
        fills_lanes = self.last in self.reduced and exceeds(self.loops[-1].size, LANES - 1)
        return not fills_lanes and exceeds(terms, LONGEST_FLOAT32_CHAIN)

    @contextmanager
    def _reducing(self, reductions: Sequence[Node]) -> Iterator[None]:
        across, totals = self.last in self.reduced, [*map(self._total, reductions)]
        for node in reductions:
            self._line(f"{self._total(node)} = Variable({self._start(node)})")
        with self._looping(self.reduced):
            yield
            for node, total in zip(reductions, totals, strict=True):
                term, count = self._name(node.operands[0]), "count" if across else LANES
                self._line(f"{total}.set({node.primitive}_step({total}.get(), {term}, {count}))")
        for node, total in zip(reductions, totals, strict=True):
            merged = f"{node.primitive}_across({total}.get())" if across else f"{total}.get()"
            self._line(f"{self._name(node)} = cast({merged}, {node.dtype})")

    def _compute(self, wanted: Iterable[Node], ready: set[Node]) -> None:
        for node in wanted:
            if node in self._spilled and node not in ready:
                self._line(f"{self._name(node)} = {self._load(self._spills[node])}")
                ready.add(node)
            super()._compute([node], ready)

    def _define(self, node: Node) -> None:
        if node in self.loads:
            expression = self._load(node)
        else:
            arguments = [*map(self._name, node.operands), *map(str, node.params.values())]
            expression = f"{node.primitive}({', '.join(arguments)})"
        self._line(f"{self._name(node)} = {expression}")
        if node in self._spills:
            self._write(self._spills[node], node)
            self._spilled.add(node)

    def _load(self, node: Node) -> str:
        step = self._step(node, self.last)
        if first := self._first_counted(node):
            return f"iota({first}, {step})"
        origin = f"{node.dtype}, {self._pointer(node)}, {self._position(node)}"
        is_read_once = all(self._stride(node, loop) for loop in range(len(self.loops)))
        load = "stream" if is_read_once else "load"
        by_step = {"0": f"splat({origin})", "1": f"{load}({origin}, count)"}
        return by_step.get(step, f"gather({origin}, {step}, count)")

    def _write(self, node: Node, value: Node | None = None) -> None:
        step = self._step(node, self.last)
        target = f"{self._name(value or node)}, {self._pointer(node)}, {self._position(node)}"
        by_step = {"0": f"store_one({target})", "1": f"store({target}, count)"}
        self._line(by_step.get(step, f"scatter({target}, {step}, count)"))

    def _lane_bounds(self) -> tuple[str, str]:
        if self.kept == [self.last]:  # then the threads share this loop
            return f"first * {LANES}", f"least(last * {LANES}, {self._size(self.last)})"
        return "0", self._size(self.last)

    @contextmanager
    def _looping(self, loops: Sequence[int], band: tuple[str, str] | None = None) -> Iterator[None]:
        depth = self.depth
        for loop in loops:
            if loop == self.last:
                start, stop = band or self._lane_bounds()
                kind = "vectors_peeled" if len(self.nodes) <= _SHORT else "vectors"
                self._open(f"for i{loop}, count in {kind}({start}, {stop}):")
            elif self.kept[:1] == [loop]:
                self._open(f"for i{loop} in loop(first, last):")
            else:
                self._open(f"for i{loop} in loop(0, {self._size(loop)}):")
        yield
        self.depth = depth

    def _open(self, header: str) -> None:
        self._line(header)
        self.depth += 1
