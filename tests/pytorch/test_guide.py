"""Each pair in the guide's table of tensor spellings gives one result in both libraries."""

import re
from pathlib import Path

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from nnkit.errors import spellings
from tests.helpers import assert_close

torch = pytest.importorskip("torch")

GUIDE = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text("utf-8")
SECTION = GUIDE.partition("\n## Tensors\n")[2].partition("\n## ")[0]
PAIRS = [
    pair
    for row in re.findall(r"^\| (`.*) \| (.*) \|$", SECTION, re.M)
    for pair in zip(*(re.findall("`(.*?)`", cell) for cell in row), strict=True)
]


# Names that `spellings` answers with an expression: PyTorch's call, and that expression.
HINTS = {
    "unsqueeze": ("t.unsqueeze(axis)", "t.expand_dims(axis)"),
    "movedim": ("t.movedim(source, destination)", "t.moveaxis(source, destination)"),
    "chunk": ("t.chunk(count, axis)", "t.split(sections=count, axis=axis)"),
    "unbind": ("t.unbind(axis)", "tuple(t.moveaxis(axis, 0))"),
    "narrow": ("t.narrow(1, start, length)", "t[:, start:][:, :length]"),
    "repeat_interleave": ("t.repeat_interleave(count, axis)", "t.repeat(count, axis=axis)"),
    "gather": ("t.gather(axis, indices)", "t.take_along_axis(indices, axis=axis, broadcast=False)"),
    "take_along_dim": ("t.take_along_dim(indices, 1)", "t.take_along_axis(indices, axis=axis)"),
    "masked_select": ("t.masked_select(mask)", "t[mask.broadcast_to(t.shape)]"),
    "masked_fill": ("t.masked_fill(mask, value)", "nn.where(mask, value, t)"),
    "nonzero": ("t.nonzero()", "nn.stack(nn.nonzero(t), axis=1)"),
    "clamp": ("t.clamp(min, max)", "t.clip(min, max)"),
    "amax": ("t.amax(axis)", "t.max(axis)"),
    "dot": ("a.dot(b)", "a @ b"),
    "pow": ("a.pow(b)", "a ** b"),
    "isclose": ("a.isclose(b)", "np.isclose(a.numpy(), b.numpy())"),
    "softmax": ("t.softmax(axis)", "nn.functional.softmax(t, axis=axis)"),
    "log_softmax": ("t.log_softmax(axis)", "nn.functional.log_softmax(t, axis=axis)"),
    "multinomial": ("p.multinomial(1)", "nn.random.categorical(p.log())[..., None]"),
    "bernoulli": ("p.bernoulli()", "nn.random.bernoulli(p).to(p.dtype)"),
    "expand": ("t.expand(shape)", "t.broadcast_to(shape)"),
    "new_full": ("t.new_full(shape, value)", "nn.full(shape, value, t.dtype, t.device)"),
    "scatter_add_": (
        "t.scatter_add_(axis, indices, values)",
        "t.scatter_add(indices, values, axis, broadcast=False)",
    ),
    "randn_like": (
        "torch.randn_like(t)",
        "nn.random.normal(t.shape, dtype=t.dtype, device=t.device)",
    ),
    "rand_like": (
        "torch.rand_like(t)",
        "nn.random.uniform(t.shape, dtype=t.dtype, device=t.device)",
    ),
}
RANDOM = np.random.default_rng(0)


def samples(*shape, dtype="float32"):
    return (RANDOM.random(shape) * 3).astype(dtype)


def indices(*shape):
    return RANDOM.integers(3, size=shape)


MATRICES = {"x": samples(3, 4), "y": samples(3, 4), "index": indices(3, 4)}


@pytest.mark.parametrize(("theirs", "ours"), PAIRS)
def test_spellings(theirs, ours):
    assert_same_result(theirs, ours, array=MATRICES["x"], tensors=MATRICES)


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        *(
            (name, changed)
            for name in ("gather", "scatter_add")
            for changed in (
                {"index": indices(2, 1)},
                {"index": indices(1, 3)},
                {"x": samples(3, 4, 5), "y": samples(3, 7, 2), "index": indices(2, 6, 1)},
            )
        ),
        ("equal", {"x": np.ones((3, 4)), "y": np.ones(4)}),
        ("equal", {"y": MATRICES["x"]}),
        ("multinomial", {"x": samples(4)}),
        ("repeat(2, 1)", {"x": samples(4)}),
        ("split(2", {"x": samples(3, 5)}),
        ("sort", {"x": np.ones((3, 4))}),
        ("max(dim", {"x": np.ones((3, 4))}),
    ],
)
def test_spellings_on_other_shapes_and_on_ties(name, changed):
    (pair,) = [pair for pair in PAIRS if f".{name}" in pair[0]]
    assert_same_result(*pair, tensors=MATRICES | changed)


@pytest.mark.parametrize("name", HINTS)
def test_hints(name):
    theirs, ours = HINTS[name]
    assert ours in (spellings.PACKAGE | spellings.TENSOR)[name]
    t = samples(4, 4, 4, dtype="float64").round()
    tensors = {"t": t, "values": t + 1, "indices": indices(1, 3, 1), "mask": t[0, 0] > 1}
    tensors |= {"a": samples(4), "b": samples(4), "p": samples(2, 3) / 3}
    settings = {"axis": 1, "source": 0, "destination": -1, "count": 2, "start": -2, "length": 2}
    settings |= {"value": 0.5, "min": 1, "max": 2, "shape": (2, 4, 4, 4)}
    assert_same_result(theirs, ours, tensors, **settings)


def test_the_hint_for_adding_rows():
    ours = "t.index_add(axis, indices, values)"
    assert ours in spellings.TENSOR["index_add_"]
    tensors = {"t": samples(3, 4), "indices": indices(5), "values": samples(5, 4)}
    assert_same_result("t.index_add_(axis, indices, values)", ours, tensors, axis=0)


@pytest.mark.parametrize("axis", [0, 1])
def test_gather_and_scatter_add_give_pytorchs_gradients(axis, mode):
    arrays, index = [samples(3, 4), samples(2, 1)], indices(2, 1)
    x, y = (torch.tensor(array, requires_grad=True) for array in arrays)
    at = torch.tensor(index)
    loss = x.scatter_add(axis, at, y).square().sum() + x.gather(axis, at).exp().sum()

    def gradients(x, y):
        added = x.scatter_add(index, y, axis, broadcast=False)
        taken = x.take_along_axis(index, axis, broadcast=False)
        return nn.grad(added.square().sum() + taken.exp().sum(), [x, y])

    ours = mode(gradients)(*(nn.tensor(array, requires_grad=True) for array in arrays))
    for got, wanted in zip(ours, torch.autograd.grad(loss, [x, y]), strict=True):
        assert_close(got, wanted)
    with pytest.raises(nn.errors.ShapeError, match="do not fit within"):
        nn.ones((3, 4)).take_along_axis(indices(5, 5), axis, broadcast=False)


def assert_same_result(theirs, ours, tensors, **settings):
    scope = {"torch": torch, "nn": nn, "np": np, **settings}
    expected = eval(
        theirs,
        scope | {"F": torch.nn.functional} | {k: torch.tensor(v) for k, v in tensors.items()},
    )
    result = eval(ours, scope | {"F": F} | {k: nn.tensor(v) for k, v in tensors.items()})
    if not isinstance(expected, tuple):
        result, expected = [result], [expected]
    for got, wanted in zip(map(np.asarray, result), map(np.asarray, expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if "random" not in ours:
            assert_close(got, wanted)


def test_the_table_is_found():
    assert len(PAIRS) > 40


def test_their_functions_say_that_our_tensors_are_not_theirs():
    x = nn.ones((2, 3))
    for function in (torch.relu, torch.nn.Linear(3, 2), lambda x: torch.cat([x, x])):
        with pytest.raises(TypeError, match="was given an nnkit tensor"):
            function(x)
    assert (torch.ones(3) + x).tolist() == [[2, 2, 2]] * 2
    assert torch.from_dlpack(x).tolist() == x.tolist()


@pytest.mark.parametrize("theirs", [torch.ones(2), torch.nn.Linear(2, 2)])
def test_their_state_in_our_module_is_refused(theirs):
    model = nn.Linear(2, 2)
    model.extra = theirs
    with pytest.raises(nn.Error, match=r"'extra'.*never be saved"):
        model.build(0)
