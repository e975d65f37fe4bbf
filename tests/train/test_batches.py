import threading

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import nnkit as nn
from nnkit import errors
from nnkit.train import Batches, split
from tests.helpers import assert_equal

TABLE = np.arange(30, dtype="float32").reshape(10, 3) % 7
LABELS = [9, 3, 0, 1, 2, 8, 7, 6, 5, 4]


class DataSet:
    def __init__(self, item, size=10):
        self.item, self.size = item, size

    def __len__(self):
        return self.size

    def __getitem__(self, position):
        assert type(position) is int
        return self.item(position)


def mapped(folder):
    np.save(folder / "table.npy", TABLE)
    return np.load(folder / "table.npy", mmap_mode="r")


def sparse_row(position):
    (indices,) = TABLE[position].nonzero()
    return nn.SparseBatch(indices, 3, TABLE[position, indices])


KINDS = {
    "array": lambda _: TABLE,
    "strided": lambda _: np.asfortranarray(TABLE),
    "memory map": mapped,
    "tensor": lambda _: nn.tensor(TABLE, requires_grad=True),
    "lists": lambda _: TABLE.tolist(),
    "data frame": lambda _: pd.DataFrame(TABLE, index=LABELS),
    "nullable frame": lambda _: pd.DataFrame(TABLE, index=LABELS).astype({0: "Int64"}),
    "column of rows": lambda _: pd.Series(list(TABLE), index=[0] * len(TABLE)),
    "sparse batch": lambda _: nn.SparseBatch.from_scipy(scipy.sparse.csr_array(TABLE)),
    "sparse matrix": lambda _: scipy.sparse.coo_array(TABLE),
    "data set": lambda _: DataSet(TABLE.__getitem__),
    "data set of tensors": lambda _: DataSet(nn.tensor(TABLE).__getitem__),
    "data set of sparse rows": lambda _: DataSet(sparse_row),
}


def dense(column):
    return column.to_dense() if isinstance(column, nn.SparseBatch) else column


def numbers(batches):
    return [batch[0].tolist() for batch in batches]


def counting(size=10, **options):
    return Batches(np.arange(size), **{"batch_size": 4} | options)


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_every_kind_is_read_by_position(make, tmp_path, plain):
    whole = make(tmp_path), pd.Series(range(10), index=LABELS)
    rest, held = split(*whole, fraction=0.3, seed=1)
    seen = []
    for arrays in (whole, rest, held):
        seen.append([])
        for rows, positions in Batches(*arrays, batch_size=4, shuffle=True):
            assert_equal(dense(rows), TABLE[positions])
            seen[-1] += positions.tolist()
    assert sorted(seen[0]) == sorted(seen[1] + seen[2]) == [*range(10)]
    assert len(seen[2]) == 3
    assert_equal(dense(held[0][1]), TABLE[held[1][1]])


def test_tuples_become_columns_and_dicts_stay_dicts():
    dataset = DataSet(lambda n: ({"row": TABLE[n], "pair": (n, -n)}, n))
    first, labels = next(iter(Batches(dataset, batch_size=2)))
    assert_equal(first["row"], TABLE[:2])
    assert [x.tolist() for x in (*first["pair"], labels)] == [[0, 1], [0, -1], [0, 1]]


def test_a_batch_is_a_copy():
    batches = counting()
    for (batch,) in batches:
        batch[:] = 0
    assert numbers(batches) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize(
    ("size", "drop_last", "sizes"), [(10, True, [4, 4]), (8, True, [4, 4]), (3, False, [3])]
)
def test_lengths(size, drop_last, sizes):
    batches = counting(size, drop_last=drop_last)
    assert len(batches) == batches.remaining == len(sizes)
    assert [(len(x), int(batches.samples)) for (x,) in batches] == [(n, n) for n in sizes]


def test_orders_follow_the_seed_and_the_epoch():
    def orders(**options):
        batches = counting(50, shuffle=True, **options)
        return numbers(batches), numbers(batches)

    first, second = orders(seed=0)
    assert first != second
    assert orders(seed=0) == (first, second) != orders(seed=-1)
    nn.seed(3)
    drawn = orders()
    assert drawn != orders()
    nn.seed(3)
    assert drawn == orders()
    held = [split(np.arange(50), fraction=0.2, seed=seed)[1][0].tolist() for seed in (0, 0, 1)]
    assert held[0] == held[1] != held[2]


@pytest.mark.parametrize("prefetch", [0, 2, 9])
@pytest.mark.parametrize("taken", range(4))
def test_an_iteration_is_the_rest_of_the_epoch_after_a_load_too(taken, prefetch, tmp_path):
    batches = counting(shuffle=True, prefetch=prefetch)
    epoch = numbers(batches.whole())
    assert [next(iter(batches))[0].tolist() for _ in range(taken)] == epoch[:taken]
    nn.save(batches, tmp_path / "data.safetensors")
    other = counting(shuffle=True)
    nn.load(other, tmp_path / "data.safetensors")
    assert numbers(other) == numbers(batches) == epoch[taken:]
    assert (other.epoch, other.position) == (1, 0)
    assert numbers(other) == numbers(batches)
    assert [name for name, _ in nn.walk(batches)] == ["seed", "epoch", "position"]


def test_prefetch_reads_ahead_in_another_thread_and_fails_in_turn():
    reached, threads = threading.Event(), set()

    def item(position):
        threads.add(threading.current_thread())
        if position == 4:
            reached.set()
            raise KeyError("unreadable")
        return position

    batches = Batches(DataSet(item), batch_size=2)
    iterator = iter(batches)
    next(iterator)
    assert reached.wait(30)
    assert next(iterator)[0].tolist() == [2, 3]
    with pytest.raises(KeyError, match="unreadable"):
        next(iterator)
    assert batches.position == 4
    (thread,) = threads - {threading.current_thread()}
    thread.join(30)
    assert not thread.is_alive()


def test_a_data_set_that_draws_is_not_read_ahead():
    batches = Batches(DataSet(lambda _: nn.random.normal(1)), batch_size=2)
    nn.seed(0)
    assert [nn.rng.tolist()[1] for _ in batches] == [2, 4, 6, 8, 10]


def test_a_compiled_function_reads_the_weight_of_each_batch():
    batches = counting()
    weight = nn.compile(lambda: batches.samples + 0)
    assert [int(weight()) for _ in batches] == [4, 4, 2]
    assert weight.traces == 1


def nested():
    batches = counting()
    return [numbers(batches) for _ in batches]


def loaded_from_longer_data():
    longer, batches = counting(30, batch_size=20), counting()
    next(iter(longer))
    nn.visitors.copy_into(longer, batches)
    return numbers(batches)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Batches(TABLE, TABLE[1:], batch_size=2), r"lengths \[10, 9\]"),
        (lambda: Batches(batch_size=2), "at least one"),
        (lambda: counting(0), "at least one"),
        (lambda: Batches({"x": TABLE}, batch_size=2), "got dict"),
        (lambda: Batches(iter(TABLE), batch_size=2), "__len__ and __getitem__"),
        (lambda: counting(batch_size=0), "batch_size"),
        (lambda: counting(seed=0.5), "integer seed"),
        (lambda: counting(3, drop_last=True), "leaves no batch"),
        (lambda: numbers(Batches([[1], [1, 2]], batch_size=2)), "one shape"),
        (lambda: split(TABLE, fraction=0.01), "on each side"),
        (lambda: split(TABLE, fraction=3), "on each side"),
        (nested, r"\.whole\(\)"),
        (loaded_from_longer_data, "other data"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(errors.Error, match=message):
        mistake()
