"""PyTorch's objects, captured by a compiled function."""

import pytest

import nnkit as nn
from nnkit import errors

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    "read",
    [nn.tensor, nn.from_dlpack, torch.Tensor.tolist, lambda t: t.numpy(), lambda t: t[0].item()],
)
def test_a_tensor_that_is_changed_in_place_is_followed(read):
    gain = torch.ones(1)
    compiled = nn.compile(lambda x: x * read(gain))
    assert [compiled(nn.ones(1)).item() for _ in range(2)] == [1, 1]
    gain.mul_(2)
    assert (compiled(nn.ones(1)).item(), compiled.traces) == (2, 2)


@pytest.mark.parametrize("draw", [lambda t: torch.rand(1), lambda t: t.clone().uniform_()])
def test_its_randomness_is_refused(draw):
    like = torch.ones(1)
    with pytest.raises(errors.CompileError, match=r"test_guards\.py, line"):
        nn.compile(lambda x: x * (draw(like).item() > 1e-9))(nn.ones(1))
