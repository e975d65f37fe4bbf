"""The traced graph: a pure function from input arrays to result arrays, with checks on the way."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import xxhash

from nnkit.graph.dtypes import BOOL, DType
from nnkit.graph.primitives import Array, Kind, Primitive, Shape


def marker(name: str, kind: Kind, infer: Callable[..., tuple[Shape, DType]]) -> Primitive:
    """A primitive with no array definition."""

    def run(xp: Any, *arrays: Array, **params: Any) -> Array:
        raise AssertionError(f"{name} exists only in graphs")

    return Primitive(name, kind, run, infer)


# An input is contiguous unless it has `strides`, which count elements.
INPUT = marker("input", Kind.SOURCE, lambda shape, dtype, strides=None: (shape, dtype))
CONSTANT = marker("constant", Kind.SOURCE, lambda value: (value.shape, value.dtype))
# Stops the run if its first operand is false. Then comes evidence for the error message, and last
# the values that the program has so far assigned to the `pending` inputs.
CHECK = marker("check", Kind.OPAQUE, lambda *operands, number, pending: ((), BOOL))


class Node:
    """One application of a primitive. It stands in for an array while a function is traced."""

    __slots__ = (
        "base",
        "device",
        "dtype",
        "kind",
        "layout",
        "operands",
        "params",
        "primitive",
        "shape",
        "size",
    )

    def __init__(self, primitive: Primitive, *operands: "Node", **params: Any) -> None:
        self.primitive, self.operands, self.params = primitive, operands, params
        self.shape, self.dtype = primitive.infer(*operands, **params)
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


class Graph(NamedTuple):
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
        return self._replace(nodes=nodes).rewrite(lambda node: node, replacements)

    def pruned(self) -> "Graph":
        live = {*self.inputs, *self.results}
        for node in reversed(self.nodes):
            if node in live or node.primitive is CHECK:
                live.add(node)
                live.update(node.operands)
        return self._replace(nodes=[node for node in self.nodes if node in live])

    def signature(self) -> list[object]:
        """Equal for two graphs that compute the same in the same way."""
        number = {node: position for position, node in enumerate(self.nodes)}
        return [
            *((node.signature(), [number[x] for x in node.operands]) for node in self.nodes),
            [number[node] for node in (*self.inputs, *self.writes, *self.results)],
        ]

    def labels(self) -> dict[Node, str]:
        return {node: f"v{position}" for position, node in enumerate(self.nodes)}

    def __str__(self) -> str:
        labels = self.labels()
        lines = [describe(node, labels) for node in self.nodes]
        lines += [f"write {labels[new]} over {labels[old]}" for old, new in self.writes.items()]
        return "\n".join([*lines, "return " + ", ".join(labels[node] for node in self.outputs)])


def describe(node: Node, labels: Mapping[Node, str]) -> str:
    """One line, such as `v5: float32[32, 1] = sum(v4, axes=(1,))`."""
    arguments = [labels[operand] for operand in node.operands]
    if node.primitive is CONSTANT:
        arguments = [str(node.params["value"].item()) if node.size == 1 else "..."]
    elif node.primitive not in (INPUT, CHECK):
        arguments += [f"{name}={value}" for name, value in node.params.items()]
    typed = f"{labels[node]}: {node.dtype}{list(node.shape)}"
    return f"{typed} = {node.primitive}({', '.join(arguments)})"
