"""Lookahead, around any optimizer."""

from dataclasses import replace

from nnkit.errors import ArgumentError
from nnkit.optim.optimizer import Optimizer
from nnkit.optim.rule import require_count, require_range


class Lookahead(Optimizer):
    """After every `k` updates of a weight, keeps only the fraction `alpha` of the way they went.

    It takes `optimizer` over: the two are then one, with the same state, settings and steps.
    """

    def __init__(self, optimizer: Optimizer, k: int = 5, alpha: float = 0.5) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ArgumentError(
                f"expected an optimizer, got {type(optimizer).__name__}; "
                "write Lookahead(nn.optim.Adam(model))"
            )
        rule = optimizer._grouping.default.rule
        if rule.lookahead is not None:
            raise ArgumentError("this optimizer looks ahead already; wrap a new one")
        if not 0 < require_range("alpha", alpha) <= 1:
            raise ArgumentError(f"expected alpha above 0 and at most 1, got {alpha!r}")
        rule = replace(rule, lookahead=(require_count("k", k), float(alpha)))
        optimizer._grouping = optimizer._grouping.around(rule)
        self.__dict__ = vars(optimizer)

    def _fixed(self) -> list[str]:
        return [*super()._fixed(), "k", "alpha"]
