"""What a PyTorch user types by habit either works, or says what to write."""

import inspect
import re
from collections import OrderedDict
from operator import attrgetter

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from nnkit.errors import spellings
from tests.helpers import assert_equal, fingerprint

# A statement, and what its error says.
HABITS = {
    "model.weight.grad": "grads = loss.backward()",
    "model.weight.grad = None": "grads = loss.backward()",
    "model.weight.data = x": "field.assign(value)",
    "model.weight.data.normal_()": "field.assign(value)",
    "model.weight = model.weight * 2": ".weight.assign(value)",
    "model.weight -= 1": "field.assign(field - value)",
    "for _, p in nn.walk(model): p -= 0.1 * p": "field.assign(field - value)",
    "x.cuda()": 't.to("cuda")',
    "x.cpu()": 't.to("cpu")',
    "x.float()": 't.to("float32")',
    "x.long()": 't.to("int64")',
    "x.type_as(x)": "t.to(other.dtype)",
    'x.to("float")': "float32",
    "x.view(-1)": "t.reshape(shape)",
    "x.unsqueeze(0)": "t.expand_dims(axis)",
    "x.expand(4, -1, -1)": "t.broadcast_to(shape)",
    "x.contiguous()": "drop the call",
    "x.clone()": "write +t",
    "x.dim()": "t.ndim",
    "x.numel()": "t.size",
    "x.t()": "t.T",
    "x.transpose(0, 1)": "swapaxes(0, 1)",
    "x[None].transpose(1, 2)": "swapaxes",
    "x.repeat(2, 1)": "t.tile(",
    "x.chunk(2)": "sections=",
    "x.split(1)": "size=",
    "x.clamp(0, 1)": "t.clip(min, max)",
    "x.pow(2)": "a ** b",
    "x.softmax(1)": "nn.functional.softmax(t, axis=axis)",
    "x.masked_fill(x > 0, 0)": "nn.where(mask, value, t)",
    "x.gather(1, labels)": "take_along_axis",
    "x.max(1).values": "argmax",
    "x.add_(1)": "compute a new one",
    "x.zero_()": "compute a new one",
    "x[0] = 1": "t = t.index_assign(key, values)",
    "x.requires_grad_()": "t.requires_grad = True",
    "x.sum(dim=1)": "write axis=",
    "x.argmax(dim=1)": "write axis=",
    "nn.mean(nn.ones((512, 512)), 1, keepdim=True)": "write keepdims=",
    "x.std(unbiased=True)": "ddof=1",
    "x.max(dim=1)": "drop [0]",
    "x.topk(1, dim=1)": "write axis=",
    "x.squeeze(dim=0)": "write axis=",
    "x.flatten(start_dim=1)": "start_axis=",
    "x.triu(diagonal=1)": "write k=",
    "nn.stack([x, x], dim=1)": "write axis=",
    "x.norm(p=2)": "write ord=",
    "nn.Tensor([1.0, 2.0])": "nn.tensor(data, dtype)",
    "nn.Tensor(np.ones(2))": "nn.tensor(data, dtype)",
    "nn.Tensor(2, 3)": "nn.zeros(shape)",
    "nn.compile(model).eval()": "keep the model",
    "nn.zeros(2, 3)": "zeros((2, 3))",
    "nn.ones(2, requires_grad=True)": "set .requires_grad",
    "model(x).sum().backward(create_graph=True)": "nn.grad(",
    "nn.grad(model(x), model.bias, grad_outputs=x)": "upstream=",
    "nn.load('model.pt')": "model.load(path)",
    "nn.load('model.pt', map_location='cpu')": "model.to(device).load(path)",
    "F.softmax(x, dim=1)": "write axis=",
    "F.log_softmax(x, dim=1)": "write axis=",
    "F.normalize(x, dim=1)": "write axis=",
    "F.softmax(x, axes=1)": "softmax() takes no axes=",
    "nn.Sequential(lambda x: x.sum(dim=1))(x)": "write axis=",
    "nn.Sequential(lambda x: x.mean(1, keepdim=True))(x)": "write keepdims=",
    "nn.Sequential(lambda x: x.reshape(x.size(0), -1))(x)": "t.shape[0]",
    "F.logsigmoid(x)": "log_sigmoid",
    "F.cross_entropy(x, labels * 1.0)": '.astype("int64")',
    "F.cross_entropy(x, labels[:, None])": "labels of shape (2,)",
    "F.mse_loss(x[:, :1], labels)": "target.reshape(input.shape)",
    "nn.cat([x, x])": "nn.concatenate(",
    "nn.randn(2, 3)": "nn.random.normal(shape)",
    "nn.manual_seed(0)": "nn.seed(n)",
    "nn.from_numpy(labels)": "nn.tensor(",
    "nn.relu(x)": "nn.functional.relu(t)",
    "nn.float32": '"float32"',
    "nn.cuda.is_available()": '"cuda"',
    "nn.inference_mode()": "nn.no_grad()",
    "nn.ModuleList([model])": "plain list",
    "nn.ModuleDict({})": "plain dict",
    "nn.CrossEntropyLoss()": "nn.functional.cross_entropy(",
    "nn.Sequential([model, model])": "Sequential(nn.Linear(4, 4), nn.ReLU())",
    "nn.Parameter(x)": "Parameter.of(values)",
    "nn.Buffer(x, persistent=False)": "Buffer.of(values)",
    "nn.Linear(3, 2, device='cpu')": ".to(device)",
    "nn.Conv2d(3, 2, 1, dtype='float16')": ".to(dtype)",
    "nn.init.xavier_uniform_(model.weight)": "field.rule = nn.init.XavierUniform(gain)",
    "nn.Linear(3, 2)(x)": "call build() or load()",
    "deep(x)": "in Sequential.1.0 (Linear): expected an input whose last axis has size 5",
    "model.cuda()": 'model.to("cuda")',
    "model.half()": 'model.to("float16")',
    "model.zero_grad()": "drop the call",
    "model.register_buffer('mask', x)": "nn.Buffer.of(values)",
    "model.apply(print)": "nn.walk(model, of=nn.Module)",
    "model.requires_grad_(False)": "model.freeze(statistics=False)",
    "model.load_state_dict({}, strict=False)": "skip= and allow_unexpected=",
    "model.load('model.pt', map_location='cpu')": "model.to(device).load(path)",
    "nn.optim.Adam(model.parameters())": "give an optimizer the model itself",
    "nn.optim.SGD([{'params': [model.weight], 'lr': 0.5}])": 'groups={"head": {"lr": 0.1}}',
    "optimizer.zero_grad()": "drop the call",
    "optimizer.step()": "step(loss.backward())",
    "optimizer.step(model(x).sum())": "step(loss.backward())",
    "optimizer.param_groups[0]['lr'] = 0.1": "optimizer.lr",
    "optimizer.state_dict()": "nn.save(run, path)",
    "nn.optim.lr_scheduler.StepLR(optimizer, 10)": "nn.optim.schedules",
    "nn.utils.clip_grad_norm_(model, 1.0)": "clip_norm=",
    "nn.utils.data.DataLoader([])": "nn.train.Batches",
    "model(x).backward()": "reduce it with .mean()",
}


@pytest.mark.parametrize("statement", HABITS)
def test_a_habit_is_answered_and_changes_nothing(statement, mode, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    model = nn.Linear(3, 2).build(0)
    deep = nn.Sequential(model, nn.Sequential(nn.Linear(5, 2))).build(0)
    optimizer = nn.optim.SGD(model)
    scope = {"nn": nn, "F": F, "np": np, "model": model, "deep": deep, "optimizer": optimizer}
    exec(f"def habit(x, labels):\n    {statement}", scope)
    before = fingerprint(model)
    with pytest.raises((nn.Error, AttributeError, TypeError), match=re.escape(HABITS[statement])):
        mode(scope["habit"])(nn.ones((2, 3)), nn.tensor([0, 1]))
    assert fingerprint(model) == before


def test_habits_that_work(mode):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.modules = nn.Sequential(OrderedDict(clip=nn.Hardtanh(min_value=0, max_value=2)))

        def apply(self, x):
            return nn.functional.relu(self.modules(x), inplace=True)

        def forward(self, x):
            x += 1
            return self.apply(x).permute(1, 0)

    net, x = Net(), nn.tensor([[-3.0, 0.0, 3.0]])
    assert_equal(mode(net)(x), [[0], [1], [2]])
    assert_equal(x, [[-3, 0, 3]])
    assert {"apply", "modules"} <= set(dir(net))


def test_a_name_with_a_hint_is_still_absent():
    model = nn.Linear(2, 2).build(0)
    for owner, table in [
        (model.weight, spellings.TENSOR | spellings.TENSOR_SLOTS),
        (model, spellings.MODULE),
        (nn.optim.SGD(model), spellings.OPTIMIZER),
        (nn.compile(model), spellings.COMPILED),
        (nn, spellings.PACKAGE),
        (F, spellings.FUNCTIONAL),
        (nn.init, spellings.INIT),
        (nn.optim, spellings.OPTIM),
    ]:
        assert not [name for name in table if hasattr(owner, name)]
        assert not table.keys() & dict(inspect.getmembers(owner))


def test_the_advice_names_what_exists():
    model = nn.Linear(2, 2).build(0)
    owners = {"nn": nn, "t": model.bias, "model": model, "optimizer": nn.optim.Optimizer}
    tables = [x for name, x in vars(spellings).items() if name.isupper() and name[0] != "_"]
    advice = " ".join(text for table in tables for text in table.values())
    names = set(re.findall(r"\b(nn|t|model|optimizer)\.(\w+(?:\.\w+)*)", advice))
    assert len(names) > 50
    for owner, name in names:
        attrgetter(name)(owners[owner])


def test_another_type_error_gets_no_note():
    with pytest.raises(TypeError, match="not callable") as caught:
        nn.Sequential(lambda x: x.ndim())(nn.ones(1))
    assert not hasattr(caught.value, "__notes__")


def test_saving_a_state_dict_says_to_save_the_model(tmp_path):
    with pytest.raises(nn.Error, match="pass the model itself"):
        nn.save(nn.Linear(2, 2).build(0).state_dict(), tmp_path / "model.pt")
