import threading
import weakref

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit import functional as F
from tests.helpers import assert_close, assert_equal


def leaf(values):
    return nn.tensor(values, requires_grad=True)


def test_gradients_are_a_mutable_mapping_by_identity():
    a, b, twin = leaf([3.0]), leaf([4.0]), leaf([3.0])
    gradients = (a * b).backward()
    assert [id(tensor) for tensor in gradients] == [id(a), id(b)]
    assert twin not in gradients
    assert gradients.get(twin) is None
    assert float(gradients.norm()) == 5
    assert float((2 * gradients + gradients / 2)[a]) == 10
    assert float(gradients.pop(a)) == 4
    gradients.setdefault(a, nn.zeros(1))
    assert float(gradients[a]) == 0
    with pytest.raises(KeyError, match="no gradient"):
        gradients[twin]
    with pytest.raises(errors.ShapeError):
        gradients[a] = nn.zeros(2)


def test_into_accumulates():
    x, total = leaf(2.0), nn.Gradients()
    for _ in range(3):
        assert (x * x).backward(into=total) is total
    assert float(total[x]) == 12


def test_the_graph_is_freed_unless_retained():
    x = leaf([1.0])
    hidden = x.exp()
    memory = weakref.ref(hidden._data)
    loss = (hidden * hidden).sum()
    del hidden
    loss.backward(retain_graph=True)
    assert memory() is not None
    loss.backward()
    assert memory() is None
    with pytest.raises(errors.GradientError, match="retain_graph=True"):
        loss.backward()


def test_a_chain_of_100_000_ops_differentiates_and_is_freed():
    x = y = leaf(0.0)
    for _ in range(100_000):
        y = -y
    assert float(y.backward(retain_graph=True)[x]) == 1
    memory = weakref.ref(x)
    del x, y
    assert memory() is None


def test_refilling_a_batch_does_not_change_the_gradient():
    weight, batch = leaf([1.0]), np.array([2.0], "float32")
    loss = (weight * batch).sum()
    batch[:] = 9
    assert_equal(loss.backward()[weight], [2])


def test_grad_nests_to_any_order_and_reaches_intermediates():
    x = leaf(2.0)
    derivative = x**3
    for expected in (12, 12, 6, 0):
        derivative = nn.grad(derivative, x, create_graph=True)
        assert float(derivative) == expected
    hidden = x * 3
    assert_close(nn.stack(nn.grad(hidden * hidden, [hidden, x, leaf(1.0)])), [12, 36, 0])


def test_gradients_come_back_in_each_tensors_dtype():
    x = nn.tensor([1.0], "bfloat16", requires_grad=True)
    assert (x.to("float64") * 2).backward()[x].dtype.name == "bfloat16"


def test_no_grad_holds_for_its_own_thread_only():
    x, seen = leaf(1.0), []
    with nn.no_grad():
        other = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        other.start()
        other.join()
        seen.append((x * 2).requires_grad)
    assert seen == [True, False]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: (leaf([1.0, 2.0]) * 2).backward(), "one element"),
        (lambda: nn.ones(1).backward(), "nothing that requires"),
        (lambda: nn.grad(leaf(1.0) * 2, nn.ones(1)), "requires_grad=True"),
        (lambda: np.exp(leaf(1.0)), "cut this tensor's gradients"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(errors.GradientError, match=message):
        misuse()


def test_tensors_share_nothing_writable_with_numpy():
    array = np.ones(2, "float32")
    tensor = nn.tensor(array)
    array[:] = tensor.numpy()[:] = np.array(tensor)[:] = 5
    assert not np.asarray(tensor).flags.writeable
    assert_equal(tensor, [1, 1])


def test_16_bit_gradients_add_up_in_float32():
    x, total = nn.ones(2, "bfloat16"), nn.Gradients()
    x.requires_grad = True
    for _ in range(1000):
        x.sum().backward(into=total)
    assert_equal(total[x], [1000, 1000])
    uses = [x.sum() if number % 2 else x[0] for number in range(1000)]
    assert_equal(nn.grad(nn.stack(uses).sum(), x), [1000, 500])


@pytest.mark.parametrize("rows", [2, 70_000])
def test_changing_a_list_afterwards_changes_no_gradient(rows):
    x, weight = leaf(np.zeros((rows, 2), "float32")), [1.0, 1.0]
    for _ in range(20):
        loss = F.cross_entropy(x, np.zeros(rows, int), weight, reduction="sum")
    weight[0] = 5.0
    assert_close(nn.grad(loss, x, create_graph=True)[0], [-0.5, 0.5])
