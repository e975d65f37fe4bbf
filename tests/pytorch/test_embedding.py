import numpy as np
import pytest

import nnkit as nn
from tests.helpers import assert_close

torch = pytest.importorskip("torch")

MATRIX = np.array([[1, 4, 1], [2, 2, 2], [0, 5, 2]])
VECTOR = np.array([1, 4, 1, 2, 2, 0, 5, 2, 3])
OFFSETS = np.array([0, 3, 3, 5, 9])  # an empty bag, one of padding alone, and one at the end
FACTORS = np.linspace(-1, 2, 9, dtype="float32")


@pytest.mark.parametrize(
    ("name", "settings", "inputs"),
    [
        ("Embedding", {}, [MATRIX]),
        ("Embedding", {"padding_idx": -4, "sparse": True}, [MATRIX]),
        ("Embedding", {"max_norm": 1.5, "norm_type": 1.0, "scale_grad_by_freq": True}, [MATRIX]),
        ("EmbeddingBag", {"padding_idx": 2}, [MATRIX]),
        ("EmbeddingBag", {"mode": "max", "padding_idx": 2}, [MATRIX]),
        ("EmbeddingBag", {"mode": "sum"}, [MATRIX, None, FACTORS.reshape(3, 3)]),
        ("EmbeddingBag", {"padding_idx": 2, "sparse": True}, [VECTOR, OFFSETS]),
        ("EmbeddingBag", {"mode": "max", "padding_idx": 2}, [VECTOR, OFFSETS]),
        ("EmbeddingBag", {"mode": "sum", "include_last_offset": True}, [VECTOR, OFFSETS, FACTORS]),
    ],
)
def test_outputs_gradients_and_weights_match(name, settings, inputs, mode):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(6, 4, **settings)
    ours = getattr(nn, name)(6, 4, **settings).load_state_dict(theirs.state_dict())
    expected = theirs(*(x if x is None else torch.tensor(x) for x in inputs))
    upstream = torch.randn(expected.shape)
    expected.backward(upstream)

    def run(upstream, *inputs):
        output = ours(*inputs)
        return output, (output * upstream).sum().backward()

    output, grads = mode(run)(upstream.numpy(), *inputs)
    assert_close(output, expected.detach())
    assert_close(grads[ours.weight], theirs.weight.grad.to_dense())
    assert_close(ours.weight, theirs.weight.detach())
    with nn.no_grad():
        assert_close(mode(ours)(*inputs), expected.detach())
