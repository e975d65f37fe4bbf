"""A buffer that holds a sparse batch."""

import pickle

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from tests.helpers import Holder, assert_close, assert_equal, fingerprint

FIRST = nn.SparseBatch([[0, 3], [2, -1]], 4, [[0.5, 2.0], [4.0, 0.0]])
SECOND = nn.SparseBatch([[1, 1], [3, 0]], 4)


def holding(batch):
    return Holder(graph=nn.Buffer.of(batch))


def test_a_layer_reads_the_current_batch(mode):
    model, layer = holding(FIRST), nn.SparseLinear(4, 3).build(0)
    apply = mode(lambda: layer(model.graph))
    for batch in (FIRST, SECOND, nn.SparseBatch([[2], [1]], 4)):
        model.graph.assign(batch)
        assert_close(apply(), layer(batch))
    assert_equal(model.reset().graph.to_dense(), FIRST.to_dense())


def test_it_is_saved_converted_copied_and_swapped(tmp_path):
    first, second = holding(FIRST), holding(SECOND)
    first.save(tmp_path / "first.safetensors")
    copies = [
        first.copy(),
        first.to("bfloat16", copy=True),
        pickle.loads(pickle.dumps(first)),
        holding(SECOND).load(tmp_path / "first.safetensors"),
        nn.visitors.copy_into(first, holding(SECOND)),
    ]
    nn.visitors.swap(first, second)
    assert copies[1].graph.values.dtype.name == "bfloat16"
    assert_equal(first.graph.to_dense(), SECOND.to_dense())
    for model in (second, *copies):
        assert_equal(model.graph.to_dense(), FIRST.to_dense())


def test_values_are_never_averaged_apart_from_their_indices():
    model = holding(FIRST)
    assert_equal(nn.visitors.average(model, holding(SECOND)).graph.to_dense(), FIRST.to_dense())
    ema = nn.EMA(model, 0.5)
    model.graph.assign(SECOND)
    ema.update()
    assert_equal(ema.model.graph.to_dense(), SECOND.to_dense())


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (np.ones((2, 4)), errors.DTypeError),
        (nn.SparseBatch([[1, 1], [1, 1]], 5), errors.ShapeError),
        (nn.SparseBatch([[1, 1, 1]] * 2, 4), errors.ShapeError),
        (nn.SparseBatch([[1], [1]], 4, [[1e6], [1.0]]), errors.PrecisionError),
    ],
)
def test_assign_refuses_what_does_not_fit(value, error):
    model = holding(FIRST).to("float16")
    before = fingerprint(model)
    with pytest.raises(error):
        model.graph.assign(value)
    assert fingerprint(model) == before


def test_features_out_of_range_never_reach_a_kernel(tmp_path):
    wider = holding(nn.SparseBatch([[0, 8], [1, 1]], 9))
    wider.save(tmp_path / "wider.safetensors")
    with pytest.raises(errors.CheckpointError, match=r"'graph\.size' is 4"):
        holding(FIRST).load(tmp_path / "wider.safetensors")
    with pytest.raises(IndexError, match="8"):
        holding(FIRST).load_state_dict(wider.state_dict()).graph @ np.ones((4, 1))


def test_a_bare_batch_in_a_module_is_refused():
    with pytest.raises(errors.StructureError, match="'graph' is a bare SparseBatch"):
        Holder(graph=FIRST).build()
