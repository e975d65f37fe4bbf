"""`detect_anomaly`: finds the operation that first makes a NaN."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nnkit.autograd.tensor import Tensor
from nnkit.core.dispatch import check
from nnkit.core.modes import Caller, Watcher, modes, watched_by
from nnkit.core.storage import Storage
from nnkit.core.tape import TapeNode
from nnkit.errors import AnomalyError
from nnkit.ops.logic import isnan

_callers: weakref.WeakKeyDictionary[TapeNode, tuple[Caller, ...]] = weakref.WeakKeyDictionary()


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """A scope in which an operation or gradient that makes a NaN out of none raises `AnomalyError`.

    The error names the operation and the path of its module. Everything runs slowly in it.
    """
    with watched_by(*modes.watchers, _Detector()):
        yield


class _Detector(Watcher):
    def computed(self, name: str, operands: Sequence[Storage], result: Tensor) -> None:
        if isinstance(result._source, TapeNode):
            _callers[result._source] = modes.callers
        _forbid_new_nan(name, [Tensor.wrap(x) for x in operands], result, modes.callers)

    def differentiated(self, node: TapeNode, upstream: Tensor, gradients: Sequence[Tensor]) -> None:
        for gradient in gradients:
            culprit = f"the gradient of {node.name}"
            _forbid_new_nan(culprit, [upstream], gradient, _callers.get(node, ()))


def _forbid_new_nan(
    culprit: str, operands: Sequence[Tensor], result: Tensor, callers: Sequence[Caller]
) -> None:
    def failure() -> AnomalyError:
        error = AnomalyError(f"{culprit} made a NaN, in a result of shape {shape}")
        if callers:
            error.subject = callers[-1]
            callers[0]._locate(error)
        return error

    if result.is_floating:
        shape, innocent = result.shape, ~isnan(result).any()
        for operand in operands:
            innocent = innocent | isnan(operand).any().to(result.device)
        check(innocent, failure)
