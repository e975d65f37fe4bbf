"""Collects the outputs of chosen modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nnkit.autograd.tensor import Tensor
from nnkit.core.conversion import snapshot
from nnkit.core.modes import Caller, Watcher, modes, watched_by
from nnkit.fields.stateful import Stateful
from nnkit.visitors.members import Tree
from nnkit.visitors.names import select_modules
from nnkit.visitors.walk import walk


@contextmanager
def watch(tree: Tree, *patterns: str, every_call: bool = False) -> Iterator[dict[str, Any]]:
    """A scope that gives a dict, from the name of each matching module to its latest output.

    With `every_call`, each name has a list of outputs. No pattern watches every module. Outputs
    keep their gradients. Only this thread's calls are seen, and compiled functions that it calls
    meanwhile run uncompiled. Inside a compiled function, the outputs can be used or returned.
    """
    modules = dict(walk(tree, of=Stateful))
    chosen = select_modules(tree, patterns) if patterns else modules
    collector = _Collector({id(modules[name]): name for name in chosen}, every_call)
    with watched_by(*modes.watchers, collector):
        yield collector.outputs


class _Collector(Watcher):
    def __init__(self, names: dict[int, str], every_call: bool) -> None:
        self.names, self.every_call = names, every_call
        self.outputs: dict[str, Any] = {}

    def returned(self, caller: Caller, output: object) -> None:
        name = self.names.get(id(caller))
        if name is None:
            return
        output = snapshot(output) if isinstance(output, Tensor) else output
        if self.every_call:
            self.outputs.setdefault(name, []).append(output)
        else:
            self.outputs[name] = output
