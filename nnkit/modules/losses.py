"""A loss that holds its settings. The others are only functions."""

from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike
from nnkit.functional.arguments import require_choice
from nnkit.functional.ctc import ctc_loss
from nnkit.functional.losses import Reduction
from nnkit.modules.module import Module


class CTCLoss(Module):
    """Connectionist temporal classification; see `functional.ctc_loss`."""

    def __init__(
        self, blank: int = 0, reduction: Reduction = "mean", zero_infinity: bool = False
    ) -> None:
        require_choice("reduction", reduction, ("mean", "sum", "none"))
        self.blank, self.reduction, self.zero_infinity = blank, reduction, zero_infinity

    def forward(
        self,
        log_probs: TensorLike,
        targets: TensorLike,
        input_lengths: TensorLike,
        target_lengths: TensorLike,
    ) -> Tensor:
        settings = self.blank, self.reduction, self.zero_infinity
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *settings)
