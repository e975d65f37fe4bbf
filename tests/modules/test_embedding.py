import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit import functional as F
from tests.helpers import assert_close, assert_equal

TABLE = np.array([[1, -2], [3, 4], [-5, 6], [3, 0]], "float32")


def test_rows_start_normal_and_the_padding_as_zeros():
    weight = nn.Embedding(200, 50, padding_idx=-1).build(0).weight.numpy()
    assert not weight[-1].any()
    assert_close([weight[:-1].mean(), weight[:-1].std()], [0, 1], atol=0.05)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_repeats_add_up_and_the_padding_gets_no_gradient(dtype, mode):
    layer = nn.Embedding.from_pretrained(TABLE, freeze=False, padding_idx=0).to(dtype)
    ids = np.array([[0, 2] * 300 + [3, 3]], "uint8")
    rows, grads = mode(lambda ids: (layer(ids), layer(ids).sum().backward()))(ids)
    assert rows.dtype == grads[layer.weight].dtype == layer.weight.dtype
    assert_equal(rows, TABLE[ids])
    assert_equal(grads[layer.weight][:, 0], [0, 0, 300, 2])


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_outside_the_table_raises(index, mode):
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        mode(nn.Embedding.from_pretrained(TABLE))(np.array([0, index]))


def test_max_norm_shortens_the_rows_that_are_read():
    layer, plain = nn.Embedding.from_pretrained(TABLE, max_norm=2.5), nn.tensor(TABLE)
    assert_close(layer([1, 0]), [[1.5, 2], [1, -2]])
    assert_close(layer.weight, [[1, -2], [1.5, 2], [-5, 6], [3, 0]])
    assert_close(F.embedding(1, plain, max_norm=2.5), [1.5, 2])
    assert_equal(plain, TABLE)


@pytest.mark.parametrize(("pooling", "pool"), [("sum", np.sum), ("mean", np.mean), ("max", np.max)])
def test_bags_of_any_length(pooling, pool):
    rng = np.random.default_rng(0)
    for count in (0, 1, 2, 7, 33):
        ids, cuts = rng.integers(0, 4, count), np.sort(rng.integers(0, count + 1, 4))
        bags = [TABLE[bag[bag != 1]] for bag in np.split(ids, cuts)]
        expected = [pool(bag, 0) if len(bag) else [0, 0] for bag in bags]
        assert_close(F.embedding_bag(ids, TABLE, [0, *cuts], mode=pooling, padding_idx=1), expected)
        padded = np.ones((5, count), int)
        for row, bag in zip(padded, np.split(ids, cuts), strict=True):
            row[: len(bag)] = bag
        assert_close(F.embedding_bag(padded, TABLE, mode=pooling, padding_idx=1), expected)


@pytest.mark.parametrize("inputs", [([[3, 1]],), ([3, 1], [0])])
def test_the_first_of_equal_maxima_gets_the_gradient(inputs):
    layer = nn.EmbeddingBag.from_pretrained(TABLE, freeze=False, mode="max")
    assert_equal(layer(*inputs).sum().backward()[layer.weight], [[0, 0], [0, 1], [0, 0], [1, 0]])


def test_weighted_bags_have_gradients_for_the_table_and_the_weights():
    def pooled(table, factors):
        options = {"mode": "sum", "per_sample_weights": factors, "include_last_offset": True}
        return F.embedding_bag([1, 1, 2, 0], table, [0, 1, 3], sparse=True, **options)

    assert_close(pooled(TABLE, [2.0, 1.0, -1.0, 9.0]), [[6, 8], [8, -2]])
    assert nn.gradcheck(pooled, TABLE, [2.0, 1.0, -1.0, 9.0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.embedding([0.0], TABLE), "expected integers"),
        (lambda: F.embedding(TABLE, [0, 1]), "after the indices"),
        (lambda: F.embedding([0], TABLE, max_norm=-1), "max_norm"),
        (lambda: nn.Embedding(4, 2, padding_idx=4), "padding_idx"),
        (lambda: nn.Embedding(4, 2)([0]), "build"),
        (lambda: nn.Embedding.from_pretrained([1.0]), "rows, width"),
        (lambda: nn.EmbeddingBag(4, 2, mode="min"), "mode"),
        (lambda: F.embedding_bag([0, 1], TABLE), "no offsets"),
        (lambda: F.embedding_bag([[0, 1]], TABLE, [0]), "and offsets"),
        (lambda: F.embedding_bag([0, 1], TABLE, [1]), "rise from 0"),
        (lambda: F.embedding_bag([0, 1], TABLE, [0, 2, 1]), "rise from 0"),
        (lambda: F.embedding_bag([0, 1], TABLE, [0, 3]), "the offsets"),
        (lambda: F.embedding_bag([[0]], TABLE, per_sample_weights=[[1.0]]), 'mode="sum"'),
        (lambda: F.embedding_bag([[0]], TABLE, mode="sum", per_sample_weights=[1.0]), "shape"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(errors.Error, match=message):
        call()
