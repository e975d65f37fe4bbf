"""The intermediate representation: a pure function of arrays, as a graph of plain data.

A node names a registered primitive, and its parameters are numbers, dtypes, keys and graphs. So a
graph can be printed, compared, hashed and pickled.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import xxhash

from nnkit.graph.dtypes import BOOL, DType
from nnkit.graph.primitives import Array, Inferred, Kind, Primitive, Shape


def marker(name: str, kind: Kind, infer: Callable[..., Any]) -> Primitive:
    """A primitive with no array definition."""

    def run(xp: Any, *arrays: Array, **params: Any) -> Array:
        raise AssertionError(f"{name} exists only in graphs")

    return Primitive(name, kind, run, infer)


# An input is contiguous unless it has `strides`, which count elements.
INPUT = marker("input", Kind.SOURCE, lambda shape, dtype, strides=None: (shape, dtype))
CONSTANT = marker("constant", Kind.SOURCE, lambda value: (value.shape, value.dtype))
# Stops the run if its first operand is false. Then comes evidence for the error message, and last
# the values that the program has so far assigned to the first `pending` targets of its writes.
CHECK = marker("check", Kind.OPAQUE, lambda *operands, number, pending: ((), BOOL))
# Picks one result of a node that has several.
RESULT = marker("result", Kind.OPAQUE, lambda node, index: node.results[index])


def _infer_each(*operands: "Node", body: "Graph") -> list[Inferred]:
    return [(operands[0].shape[:-2] + x.shape, x.dtype) for x in body.outputs]


def _infer_scan(*operands: "Node", body: "Graph", states: int, **_: int) -> list[Inferred]:
    length = operands[states].shape[0]
    return [((length + (n < states), *x.shape), x.dtype) for n, x in enumerate(body.outputs)]


# Loops. Each turn of the `body`, which has no checks, works in cache, and threads share the turns.
# This one runs on each matrix of its operands, which are stacked alike.
EACH = marker("each", Kind.OPAQUE, _infer_each)
# The operands are `states` first states, `sequences` with time as their first axis, and constants.
# The body turns states, items and constants into the next states and further results. A state's
# result includes its first value. The rows of states and items are independent samples, and the
# body serves any number of them.
SCAN = marker("scan", Kind.OPAQUE, _infer_scan)


class Target(NamedTuple):
    """What a backend asks of decompositions and passes."""

    has_loops: bool  # or else loops are unrolled, and stacks are taken whole
    query_block: int  # how many queries attention takes at a time
    folds_products: bool = False  # whether its matrix kernel reads windows where they lie


class NamedOp(Primitive):
    """`decompose(node, target)` gives the graph that the node stands for."""

    __slots__ = ("decompose",)

    decompose: Callable[["Node", Target], "Graph"]


class Node:
    """One application of a primitive. It stands in for an array while a function is traced.

    One with several `results` has no value of its own: `RESULT` nodes pick them.
    """

    __slots__ = (
        "base",
        "device",
        "dtype",
        "kind",
        "layout",
        "operands",
        "params",
        "primitive",
        "results",
        "shape",
        "size",
    )

    def __init__(self, primitive: Primitive, *operands: "Node", **params: Any) -> None:
        self.primitive, self.operands, self.params = primitive, operands, params
        inferred = primitive.infer(*operands, **params)
        self.results: Sequence[Inferred] = inferred if type(inferred) is list else ()
        self.shape: Shape
        self.dtype: DType
        self.shape, self.dtype = ((), BOOL) if self.results else inferred
        self.device = "cpu"  # as the traced program sees it; no pass looks at this
        self.kind, self.size = primitive.kind, prod(self.shape)
        # Of a view, so that a long chain of them is never walked.
        self.base: Node | None = operands[0].base or operands[0] if self.kind is Kind.VIEW else None
        self.layout: Any = None  # of a view, once `layout_of` has worked it out

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def on(self, operands: Iterable["Node"]) -> "Node":
        """The same operation on other operands."""
        operands = tuple(operands)
        return self if operands == self.operands else Node(self.primitive, *operands, **self.params)

    def __repr__(self) -> str:
        return f"{self.primitive} {self.dtype}{list(self.shape)}"

    def signature(self) -> tuple[object, ...]:
        """Equal for two nodes that compute the same from the same operands."""
        if self.primitive is CONSTANT:
            return CONSTANT, self.shape, self.dtype, digest(self.params["value"])
        return self.primitive, repr(self.params)


def digest(array: Array) -> int:
    return xxhash.xxh3_128_intdigest(np.ascontiguousarray(array).view(np.uint8).data)


def constant(value: Array) -> Node:
    return Node(CONSTANT, value=np.asarray(value, order="C"))


def postorder(node: Node, known: Container[Node]) -> Iterator[Node]:
    """What `node` needs and is not `known`, operands first. The caller adds each one to `known`."""
    pending = [node]
    while pending:  # a graph may be deeper than Python's stack
        if missing := [x for x in pending[-1].operands if x not in known]:
            pending += missing[::-1]
        elif (ready := pending.pop()) not in known:
            yield ready


def evaluate(node: Node, known: dict[Node, Array]) -> Array:
    """Computes a small expression on NumPy, from the values in `known`, to which it adds."""
    if node not in known:
        with np.errstate(all="ignore"):
            for each in postorder(node, known):
                if each.primitive is CONSTANT:
                    known[each] = each.params["value"]
                else:
                    operands = [known[operand] for operand in each.operands]
                    known[each] = np.asarray(each.primitive.run(np, *operands, **each.params))
    return known[node]


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """`nodes` are in program order. `writes` maps an input to the value that replaces it."""

    nodes: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    writes: Mapping[Node, Node]

    @property
    def results(self) -> list[Node]:
        return [*self.outputs, *self.writes.values()]

    def rewrite(self, rule: Callable[[Node], Node], aliases: Mapping[Node, Node] = {}) -> "Graph":
        """Replaces each node, in order, by what `rule` makes of it, and drops what is unused.

        `rule` sees operands that are already rewritten, and may return a tree of new nodes.
        """
        images: dict[Node, Node] = {}
        ordered: dict[Node, None] = {}

        def place(node: Node) -> None:
            if node not in ordered:
                for operand in node.operands:
                    place(operand)
                ordered[node] = None

        for node in self.nodes:
            if node.primitive is INPUT:
                images[node] = node
            elif aliases.get(node, node) is not node:
                images[node] = images[aliases[node]]
            else:
                images[node] = rule(node.on(images[operand] for operand in node.operands))
            assert (images[node].shape, images[node].dtype) == (node.shape, node.dtype), node
            place(images[node])
        outputs = [images[node] for node in self.outputs]
        writes = {target: images[node] for target, node in self.writes.items()}
        return Graph(list(ordered), self.inputs, outputs, writes).pruned()

    def replaced(self, replacements: Mapping[Node, Node]) -> "Graph":
        """Each replacement is a tree of new nodes on earlier ones of this graph."""
        known, nodes = set(self.nodes), []

        def add(node: Node) -> None:
            if node not in known:
                for operand in node.operands:
                    add(operand)
                known.add(node)
                nodes.append(node)

        for node in self.nodes:
            add(replacements.get(node, node))
            nodes.append(node)
        return replace(self, nodes=nodes).rewrite(lambda node: node, replacements)

    def inlined(self, operands: Sequence[Node]) -> "Graph":
        """The same operations on other inputs, as new nodes."""
        images = dict(zip(self.inputs, operands, strict=True))
        for node in self.nodes:
            if node not in images:
                images[node] = Node(
                    node.primitive, *map(images.__getitem__, node.operands), **node.params
                )
        return Graph(list(images.values()), operands, [images[x] for x in self.outputs], {})

    def unchecked(self) -> "Graph":
        return replace(self, nodes=[x for x in self.nodes if x.primitive is not CHECK]).pruned()

    def pending(self, check: Node) -> list[tuple[Node, Node]]:
        """The writes that the program has made before a check: each target and its value."""
        count = check.params["pending"]
        return list(zip(self.writes, check.operands[len(check.operands) - count :], strict=False))

    def pruned(self) -> "Graph":
        live = {*self.inputs, *self.results}
        for node in reversed(self.nodes):
            if node in live or node.primitive is CHECK:
                live.add(node)
                live.update(node.operands)
        return replace(self, nodes=[node for node in self.nodes if node in live])

    def _flattened(self, describe: Callable[[Node], object]) -> tuple[object, ...]:
        number = {node: position for position, node in enumerate(self.nodes)}.__getitem__
        rows = tuple((describe(node), tuple(map(number, node.operands))) for node in self.nodes)
        ends = self.inputs, self.outputs, self.writes, self.writes.values()
        return rows, *(tuple(map(number, nodes)) for nodes in ends)

    def __eq__(self, other: object) -> bool:
        """Whether the two compute the same in the same way."""
        return isinstance(other, Graph) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        text = repr(self._flattened(Node.signature))
        return f"<graph of {len(self.nodes)} nodes, {xxhash.xxh3_128_hexdigest(text.encode())}>"

    def __reduce__(self) -> tuple[object, ...]:
        """Node by node, since a graph may be deeper than Python's stack."""
        return _unflattened, self._flattened(attrgetter("primitive", "params", "device"))

    def labels(self) -> dict[Node, str]:
        return {node: f"v{position}" for position, node in enumerate(self.nodes)}

    def __str__(self) -> str:
        labels = self.labels()
        lines = [describe(node, labels) for node in self.nodes]
        lines += [f"write {labels[new]} over {labels[old]}" for old, new in self.writes.items()]
        return "\n".join([*lines, "return " + ", ".join(labels[node] for node in self.outputs)])


def _unflattened(rows: Sequence[Any], *ends: Sequence[int]) -> Graph:
    nodes: list[Node] = []
    for (primitive, params, device), operands in rows:
        nodes.append(Node(primitive, *[nodes[n] for n in operands], **params))
        nodes[-1].device = device
    inputs, outputs, targets, values = ([nodes[n] for n in numbers] for numbers in ends)
    return Graph(nodes, inputs, outputs, dict(zip(targets, values, strict=True)))


def describe(node: Node, labels: Mapping[Node, str]) -> str:
    """One line, such as `v5: float32[32, 1] = sum(v4, axes=(1,))`."""
    arguments = [labels[operand] for operand in node.operands]
    if node.primitive is CONSTANT:
        arguments = [str(node.params["value"].item()) if node.size == 1 else "..."]
    elif node.primitive not in (INPUT, CHECK):
        arguments += [
            f"{name}={value!r}" if isinstance(value, Graph | str) else f"{name}={value}"
            for name, value in node.params.items()
        ]
    typed = "" if node.results else f": {node.dtype}{list(node.shape)}"
    return f"{labels[node]}{typed} = {node.primitive}({', '.join(arguments)})"
