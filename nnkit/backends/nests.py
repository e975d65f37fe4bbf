"""The loop nest of a fused kernel: its order of work, which is the same on every device.

Sizes and strides are run-time arguments, so one kernel serves every layer and batch size with the
same formula. Loops over kept axes are outermost; inside them, each round of reductions is one sweep
over the reduced axes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from nnkit.graph import primitives
from nnkit.graph.ir import Node
from nnkit.graph.layouts import Layout, layout_of
from nnkit.graph.primitives import BasicKey, Kind
from nnkit.graph.schedule.steps import IterationSpace, Step, loops_over


class Nest(NamedTuple):
    space: IterationSpace
    nodes: Sequence[Node]
    stores: Mapping[Node, Layout]

    @classmethod
    def of(cls, step: Step) -> "Nest":
        assert step.space is not None
        places = {node: node for node in step.stored} | step.laid
        return cls(step.space, step.nodes, {node: layout_of(x) for node, x in places.items()})

    def outline(self) -> tuple[object, list[Layout]]:
        """What is equal for nests that differ only in which buffers they use; and their layouts."""
        numbers: dict[Node, int] = {}
        rows, layouts = [], []
        for node in self.nodes:
            for operand in node.operands:
                if operand not in numbers:
                    numbers[operand] = len(numbers)
                    layouts.append(layout_of(operand))
            numbers[node] = len(numbers)
            rows.append((node.signature(), node.shape, *map(numbers.__getitem__, node.operands)))
        layouts += self.stores.values()
        firsts = {x: n for n, x in enumerate(layouts)}
        kinds = [
            (firsts[x], x.base.primitive is primitives.arange, x.base.dtype, x[1:]) for x in layouts
        ]
        return (self.space, *rows, *kinds, *map(numbers.__getitem__, self.stores)), layouts

    @classmethod
    def laying(cls, piece: Node, whole: Node, key: BasicKey, adding: bool = False) -> "Nest":
        """Copies a piece into a region of `whole`, or adds it to what is there."""
        region = Node(primitives.basic_slice, whole, key=key)
        value = Node(primitives.add, region, piece) if adding else Node(primitives.copy, piece)
        return cls(IterationSpace(piece.shape), [value], {value: layout_of(region)})


def assembling(node: Node) -> tuple[bool, list[Nest]]:
    """Whether the result of `assemble` must first be zeroed, and a nest for each piece."""
    adding, keys = node.params["adding"], node.params["keys"]
    zeroes = adding and keys[0] != (...,)
    pieces = [(piece, key) for piece, key in zip(node.operands, keys, strict=True) if piece.size]
    return zeroes, [
        Nest.laying(piece, node, key, adding and (zeroes or n > 0))
        for n, (piece, key) in enumerate(pieces)
    ]


class NestWriter(ABC):
    """Writes a kernel's source, and collects in `args` the arguments that the source names."""

    def __init__(self, nest: Nest) -> None:
        self.space, self.nodes, self.stores = nest
        inside = set(self.nodes)
        operands = (x for node in self.nodes for x in node.operands if x not in inside)
        self.loads = {operand: layout_of(operand) for operand in operands}
        self.layouts = {**self.loads, **self.stores}
        self.loops = loops_over(self.space, list(self.layouts.values()))
        self.lanes_loop = self.last = len(self.loops) - 1
        self.kept = [n for n, loop in enumerate(self.loops) if not loop.reduced]
        self.reduced = [n for n, loop in enumerate(self.loops) if loop.reduced]
        self.number = {x: n for n, x in enumerate(dict.fromkeys([*self.layouts, *self.nodes]))}

        # A node's round is how many sweeps must end before it can be computed.
        self.round = dict.fromkeys(self.loads, 0)
        self.swept = {x for x in self.loads if self._moves(x, self.reduced)}
        for node in self.nodes:
            reduces = node.kind is Kind.REDUCTION
            self.round[node] = max(self.round[operand] for operand in node.operands) + reduces
            if not reduces and not self.swept.isdisjoint(node.operands):
                self.swept.add(node)

        self.args: list[Any] = []
        self.arguments: dict[str, tuple[int, bool]] = {}  # its word, and whether it is an address
        self.lines: list[str] = []
        self.depth = 1
        self._words = 0

    @abstractmethod
    def _define(self, node: Node) -> None:
        """Loads the node, or computes it from operands that are defined."""

    @abstractmethod
    def _write(self, node: Node) -> None:
        """Stores a node that is defined."""

    @abstractmethod
    def _reducing(self, reductions: Sequence[Node]) -> AbstractContextManager[None]:
        """One sweep. Its body defines the reductions' operands, and its end the reductions."""

    def _in_rounds(self, ready: set[Node]) -> None:
        """Writes the work for one index of the kept axes."""
        for current in range(max(self.round.values()) + 1):
            outer = [x for x in self.round if x not in self.swept and self.round[x] <= current]
            self._compute(outer, ready)
            self._store(x for x in outer if self.round[x] == current and not self._sweeps(x))
            reductions, stored = self._ends_of_sweep(current)
            if reductions or stored:
                self._sweep(reductions, stored, ready)
                ready.update(reductions)

    def _ends_of_sweep(self, current: int) -> tuple[list[Node], list[Node]]:
        """What the sweep of a round reduces, and what it stores."""
        reductions = [x for x in self.nodes if x.kind is Kind.REDUCTION]
        stored = [x for x in self.stores if self._sweeps(x) and self.round[x] == current]
        return [x for x in reductions if self.round[x] == current + 1], stored

    def _sweep(self, reductions: Sequence[Node], stored: Sequence[Node], ready: set[Node]) -> None:
        with self._reducing(reductions):
            self._compute([*(x.operands[0] for x in reductions), *stored], set(ready))
            self._store(stored)

    def _sweeps(self, node: Node) -> bool:
        """Whether storing `node` takes a sweep: it may be the same all along one, yet fill it."""
        return node in self.stores and self._moves(node, self.reduced)

    def _compute(self, wanted: Iterable[Node], ready: set[Node]) -> None:
        for node in wanted:
            if node not in ready:
                if node not in self.loads:
                    self._compute(node.operands, ready)
                self._define(node)
                ready.add(node)

    def _store(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node in self.stores:
                self._write(node)

    def _pointer(self, node: Node) -> str:
        return self._argument(f"p{self.number[node]}", self.layouts[node])

    def _position(self, node: Node) -> str:
        moving = [n for n in range(len(self.loops)) if self._stride(node, n)]
        terms = [f"i{n} * {self._step(node, n)}".removesuffix(" * 1") for n in moving]
        return " + ".join(terms) or "0"

    def _first_counted(self, node: Node) -> str | None:
        """The value of a view of `arange`, whose elements are their own positions."""
        layout = self.layouts[node]
        if layout.base.primitive is not primitives.arange:
            return None
        start = self._argument(f"start{self.number[node]}", layout.offset)
        return f"{start} + {self._position(node)}"

    def _step(self, node: Node, loop: int) -> str:
        stride = self._stride(node, loop)
        if loop == self.lanes_loop and stride in (0, 1):
            return str(stride)
        return self._argument(f"s{self.number[node]}_{loop}", stride)

    def _size(self, loop: int) -> str:
        return self._argument(f"n{loop}", self.loops[loop].size)

    def _stride(self, node: Node, loop: int) -> int:
        return self.loops[loop].strides[self.number[node]]

    def _moves(self, node: Node, loops: Iterable[int]) -> bool:
        return any(self._stride(node, loop) for loop in loops)

    def _name(self, node: Node) -> str:
        return f"v{self.number[node]}"

    def _total(self, reduction: Node) -> str:
        return f"total{self.number[reduction]}"

    def _argument(self, name: str, value: int | tuple[Any, ...]) -> str:
        """A record, such as a layout, becomes an address."""
        if name not in self.arguments:
            self.arguments[name] = self._words, isinstance(value, tuple)
            self.args.append(value)
            self._words += 1 + isinstance(value, tuple)
        return name

    def _line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)
