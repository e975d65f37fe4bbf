import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from tests.helpers import Classifier, Holder, assert_close, assert_equal, fingerprint, tied_pair


def mixed():
    return Holder(
        w=nn.Parameter.of([0.0, -np.inf]), count=nn.Buffer.of(2**53 + 1), run=nn.State(name="a")
    )


def test_floats_are_averaged_in_float32_and_the_rest_is_copied(mode):
    model = mixed().to("bfloat16")
    ema = nn.EMA(model, 0.999)
    update = mode(ema.update)
    model.w.assign([1.0, -np.inf])
    model.count.assign(model.count + 2)
    for _ in range(300):
        update()
    model.run.name = "b"
    ema.decay = 1
    update()
    assert ema.model.w.dtype == np.float32
    assert_close(ema.model.w, [1 - 0.999**300, -np.inf])
    assert (int(ema.model.count), ema.model.run.name) == (2**53 + 3, "b")


def test_an_update_in_a_step_sees_that_steps_weights(mode):
    model = Holder(w=nn.Parameter.of([0.0, 0.0]))
    optimizer, ema = nn.optim.SGD(model, 1.0), nn.EMA(model, 0.5)

    @mode
    def step():
        optimizer.step((-model.w.sum()).backward())
        ema.update()

    for expected in (0.5, 1.25, 2.125):
        step()
        assert_equal(ema.model.w, [expected] * 2)
    assert getattr(step, "traces", 1) == 1


def test_the_average_is_a_frozen_copy_in_eval_mode():
    model = tied_pair().build(0)
    average = nn.EMA(model, 0.9).model
    assert average.encoder.weight is average.decoder.weight
    assert (average.training, average.num_parameters(trainable=True)) == (False, 0)
    assert (model.training, model.num_parameters(trainable=True)) == (True, 15)


def test_it_is_saved_and_resumed_as_a_tree(tmp_path):
    def new_run(model):
        return {"model": model, "ema": nn.EMA(model, 0.75)}

    def advance(run, seed):
        run["model"].reset(seed)
        run["ema"].update()

    run, resumed = new_run(Classifier().build(0)), new_run(Classifier())
    advance(run, 1)
    nn.save(run, tmp_path / "run.safetensors")
    nn.load(resumed, tmp_path / "run.safetensors")
    advance(run, 2)
    advance(resumed, 2)
    assert fingerprint(resumed) == fingerprint(run)
    assert nn.visitors.diff(run["model"], run["ema"].model)


@pytest.mark.parametrize("fill", ["the model", "the run", "a reset"])
def test_it_never_averages_in_values_that_the_model_did_not_have(fill):
    model = nn.Linear(2, 2).build(0) if fill == "a reset" else nn.Linear(2, 2)
    ema = nn.EMA(model, 0.9)
    visitor = nn.visitors.reset if fill == "a reset" else nn.visitors.build
    visitor(model if fill == "the model" else [model, ema], 1)
    ema.update()
    assert nn.visitors.diff(model, ema.model) == {}


def test_it_follows_the_models_precision_and_never_narrows():
    model = mixed()
    ema = nn.EMA(model, 0.5)
    nn.visitors.convert([model, ema], "float16")
    ema.update()
    assert ema.model.w.dtype == np.float32
    model.to("float64")
    ema.update()
    assert ema.model.w.dtype == np.float64


def test_bad_input_is_refused():
    model = mixed()
    for decay in (1.5, -0.1, np.nan, "0.9"):
        with pytest.raises(errors.ArgumentError, match="decay"):
            nn.EMA(model, decay)
    ema = nn.EMA(model, 0.5)
    model.extra = nn.Buffer.of(0.0)
    with pytest.raises(errors.StructureError, match="'extra'"):
        ema.update()
