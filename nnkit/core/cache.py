"""The trace cache: traces a pure function once for each kind of call, and picks its executor.

Large primitives and their gradient rules, composite ops and each parameter's update all come here.
The executor depends only on sizes, except that a small call is traced once it has come often
enough. That gives the same bits as op by op, so no result depends on what ran before.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from nnkit.backends.allocation import Workspace
from nnkit.backends.devices import kernels_allowed
from nnkit.backends.numpy_executor import script
from nnkit.backends.plans import CPU_TARGET, NUMPY_TARGET, Owner
from nnkit.core.modes import modes, no_grad, tracing, watched_by
from nnkit.core.storage import TensorBase
from nnkit.core.tracing import Trace, Untraceable
from nnkit.errors import Error
from nnkit.graph import primitives
from nnkit.graph.dtypes import is_supported
from nnkit.graph.ir import INPUT, Graph, Node, Target
from nnkit.graph.primitives import Array, Kind, Primitive
from nnkit.interrupts import imported

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

Function: TypeAlias = Callable[..., Sequence["Tensor"]]
Run: TypeAlias = Callable[[list[Array]], list[Any]]

# The elements from which kernels repay the milliseconds that each new shape takes to plan.
LARGE_PRIMITIVE = 1 << 17
LARGE_COMPOSITE = 1 << 14  # also for a primitive that takes NumPy long for each element
LARGE_WINDOWED = 1 << 10  # for a composite that works on windows, on channels or in a loop
CALLS_BEFORE_SCRIPTING = 16
_MOST_ENTRIES = 4096
_SLOW_IN_NUMPY = (
    primitives.matmul,  # which would also start a second pool of threads
    primitives.sparse_matmul,
    primitives.sparse_outer,
    primitives.scatter_add,
)
_SIMPLE_SETTINGS = frozenset({type(None), bool, int, str})
_LONGEST_SETTING = 16


class Executor(enum.Enum):
    OP_BY_OP = "the function is simply called"
    NUMPY = "a script of NumPy calls"
    NATIVE = "a plan of generated kernels"


class Entry(NamedTuple):
    """`run` takes the arrays of the tensors among the arguments, and uses up that list.

    If it is to overwrite some, it gives a C call that does so, for a caller who has seen that they
    are not shared. `dry_run` then makes its checks, and writes nothing.
    """

    function: Any
    executor: Executor
    run: Run
    dry_run: Run | None = None


_entries: dict[object, Any] = {}
# Gives the `Entry` for a kind of call; False if it goes op by op; None if that is not decided.
find: Callable[[object], Any] = _entries.get
_calls: Counter[object] = Counter()
_workspace = Workspace()
_forced: tuple[Executor | None, list[tuple[str, Executor]]] | None = None


def threshold_of(primitive: Primitive) -> float:
    """The size of an operand from which the primitive's kernel is used."""
    if primitive.kind is Kind.VIEW or primitive is primitives.argsort:
        return inf
    return LARGE_COMPOSITE if primitive in _SLOW_IN_NUMPY else LARGE_PRIMITIVE


def choose(key: object, is_large: bool) -> Executor:
    """The one place that decides how a new kind of call runs."""
    if not kernels_allowed():
        return Executor.OP_BY_OP
    if _forced is not None and _forced[0] is not None:
        return _forced[0]
    if is_large:
        return Executor.NATIVE
    if len(_calls) >= _MOST_ENTRIES:
        _calls.clear()
    _calls[key] += 1
    return Executor.NUMPY if _calls[key] > CALLS_BEFORE_SCRIPTING else Executor.OP_BY_OP


def add(
    key: object,
    executor: Executor,
    function: Function,
    arguments: Sequence[Any],
    *,
    overwrites: int = 0,
    checks: bool = True,
) -> Entry | None:
    """Traces `function(*arguments)` for the calls that have this key. None means op by op.

    The function reads no tensor's value. If it `overwrites` that many of its last arguments, it
    returns their new values. Without `checks`, those are known to pass.
    """
    if executor is Executor.OP_BY_OP:
        return None
    entry, is_native = None, executor is Executor.NATIVE
    try:
        trace, graph = _traced(function, arguments, CPU_TARGET if is_native else NUMPY_TARGET)
    except (Error, Untraceable):  # op by op gives the error, or can use a tensor as a setting
        pass
    else:
        graph = graph if checks else graph.unchecked()
        if not is_native:
            if not trace.has_large_ops and _is_small(graph):
                entry = Entry(function, executor, script(graph, trace.failures, trace.late))
        elif overwrites:
            writes = dict(zip(graph.inputs[-overwrites:], graph.outputs, strict=True))
            dry_run = (
                _plan(replace(graph, outputs=[]).pruned(), trace).run if trace.failures else None
            )
            graph = replace(graph, outputs=[], writes=writes).unchecked()
            plan = _plan(graph, trace, is_guarded=False)
            entry = None if plan.pauses else Entry(function, executor, plan.prepared, dry_run)
        elif _computes(graph):
            entry = Entry(function, executor, _plan(graph, trace).run)
    if entry and _forced is not None:
        entry = _logging(entry, _forced[1])
    _keep(key, entry or False)
    return entry


def native(key: object, function: Function, arguments: Sequence[Any], **options: Any) -> Any:
    """The entry of a call that is large, if it has one."""
    entry = find(key) if kernels_allowed() else False
    if entry is None:
        entry = add(key, choose(key, is_large=True), function, arguments, **options)
    return entry


def run(function: Function, *arguments: Any) -> Sequence[Tensor]:
    """The results of a call that is large, and that records no gradients."""
    if modes.trace is None and not modes.watchers and (call := describe(arguments, [function])):
        key, _, arrays = call
        if entry := native(key, function, arguments):
            return [TensorBase.wrap(np.asarray(array)) for array in entry.run(arrays)]
    return function(*arguments)


def decomposition(
    key: object, function: Function, arguments: Sequence[Any], target: Target
) -> tuple[Function, Graph]:
    """The graph of a named op, with the function that was traced for it."""
    found: tuple[Function, Graph] | None = _entries.get((key, target))
    if found is None:
        trace, graph = _traced(function, arguments, target)
        if trace.failures:
            raise Untraceable("a check needs its place among the writes of the whole program")
        _keep((key, target), found := (function, graph))
    return found


def _traced(function: Function, arguments: Sequence[Any], target: Target) -> tuple[Trace, Graph]:
    trace = Trace(target)

    def stand_in(argument: Any) -> Any:
        if not isinstance(argument, TensorBase):
            return argument
        data, strides = argument._data, None
        if type(data) is np.ndarray:
            strides = tuple(stride // data.itemsize for stride in data.strides)
        node = Node(INPUT, shape=data.shape, dtype=data.dtype, strides=strides)
        return TensorBase.wrap(trace.argument(node))

    with tracing(trace), no_grad(), watched_by():
        results = function(*map(stand_in, arguments))
        return trace, trace.graph([trace.read(x) for x in results])


def _computes(graph: Graph) -> bool:
    """If it only takes views, a plan would copy what costs nothing."""
    is_counted = any(x.primitive is primitives.arange for x in graph.outputs)
    return is_counted or any(x.kind not in (Kind.SOURCE, Kind.VIEW) for x in graph.nodes)


def _is_small(graph: Graph) -> bool:
    """Whether each of its operations would run on NumPy by itself too."""
    return all(
        x.size < threshold_of(node.primitive)
        for node in graph.nodes
        for x in (node, *node.operands)
    )


def _plan(graph: Graph, trace: Trace, is_guarded: bool = True) -> Any:
    plans = imported("nnkit.backends.cpu.plan")  # and LLVM
    return plans.Plan(graph, _workspace, Owner(graph, trace.failures), is_guarded)


def _keep(key: object, value: object) -> None:
    if len(_entries) >= _MOST_ENTRIES:
        for oldest in list(_entries)[: _MOST_ENTRIES // 8]:
            _entries.pop(oldest, None)
    _entries[key] = value


@contextmanager
def forced(executor: Executor | None) -> Iterator[list[tuple[str, Executor]]]:
    """For tests: a scope with an empty cache, in which every call takes this executor if it can.

    With None, each takes its usual one. The scope gives a list, to which each run of an entry adds
    the function's name and the executor.
    """
    global _forced
    outer = dict(_entries), _forced
    _entries.clear()
    _calls.clear()
    _forced = executor, []
    try:
        yield _forced[1]
    finally:
        _entries.clear()
        _entries.update(outer[0])
        _forced = outer[1]


def _logging(entry: Entry, log: list[tuple[str, Executor]]) -> Entry:
    name = getattr(entry.function, "func", entry.function).__name__

    def run(arrays: list[Array]) -> list[Any]:
        log.append((name, entry.executor))
        return entry.run(arrays)

    return entry._replace(run=run)


# Keys


class WeakTensor(TensorBase):
    """A NumPy array among the arguments, which has yet to take its dtype from a tensor."""

    __slots__ = ()
    is_weak = True

    def _refuse(self, *_: object) -> NoReturn:
        raise Untraceable("an array is used as a setting")

    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __iter__ = __getitem__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = _refuse
    __rtruediv__ = __pow__ = _refuse
    __hash__ = TensorBase.__hash__


def describe(
    arguments: Sequence[Any], key: list[object]
) -> tuple[object, list[TensorBase], list[Array]] | None:
    """Completes `key`, which is equal for calls that one trace serves; then the tensors and arrays.

    Gives None unless each argument is on the CPU, or is a small setting.
    """
    tensors, arrays = [], []
    for argument in arguments:
        if type(argument) in _SIMPLE_SETTINGS:
            key += type(argument), argument
            continue
        if type(argument) is np.ndarray and is_supported(argument.dtype):
            argument = WeakTensor._holding(_kept(argument))
        data = getattr(argument, "_data", None)
        if type(data) is np.ndarray and isinstance(argument, TensorBase):
            key += data.shape, data.strides, data.dtype, argument.is_weak, argument._tracked
            tensors.append(argument)
            arrays.append(data)
        elif setting := setting_key(argument):
            key.append(setting)
        else:
            return None
    return tuple(key), tensors, arrays


def _kept(array: Array) -> Array:
    """The array as a kernel can read it, and as a backward pass will still find it."""
    is_readable = array.flags.aligned and array.dtype.isnative
    if array.size >= LARGE_PRIMITIVE and is_readable and not modes.grad_enabled:
        return array
    # In the order of a tensor made from it, which decides how NumPy rounds a sum.
    return array.astype(array.dtype.newbyteorder("="), order="C")


def setting_key(setting: object) -> object:
    """Equal for settings that act alike; None for what is no small constant."""
    kind = type(setting)
    if kind in _SIMPLE_SETTINGS or isinstance(setting, np.dtype):
        return kind, setting
    if kind is float or issubclass(kind, np.generic):
        return kind, setting or str(setting)  # the sign of a zero counts
    if isinstance(setting, tuple | list) and len(setting) <= _LONGEST_SETTING:
        items = tuple(map(setting_key, setting))
        return None if None in items else (kind, items)
    return None
