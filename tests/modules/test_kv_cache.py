import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from tests.cuda.conftest import cuda, fake_cuda, install  # noqa: F401 (fixtures)
from tests.helpers import Holder, assert_equal, fingerprint


def tokens(*values, dtype="float32"):
    return nn.tensor(np.reshape(values, (1, 1, -1, 1)), dtype)


def test_it_fills_in_order_until_it_is_full_and_then_changes_nothing(mode):
    cache = nn.KVCache(1, 1, 5, 1)
    append = mode(lambda x: (cache.positions(2), *cache.append(x, -x)))
    _, earlier, _, _ = append(tokens(1, 2))
    positions, keys, values, mask = append(tokens(3, 4))
    assert_equal(earlier, tokens(1, 2, 0, 0, 0))
    assert_equal(keys, tokens(1, 2, 3, 4, 0))
    assert_equal(values, -keys)
    assert_equal(positions, [2, 3])
    assert_equal(mask, np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]], bool))
    before = fingerprint(cache)
    with pytest.raises(errors.OutOfRangeError, match="full: it holds 4 of 5 tokens, and 2 more"):
        append(tokens(5, 6))
    assert fingerprint(cache) == before
    cache.clear()
    _, keys, _, mask = append(tokens(7, 8))
    assert keys.flatten()[mask[-1]].tolist() == [7, 8]
    assert getattr(append, "traces", 1) == 1


def test_a_compiled_step_may_clear_it_and_writes_it_in_place():
    cache = nn.KVCache(1, 1, 5000, 1)
    start = nn.compile(lambda x: cache.clear() or cache.append(x, -x)[1].sum())
    assert [float(start(tokens(n, n))) for n in (1, 2)] == [-2, -4]
    assert (start.traces, int(cache.length)) == (1, 2)
    puts = [line for line in start.explain().splitlines() if "= put(" in line]
    assert ["-> over" in line for line in puts] == [True, True]


def test_tokens_that_are_not_causal_see_each_other():
    _, _, mask = nn.KVCache(1, 1, 3, 1).append(tokens(1, 2), tokens(1, 2), is_causal=False)
    assert mask.tolist() == [[True, True, False]] * 2


def test_it_is_in_no_checkpoint_and_loading_clears_it():
    model = Holder(layer=nn.Linear(1, 1), cache=nn.KVCache(1, 1, 4, 1)).build(0)
    model.cache.append(tokens(1), tokens(1))
    state = model.state_dict()
    assert list(state) == ["layer.weight", "layer.bias"]
    assert int(model.load_state_dict(state).cache.length) == 0


def test_it_follows_the_first_keys_or_its_model(cuda):  # noqa: F811
    key = tokens(1, dtype="bfloat16").to(cuda)
    loose, held = nn.KVCache(1, 1, 4, 1), nn.KVCache(1, 1, 4, 1).build(0)
    Holder(cache=held).to("bfloat16", cuda)
    for cache in (loose, held):
        results = cache.append(key, key)
        assert {x.device for x in (*results, cache.keys, cache.positions(1))} == {cuda}
        assert cache.keys.dtype.name == cache.values.dtype.name == "bfloat16"


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (tokens(1e6), errors.PrecisionError),
        (tokens(np.nan), errors.PrecisionError),
        (tokens(1, 2), errors.ShapeError),
    ],
)
def test_a_value_that_does_not_fit_stores_no_key(value, error):
    cache = nn.KVCache(1, 1, 4, 1).to("float16").build(0)
    assert cache.append(tokens(1), tokens(1))[0].dtype.name == "float32"
    before = fingerprint(cache)
    with pytest.raises(error):
        cache.append(tokens(1), value)
    assert fingerprint(cache) == before


@pytest.mark.parametrize("depth", [None, 2])
def test_a_call_that_fails_after_its_attention_keeps_no_token(depth, mode):
    model = nn.TransformerDecoderLayer(4, 1, 4, dropout=0)
    caches = [nn.KVCache(1, 1, 4, 4) for _ in range(depth or 1)]
    option = {"caches": caches} if depth else {"cache": caches[0]}
    if depth:
        model = nn.TransformerDecoder(model, depth, norm=nn.LayerNorm(5))
    model.build(0)
    x, memory = nn.ones((1, 1, 4)), nn.ones((1, 1, 4 if depth else 5))
    with pytest.raises(errors.ShapeError, match="norm" if depth else "multihead_attn"):
        mode(lambda x: model(x, memory, **option))(x)
    assert [int(cache.length) for cache in caches] == [0] * len(caches)
