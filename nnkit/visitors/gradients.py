"""Names the gradients of a tree."""

from nnkit.autograd.gradients import Gradients
from nnkit.autograd.tensor import Tensor
from nnkit.errors import DTypeError
from nnkit.visitors.members import Tree
from nnkit.visitors.walk import walk


def named_gradients(grads: Gradients, tree: Tree) -> dict[str, Tensor]:
    """The gradient of each field that has one, under the field's first name."""
    if not isinstance(grads, Gradients):
        raise DTypeError(
            f"write named_gradients(loss.backward(), model); got {type(grads).__name__} first"
        )
    return {name: grads[field] for name, field in walk(tree) if field in grads}
