"""What a plan is on every device: a scheduled graph, and whoever holds its inputs."""

from collections.abc import Callable, Sequence

from nnkit.graph.ir import Graph, Node, Target, describe
from nnkit.graph.layouts import base_of
from nnkit.graph.primitives import Array, Kind
from nnkit.graph.schedule.memory import Memory
from nnkit.graph.schedule.steps import Step

NUMPY_TARGET = Target(has_loops=False, query_block=64)
CPU_TARGET = Target(has_loops=True, query_block=64, folds_products=True)
CUDA_TARGET = Target(has_loops=False, query_block=512)  # a GPU wants few, large launches


class Owner:
    """Whoever holds a plan's inputs. `failures` make the error of each check from its evidence."""

    def __init__(self, graph: Graph, failures: Sequence[Callable[..., Exception]]) -> None:
        self.failures = failures
        positions = {node: position for position, node in enumerate(graph.inputs)}
        self.written = [positions[target] for target in graph.writes]

    def unshare(self, inputs: list[Array]) -> None:
        """Replaces each written input that has a holder besides its owner and this list."""
        raise NotImplementedError

    def complete(self, position: int, value: Array) -> None:
        """Makes a write to an input that the plan could not make in place."""
        raise NotImplementedError

    def fail(self, check: Node, values: Sequence[Array]) -> Exception:
        """Makes the writes that came before a failed check, given its operands; gives its error."""
        split = len(values) - check.params["pending"]
        for position, value in zip(self.written, values[split:], strict=False):
            self.complete(position, value)
        number: int = check.params["number"]
        return self.failures[number](*values[1:split])


def in_words(graph: Graph, memory: Memory, tasks: Callable[[Step], int]) -> str:
    labels = graph.labels()

    def place(node: Node, step: Step) -> str:
        if node in step.laid:
            return f" -> into {labels[base_of(step.laid[node])]}"
        if node not in step.stored:
            return ""
        array, offset = memory.places[node]
        if array < len(graph.inputs):
            return f" -> over {labels[graph.inputs[array]]}"
        return " -> returned" if node in graph.outputs else f" -> arena[{offset}:]"

    lines = [describe(x, labels) for x in graph.nodes if x.kind in (Kind.SOURCE, Kind.VIEW)]
    for number, step in enumerate(memory.steps):
        lines.append(f"step {number}, in {tasks(step)} task(s):")
        for node in dict.fromkeys([*step.nodes, *step.stored]):
            labels.setdefault(node, f"v{len(labels)}")
            lines.append(f"  {describe(node, labels)}{place(node, step)}")
    return "\n".join([*lines, f"{len(memory.steps)} steps, {memory.arena_bytes} bytes of arena"])
