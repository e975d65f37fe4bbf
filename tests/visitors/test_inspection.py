"""Summaries, `repr`, watching outputs and naming gradients."""

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit.visitors import named_gradients, watch
from tests.helpers import Classifier, Holder, assert_close, assert_equal, batch, tied_pair


def test_summary_of_an_empty_model():
    model = tied_pair().to("bfloat16").freeze("decoder.bias")
    model.run = nn.State(epoch=3)
    assert [" ".join(line.split()) for line in repr(model.summary()).splitlines()] == [
        "name kind shape dtype bytes notes",
        "encoder.weight Parameter (3, 3) bfloat16 18 empty, tied to decoder.weight",
        "encoder.bias Parameter (3,) bfloat16 6 empty",
        "decoder.bias Parameter (3,) bfloat16 6 empty, frozen",
        "run.epoch Scalar int 3",
        "15 parameters, 12 trainable; 30 bytes with buffers",
    ]


@pytest.mark.parametrize("show", [repr, nn.Module.summary])
def test_names_are_shown_as_text(show):
    keys = ["[bold]a[/bold]", ":smile:", "\x1b[2Jb", "long" * 100]
    text = show(Holder(table={key: nn.Buffer.of(0) for key in keys}))
    assert "\x1b" not in text
    assert all(repr(key)[1:-1] in text for key in keys)


def test_repr_nests_folds_and_shows_ties():
    def block():
        return Holder(width=2, act=abs, inner=Holder(w=nn.Parameter.of([1.0, 2.0])))

    model = Holder(blocks=[block() for _ in range(3)], gain=nn.Buffer((), nn.init.ones))
    model.again = model.blocks[0]
    model.last = Holder(w=nn.Parameter.of([1.0]))
    model.last.freeze().eval()
    assert repr(model).splitlines() == [
        "Holder(",
        "  blocks.0 to blocks.2: 3 x Holder(",
        "    width=2, act=abs",
        "    inner: Holder(w=float32[2])",
        "  )",
        "  gain: float32[] empty",
        "  again: <tied to blocks.0>",
        "  last: Holder(training=False, w=float32[1] frozen)",
        ")",
    ]


def test_repr_of_a_malformed_model_says_why():
    assert "'mask' is a bare ndarray" in repr(Holder(mask=np.ones(2)))


def test_watch_gives_outputs_that_carry_gradients_and_then_stops():
    model, x = Classifier().build(0), batch()[0]
    with watch(model, "layers", "head") as outputs:
        y = model(x)
    model(x + 1)
    assert list(outputs) == ["layers.0", "layers.1", "head"]
    assert_equal(outputs["layers.0"], model.layers[0](x))
    assert_equal(nn.grad(y.sum(), outputs["head"]), np.ones(y.shape))


def test_watch_can_keep_every_call_of_a_shared_module():
    layer = nn.Linear(2, 2).build(0)
    model, x = nn.Sequential(layer, layer), np.ones((1, 2))
    with watch(model, "1", every_call=True) as every, watch(model) as latest:
        y = model(x)
    assert_equal(nn.stack(every["0"]), nn.stack([layer(x), y]))
    assert_equal(nn.stack([latest[""], latest["0"]]), nn.stack([y, y]))


@pytest.mark.parametrize("pattern", ["hea", "head.weight"])
def test_watch_refuses_a_pattern_that_matches_no_module(pattern):
    with pytest.raises(errors.ArgumentError, match="matches nothing"), watch(Classifier(), pattern):
        pass


def test_watch_is_never_stale_under_compile():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU()).build(0)
    around, kept = nn.compile(model), []

    @nn.compile
    def inside(x):
        with watch(model, "0") as outputs:
            model(x)
        kept.append(outputs["0"])
        return outputs

    for value in (1.0, 2.0, 3.0):
        x = np.full((3, 2), value, "float32")
        around(x - 1)
        with watch(model, "0") as outputs:
            around(x)
        assert_close(outputs["0"], model[0](x))
        assert_close(inside(x)["0"], model[0](x))
    with pytest.raises(errors.CompileError):
        kept[0].numpy()


def test_named_gradients_lists_a_tie_once_and_nothing_frozen():
    model = tied_pair().build(0).freeze("encoder.bias")
    grads = model.decoder(model.encoder(np.ones((1, 3)))).sum().backward()
    named = named_gradients(grads, model)
    assert list(named) == ["encoder.weight", "decoder.bias"]
    assert_equal(named["decoder.bias"], np.ones(3))
    with pytest.raises(errors.DTypeError):
        named_gradients(model, grads)
