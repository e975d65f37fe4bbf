"""Copying into, swapping, averaging and comparing."""

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit.visitors import average, copy_into, diff, swap
from tests.helpers import Classifier, Holder, assert_equal, fingerprint, tied_pair


def sparse(size=5, width=2):
    return nn.Buffer.of(nn.SparseBatch([list(range(width))], size))


def test_copy_into_takes_all_state_and_keeps_the_targets_types():
    source, target = Classifier().build(0), Classifier().to("float64").freeze("head")
    source.temperature = 3.0
    weight = target.head.weight
    assert copy_into(source, target) is target
    assert target.head.weight is weight
    assert weight.frozen
    assert fingerprint(target) == fingerprint(source.to("float64"))
    source.head.weight.assign(0)
    assert weight.numpy().any()


def test_copy_into_names_what_is_empty_or_overflows():
    target = Holder(a=nn.Buffer.of(1.0), b=nn.Buffer.of(1.0)).to("float16")
    with pytest.raises(errors.PrecisionError, match="'b'"):
        copy_into(Holder(a=nn.Buffer.of(2.0), b=nn.Buffer.of(1e6)), target)
    with pytest.raises(errors.EmptyFieldError, match="'b'"):
        copy_into(Holder(a=nn.Buffer.of(2.0), b=nn.Buffer((), nn.init.ones)), target)
    assert float(target.a) == 1


@pytest.mark.parametrize("built", [False, True])
def test_a_second_swap_undoes_the_first_exactly(built):
    first, second = Classifier().build(0), Classifier().to("bfloat16")
    second.temperature = 2.0
    before = fingerprint(first), fingerprint(second.build(1) if built else second)
    swap(first, second)
    assert (fingerprint(second), fingerprint(first)) == before
    swap(first, second)
    assert (fingerprint(first), fingerprint(second)) == before


def test_swap_and_copy_into_run_in_a_step(mode):
    a, b, c = (Holder(x=nn.Buffer.of([value])) for value in (1.0, 2.0, 0.0))

    @mode
    def step():
        swap(a, b)
        copy_into(a, c)

    for expected in ([2, 1, 2], [1, 2, 1], [2, 1, 2]):
        step()
        assert [float(each.x) for each in (a, b, c)] == expected


@pytest.mark.parametrize("move", [swap, copy_into])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nn.Buffer.of([1.0]), nn.Buffer.of([1.0, 2.0])),
        (nn.Buffer.of([1.0]), nn.Buffer.of([1])),
        (nn.Buffer.of([1.0]), nn.Parameter.of([1.0])),
        (nn.Buffer.of([[0.0] * 5]), sparse()),
        (sparse(size=6), sparse()),
        (sparse(width=3), sparse()),
        (nn.State(a=1), nn.State(a=1.0)),
        (nn.State(a=1.0), Holder(a=nn.Buffer.of(1.0))),
    ],
)
def test_a_mismatch_of_kind_or_shape_changes_nothing(move, ours, theirs):
    trees = Holder(good=nn.Buffer.of(1.0), odd=ours), Holder(good=nn.Buffer.of(2.0), odd=theirs)
    before = fingerprint(trees)
    with pytest.raises(nn.Error, match="odd"):
        move(*trees)
    assert fingerprint(trees) == before


def test_a_swap_that_would_lose_a_shared_value_is_refused():
    p, q, r = (nn.Buffer.of(value) for value in (1, 2, 3))
    with pytest.raises(errors.StructureError, match="cannot be swapped"):
        swap([p, q], [q, r])
    swap([p, q], [r, q])
    assert [int(p), int(q), int(r)] == [3, 2, 1]


def test_average_is_exact_in_16_bits_and_takes_integers_from_the_first():
    models = [
        Holder(w=nn.Parameter.of([60000.0, n], "float16"), count=nn.Buffer.of(n + 7))
        for n in range(201)
    ]
    soup = average(*models)
    assert (soup.w.dtype, int(soup.count)) == (np.float16, 7)
    assert_equal(soup.w, [60000, 100])
    assert_equal(models[0].w, [60000, 0])


def test_average_needs_models_with_values():
    with pytest.raises(errors.ArgumentError):
        average()
    with pytest.raises(errors.EmptyFieldError, match=r"'encoder\.weight'"):
        average(tied_pair().build(0), tied_pair())


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], None),
        ([1.0, 2.0, np.inf], [1.5, 0.0, np.inf], ("values", 2.0, 0.0, 2.0)),
        (2**60, 2**60 + 1, ("values", 2**60, 2**60 + 1, 1.0)),
        ([True], [False], ("values", True, False, 1.0)),
        ([1.0], [1.0, 1.0], ("shape", (1,), (2,), None)),
        ([1.0], [1], ("dtype", "float32", "int64", None)),
    ],
)
def test_diff_of_values(ours, theirs, expected):
    assert diff({"x": nn.Buffer.of(ours)}, {"x": nn.Buffer.of(theirs)}).get("x") == expected


def test_diff_has_a_tolerance_that_nan_never_meets():
    first, second = ([nn.Buffer.of(x) for x in row] for row in ([1.0, 1.0], [1.25, np.nan]))
    assert list(diff(first, second, tolerance=0.5)) == ["1"]


def test_diff_of_structures():
    first = tied_pair().build(0)
    second = first.copy()
    assert diff(first, second) == {}
    second.decoder.weight = nn.Parameter.of(first.encoder.weight)
    second.encoder.bias = nn.Buffer.of(first.encoder.bias)
    second.decoder.bias = nn.Parameter((3,), nn.init.ones)
    first.run, second.run = nn.State(epoch=1), nn.State(epoch=2, best=0.0)
    assert {name: found.what for name, found in diff(first, second).items()} == {
        "encoder.weight": "ties",
        "decoder.weight": "ties",
        "encoder.bias": "kind",
        "decoder.bias": "emptiness",
        "run.epoch": "values",
        "run.best": "presence",
    }


def test_average_does_not_blend_what_is_never_saved():
    first, second = nn.KVCache(1, 1, 2, 1).build(), nn.KVCache(1, 1, 2, 1).build()
    first.append(np.ones((1, 1, 1, 1)), np.ones((1, 1, 1, 1)))
    assert fingerprint(average(first, second)) == fingerprint(first)


def test_a_mismatch_of_large_trees_is_told_briefly():
    with pytest.raises(errors.StructureError, match="and 180 more"):
        copy_into([nn.Linear(1, 1) for _ in range(100)], [])
