"""Each repair that a message suggests is pasted, and gives the numbers that the user meant.

tests/pytorch/test_spellings.py does the same for the advice on PyTorch's names.
"""

from operator import itemgetter

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from tests.errors.pasting import message_of, pasted, run
from tests.helpers import Holder, assert_close

X = np.array([[1.0, -2.0, 3.0], [0.5, 4.0, -1.0]], "float32")
W = np.array([[0.25, 0.5, -1.0], [2.0, -0.5, 0.75]], "float32")
B = np.array([0.5, -1.5], "float32")
Y = X @ W.T + B
ARRAYS = {"X": X, "W": W, "B": B, "Y": Y, "M": X > 0}
ARRAYS["DW"] = np.ones((2, 2)) @ X  # the gradient of Y.sum() for W


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def module(body=None, **methods):
    """A module's class. Its methods are lambdas, so they assign with `setattr`."""
    return type("Net", (nn.Module,), {**(body or {}), **methods})


def new_scope():
    model = nn.Linear(3, 2).load_state_dict({"weight": W, "bias": B})
    return ARRAYS | {
        "nn": nn,
        "F": F,
        "np": np,
        "softmax": softmax,
        "module": module,
        "Holder": Holder,
        "model": model,
        "fast": model.copy(),
        "field": model.weight,
        "x": nn.tensor(X),
        "t": nn.tensor(X, requires_grad=True),
        "mask": nn.tensor(X > 0),
        "batch": nn.SparseBatch([[0, 2], [1, -1]], 3),
        "d": lambda y, x: nn.grad(y.sum(), x),
        "attend": lambda mask: F.scaled_dot_product_attention(W[:1], W, X, mask, scale=0),
    }


# Each row is a mistake, its repair as `pasted` reads it, and the result in NumPy.
# What comes before " | " sets up both the mistake and the repair.
FIELDS = [
    ("model.weight = X", "value = X; model$; model(x)", "X @ X.T + B"),
    ("e = nn.Linear(3, 2, False) | e.weight = X", "value = X; e$; e.build()(x)", "X @ X.T"),
    (
        "fast.weight = model.weight * 2",
        "layer, value = fast, model.weight * 2; y = $; y, d(y, model.weight)",
        "X @ W.T * 2 + B, DW * 2",
    ),
    (
        "value = model.weight * 2 | fast.weight = value",
        "fast`.weight.assign(value)`; fast(x), d(fast(x), model.weight)  # `cuts its gradient`",
        "X @ W.T * 2 + B, W * 0",
    ),
    *[
        (
            f"field = nn.Buffer.of({old}); value = {new} | field {sign}= value",
            f"x = field; `x = x {sign} value`; $; x, field",
            f"np.array({old}) {sign} {new}, np.array({old}) {sign} {new}",
        )
        for signs, old, new in [
            ("+ - * / // % **", [5.0, 7.0], 2),
            ("& | ^ << >>", [5, 6], 3),
            ("@", [5.0, 7.0], [[1.0, 2.0], [3.0, 4.0]]),
        ]
        for sign in signs.split()
    ],
    ("x, value = field, t | x *= value", "`x = x * value`; d(x, t)  # `keeps them`", "W"),
    ("nn.Parameter(x)", "values = x; p = nn.`Parameter.of(values)`; d(p * p, p)", "2 * X"),
    ("nn.Buffer(x)", "values = x; nn.visitors.reset(nn.`Buffer.of(values)`)", "X"),
    (
        "nn.Parameter((4000,), nn.init.Normal)",
        "nn.visitors.build(nn.Parameter((4000,), `nn.init.Normal()`), 0).std().round()",
        "1",
    ),
    (
        "nn.Parameter.of([1, 2])",
        'p = nn.Parameter.of([1, 2], `dtype="float32"`); d(p * p, p)',
        "[2, 4]",
    ),
    ("nn.Parameter.of([1, 2])", "nn.`Buffer`.of([1, 2]) << 1", "[2, 4]"),
    (
        "e = nn.LayerNorm(3) | e(x)",
        "e.`build()`(x)",
        "(X - X.mean(1)[:, None]) / X.std(1)[:, None]",
    ),
    (
        "e = nn.Linear(3, 2); model.save('m.safetensors') | e.weight.current('weight')",
        "e.`load(`'m.safetensors')(x)",
        "Y",
    ),
    (
        "nn.Buffer.of(0).assign(0.5)",
        'b = nn.Buffer.of(0, `dtype="float32"`); b.assign(0.5); b',
        "0.5",
    ),
    (
        "b = nn.Buffer.of([0, 0]) | b.assign(B * 3)",
        'b.assign((B * 3)`.astype("int64")`); b',
        "[1, -4]",
    ),
    (
        "b = nn.Buffer.of(0, 'float16') | b.assign(1e6)",
        "nn.visitors.convert(b, 'float32').assign(1e6); b  # `use a wider dtype`",
        "1e6",
    ),
    (
        "module({'w': nn.Parameter.of(W)})",
        "Net = module(`__init__`=lambda s: setattr(s, 'w', nn.Parameter.of(W)))\n"
        "Net().state_dict()['w']",
        "W",
    ),
    (
        "module({'__slots__': ['w']})",
        "net = module()(); net.w = field; net.state_dict()['w']  # `drop them`",
        "W",
    ),
    (
        "module({'k': nn.Scalar(int)})()",
        "Net = module({'k': nn.Scalar(int)}, `__init__`=lambda s: setattr(s, 'k', 3))\n"
        "Net().reset().k",
        "3",
    ),
    ("module({'k': nn.Scalar(int)})()", "module({'k': nn.Scalar(int, `default`=3)})().k", "3"),
    (
        "module({'k': nn.Scalar(int)}, __init__=lambda s: s.k)()",
        "module({'k': nn.Scalar(int)}, __init__=lambda s: setattr(s, 'k', 3))().k  # `assign one`",
        "3",
    ),
    (
        "Holder(k=nn.Scalar(int, 3))",
        "Net = type('Net', (Holder,), {'k': nn.Scalar(int)})  # `in the body`\n"
        "Net(k=3).save('m.safetensors'); Net(k=0).load('m.safetensors').k",
        "3",
    ),
    (
        "nn.State(epoch=0).best = 0.5",
        "s = nn.`State(best=`0.0); s.best = 0.5; nn.save(s, 's.safetensors')\n"
        "s = nn.State(best=0.0); nn.load(s, 's.safetensors'); s.best",
        "0.5",
    ),
    (
        "Holder(w=x).build()",
        "net = Holder(w=`nn.Parameter.of`(x), b=`nn.Buffer.of`(W)).reset()\n"
        "d(net.w * net.b, net.w)",
        "W",
    ),
    (
        "Holder(w=model.weight.T).build()",
        "net = module(forward=lambda s, x: x @ model.weight.T)()  # `compute it in forward`\n"
        "d(net(x), model.weight)",
        "DW",
    ),
    (
        "block = type('Block', (), {})(); block.layers = [model] | Holder(block=block).build()",
        "block = `nn.Module`(); block.layers = [model]\n"
        "Holder(block=block).state_dict()['block.layers.0.weight']",
        "W",
    ),
    (
        "block = type('Block', (), {})(); block.teacher = model | Holder(block=block).build()",
        "model.`freeze()`; Holder(block=block).build().block.teacher(x)",
        "Y",
    ),
    (
        "e = nn.LayerNorm(3) | nn.Sequential(lambda x: e(x)).build()(x)",
        "net = nn.Sequential(e).build(); d(net(x), net[0].bias)  # `does not hold this field`",
        "[2, 2, 2]",
    ),
]

LAYERS = [
    ("nn.Softmax()", "nn.`Softmax(dim=-1)`(x)", "softmax(X)"),
    ("nn.Softmax()", "nn.Softmax(`dim=1`)(X[..., None, None])[..., 0, 0]", "softmax(X)"),
    (
        "nn.Sequential(nn.Linear, nn.ReLU)",
        "net = nn.`Sequential(nn.Linear(4, 4), nn.ReLU())`\n"
        "net.load_state_dict({'0.weight': np.eye(4), '0.bias': -np.ones(4)})(np.arange(4.0))",
        "[0, 0, 1, 2]",
    ),
    (
        "nn.Residual(model)(x)",
        "nn.Residual(model, fast)(x)  # `add a layer that projects`",
        "2 * Y",
    ),
    (
        "nn.Conv1d(1, 1, 3, 2, 'same', dilation=2)",
        "conv = nn.Conv1d(1, 1, 3, 2, `padding=(2,)`, dilation=2, bias=False)\n"
        "conv.weight.assign(1); conv(np.arange(6.0)[None])",
        "[np.convolve(np.arange(6), [1, 0, 1, 0, 1], 'same')[::2]]",
    ),
    (
        "layer = nn.SparseLinear(3, 2).load_state_dict({'weight': W.T, 'bias': B}) | layer(x)",
        "y = $; y, d(y, layer.weight)",
        "Y, DW.T",
    ),
    (
        "layer = nn.SparseLinear(3, 2, False).load_state_dict({'weight': W.T}) | layer(x)",
        "$",
        "X @ W.T",
    ),
    ("model(batch)", "model($)", "[[1, 0, 1], [0, 1, 0]] @ W.T + B"),
    (
        "model(batch)",
        "`nn.SparseLinear`(3, 2).load_state_dict({'weight': W.T, 'bias': B})(batch)  # `(in, out)`",
        "[[1, 0, 1], [0, 1, 0]] @ W.T + B",
    ),
    (
        "k = X[None, None] | nn.KVCache(1, 1, 1, 3).append(k, k)",
        "nn.KVCache(1, 1, 2, 3).append(k, k)[0][0, 0]  # `make one with a larger capacity`",
        "X",
    ),
    (
        "k = X[None, None]; c = nn.KVCache(1, 1, 2, 3); c.append(-k, -k) | c.append(k, k)",
        "c.`clear()`; c.append(k, k)[0][0, 0]",
        "X",
    ),
    (
        "c = nn.KVCache(1, 1, 2, 2); model.to('float16')\n"
        "k = lambda: model(X * 1e4)[None, None] * 8 | c.append(k(), k())",
        '[each`.to("float32")` for each in (model, c)]; c.append(k(), k())[0][0, 0]',
        "(X @ W.T * 1e4 + B) * 8",
    ),
    (
        "Twice = type('Twice', (nn.Linear,), {'forward': lambda s, x: 2 * F.linear(x, s.weight)})\n"
        "lora = nn.LoRA(Twice(3, 2, False), 1).build(); lora.base.weight.assign(W)\n"
        "lora.lora_a.assign(1); lora.lora_b.assign(1) | lora.merge()",
        "lora(x)  # `keep the adapter`",
        "X @ (2 * W + 1).T",
    ),
    (
        "nn.TransformerDecoderLayer(3, 1).build(0)(x, None)",
        "layer = nn.`TransformerEncoderLayer`(3, 1, 4, 0, norm_first=True).build(0)\n"
        "[p.assign(0) for _, p in nn.walk(layer)]; layer.linear2.bias.assign(W[0]); layer(x)",
        "X + W[0]",
    ),
    (
        "layer = nn.MultiheadAttention(3, 1).build(0); mask = np.array([1, 0])"
        " | layer(x, x, x, key_padding_mask=mask)",
        "layer(x, x, x, key_padding_mask=`mask == 0`)[1]",
        "[[1, 0], [1, 0]]",
    ),
    (
        "nn.Linear(2, 2).build()(x)",
        "nn.Linear(`in_features`=3, out_features=2).load_state_dict(model.state_dict())(x)",
        "Y",
    ),
    (
        "nn.Conv1d(2, 1, 1).build()(X.T)",
        "conv = nn.Conv1d(`in_channels`=3, out_channels=2, kernel_size=1)\n"
        "conv.load_state_dict({'weight': W[..., None], 'bias': B})(X.T)",
        "Y.T",
    ),
    (
        "nn.BatchNorm1d(2).build()(x)",
        "nn.BatchNorm1d(3, eps=0).build()(x)  # `its size must equal the channels`",
        "(X - X.mean(0)) / X.std(0)",
    ),
]

FUNCTIONS = [
    ("mask = np.array([1, 0]) | attend(mask)", "attend(`mask != 0`)", "X[:1]"),
    ("mask = np.array([0, -999]) | attend(mask)", 'attend(`mask.astype("float32")`)', "X[:1]"),
    (
        "q, v = np.ones((2, 4, 1, 3)), X[None, None]; mask = np.eye(2, dtype=bool)[:, None]\n"
        "f = lambda mask: F.scaled_dot_product_attention(q, v, v, mask, enable_gqa=True) | f(mask)",
        "batch, queries, keys = mask.shape; f(mask.reshape(`(batch, 1, queries, keys)`))[:, :, 0]",
        "np.stack([X] * 4, 1)",
    ),
    (
        "F.batch_norm(x, None, None)",
        "F.batch_norm(x, None, None, `training=True`, eps=0)",
        "np.sign(X - X[::-1])",
    ),
    (
        "F.batch_norm(x, nn.zeros(3), nn.ones(3), training=True)",
        "m, v = (nn.`Buffer`.of(z) for z in W); F.batch_norm(x, m, v, training=True); m, v",
        "0.9 * W[0] + 0.1 * X.mean(0), 0.9 * W[1] + 0.1 * X.var(0, ddof=1)",
    ),
    (
        "m, v = map(nn.Buffer.of, W); n = nn.Buffer.of(0)\n"
        "f = lambda x, **more: F.batch_norm(x, m, v, training=True, momentum=None, **more) | f(x)",
        "[f(z, `num_batches_tracked`=n) for z in (x, x * 3)]; m",
        "2 * X.mean(0)",
    ),
    (
        "labels = np.array([2.0, 0.0]) | F.cross_entropy(x, labels)",
        'F.cross_entropy(x, labels`.astype("int64")`)',
        "-np.log(softmax(X)[[0, 1], [2, 0]]).mean()",
    ),
    (
        "F.cross_entropy(x, np.array([0.25, 0.5]))",
        "F.cross_entropy(x, np.full(`(2, 3)`, 1 / 3))",
        "-np.log(softmax(X)).mean()",
    ),
    (
        "F.cross_entropy(x, [2, -1])",
        "F.cross_entropy(x, [2, `-100`])",
        "-np.log(softmax(X)[0, 2])",
    ),
    (
        "input, target = x[:, :1], B | F.mse_loss(input, target)",
        "F.mse_loss(input, $)",
        "((X[:, 0] - B) ** 2).mean()",
    ),
    (
        "F.binary_cross_entropy(t, M * 1.0)",
        "d(F.`binary_cross_entropy_with_logits`(t, M * 1.0), t)",
        "(1 / (1 + np.exp(-X)) - M) / 6",
    ),
    (
        "F.interpolate(x[None], 6, align_corners=True)",
        "F.interpolate(x[None], 6)[0]  # `leave it out`",
        "X.repeat(2, 1)",
    ),
    (
        "F.conv1d(x, np.ones((1, 2, 5)))",
        "F.conv1d(x, np.ones((1, 2, 5)), `padding`=1)",
        "[[X.sum()]]",
    ),
    (
        "F.conv_transpose1d(x, np.ones((2, 1, 1)), padding=2)",
        "F.conv_transpose1d(x, np.ones((2, 1, 1)), padding=1)  # `use less`",
        "[[X[:, 1].sum()]]",
    ),
    (
        "F.embedding_bag([[0, 1]], x, per_sample_weights=[B])",
        'F.embedding_bag([[0, 1]], x, per_sample_weights=[B], `mode="sum"`)',
        "[B @ X]",
    ),
    (
        "nn.random.uniform((99,), 2, 5, 'int64')",
        "np.unique(nn.random.`integers`(2, 5, (99,)).numpy())",
        "[2, 3, 4]",
    ),
]

TENSORS = [
    ("nn.Tensor(X)", "data, dtype = X, 'float32'; `nn.tensor(data, dtype)`", "X"),
    ("shape = 2, 3 | nn.Tensor(*shape)", "`nn.zeros(shape)`", "X * 0"),
    ("nn.zeros(2, 3)", "nn.`zeros((2, 3))`", "X * 0"),
    ("mask.to('float')", 'mask.to(`"float32"`) / 2', "M / 2"),
    (
        "key, values = 0, field[1] | t[key] = values",
        "$; t, d(t, field)",
        "[W[1], X[1]], [[0] * 3, [1] * 3]",
    ),
    (
        "key, values = 0, t[1] | field[key] = values",
        "`field.assign(field.index_assign(key, values))`  # `cuts the gradient`\n"
        "field, d(field, t)",
        "[X[1], W[1]], X * 0",
    ),
    (
        "z = nn.tensor([7, 8]) | z.index_assign(0, t[1, 0])",
        'z = z`.to("float32")`.index_assign(0, t[1, 0]); z, d(z, t)',
        "[0.5, 8], X == 0.5",
    ),
    ("x.item()", "x`.sum()`.item()", "X.sum()"),
    ("bool(mask)", "bool(mask`.any()`), bool(mask`.all()`)", "True, False"),
    ("len(x.sum())", "x.sum()`.item()`", "X.sum()"),
    ("np.exp(t)", "np.exp(t`.numpy()`), np.exp(t`.detach()`)", "np.exp(X), np.exp(X)"),
    ("np.exp(t)", "d(nn.exp(t), t)  # `nnkit's own operations`", "np.exp(X)"),
    ("nn.tensor([t, t * t])", "d(`nn.stack`([t, t * t]), t)", "1 + 2 * X"),
    ("a = np.ma.array(X, mask=M) | x + a", "value = 0; x + a`.filled(value)`", "X + X * ~M"),
    ("nn.from_dlpack([1.0, 2.0])", "`nn.tensor`([1.0, 2.0])", "[1, 2]"),
    (
        "h = x.to('float16') | nn.where(mask, h, -1e9)",
        "nn.where(mask, h.to('float32'), -1e9), nn.where(mask, h, -np.inf)"
        "  # `wider dtype, or infinity`",
        "np.where(M, X, -1e9), np.where(M, X, -np.inf)",
    ),
    ("nn.tensor(300, 'int8')", "nn.tensor(300, 'int16')  # `a wider dtype`", "300"),
    (
        "nn.tensor(np.array([300]), 'int8')",
        "nn.tensor(np.array([300]), 'int16')  # `a wider dtype`",
        "[300]",
    ),
    ("a, b = nn.tensor(5, 'uint64'), nn.tensor(-7) | a + b", "a`.to`('int64') + b", "-2"),
    ("-mask", "`~`mask, mask `^` mask[0], -mask.to('int64')", "~M, M ^ M[0], M * -1"),
    ("mask @ mask.T", "mask`.to`('int64') @ mask.T", "M * 1 @ M.T"),
    ("nn.einsum('ij,ij', mask, mask)", "nn.einsum('ij,ij', mask`.to`('int64'), mask)", "M.sum()"),
    (
        "mask[0].scatter_add([1, 1], True)",
        "mask[0]`.to`('int64').scatter_add([1, 1], True)",
        "[1, 2, 1]",
    ),
    ("nn.where(M * 2, x, 0)", "nn.where(M * 2 `!= 0`, x, 0)", "X * M"),
    (
        "x.split(2)",
        "x.split(`sections=2`)[1], x.T.split(`size=2`)[1]",
        "np.split(X, 2)[1], X.T[2:]",
    ),
    ("t.repeat(2)", "`t.repeat(2, axis=None)`, `t.tile(2)`", "X.repeat(2), np.tile(X, 2)"),
    ("x[None].transpose(1, 2)", "x[None].`swapaxes`(1, 2)", "X.T[None]"),
    ("x.transpose(0, 1)", "x.`swapaxes(0, 1)`, x.`permute(0, 1)`", "X.T, X"),
    ("x.norm(1)", "x.`flatten`().norm(1)", "abs(X).sum()"),
    ("nn.Sequential(lambda t: t.size(0))(t)", "$", "2"),
]

GRADIENTS = [
    ("model(x).backward()", "model(x)`.mean()`.backward()[field]", "DW / 4"),
    ("y, g = t * t, W | y.backward(g)", "`(y * g).sum()`.backward()[t]", "2 * X * W"),
    (
        "nn.grad(model(x).sum(), x)",
        "x = nn.tensor(x, `requires_grad=True`); d(model(x), x)  # `before y was computed`",
        "np.ones((2, 2)) @ W",
    ),
    ("d(d(t**3, t), t)", "d(nn.grad((t**3).sum(), t, `create_graph=True`), t)", "6 * X"),
    (
        "y = (t * t).sum() | y.backward(); y.backward()",
        "y.backward(`retain_graph=True`); y.backward()[t]",
        "2 * X",
    ),
    ("y = t * t | y.requires_grad = False", "d(y`.detach()` * t, t)", "X * X"),
    ("y = model(x); loss = (y * y).sum() | loss.backward()[y]", "`nn.grad`(loss, y)", "2 * Y"),
    ("x = t[0]; f = nn.square | nn.jacobian(f, x)", "nn.$", "np.diag(2 * X[0])"),
    (
        "grads, factor = model(x).sum().backward(), x[0, 2] | factor * grads",
        "($)[field]",
        "3 * DW",
    ),
    (
        "nn.custom_op(lambda x: x * field, lambda g, out, x: g * field)(t)",
        "op = nn.custom_op(lambda x, w: x * w, lambda g, out, x, w: (g * w, g * x))\n"
        "d(op(t, field), field)  # `pass it as a positional input`",
        "X",
    ),
]

COMPILED = [
    (
        "kept = [] | nn.compile(lambda x: kept.append(x * 2))(x); kept[0].numpy()",
        "f = nn.compile(lambda x: x * 2); f(x), f(-x)  # `return it`",
        "X * 2, X * -2",
    ),
    (
        "nn.compile(lambda x: x.sum().item())(x)",
        "f = nn.compile(lambda x: x.sum()); f(x).item(), f(-x).item()  # `read it outside`",
        "X.sum(), -X.sum()",
    ),
    (
        "nn.compile(lambda x: x * 2 if x.sum() > 0 else x)(x)",
        "f = nn.compile(lambda x: `nn.where`(x.sum() > 0, x * 2, x)); f(x), f(-x)",
        "X * 2, -X",
    ),
    (
        "total = nn.Gradients() | nn.compile(lambda x: model(x).sum().backward(into=total))(x)",
        "f = nn.compile(lambda total, x: [loss := model(x).sum(), `total + loss.backward()`][1])\n"
        "f(f(f(total, x), x), x * 2)[field]",
        "4 * DW",
    ),
    (
        "model.calls = 0 | nn.compile(lambda: setattr(model, 'calls', model.calls + 1))()",
        "n = model.calls = nn.`Buffer`.of(0); f = nn.compile(lambda: n.`assign(`n + 1))\n"
        "f(); f(); n",
        "2",
    ),
    (
        "model.last = None | nn.compile(lambda x: setattr(model, 'last', x * 2))(x)",
        "model.last = nn.`Buffer`.of(X * 0); f = nn.compile(lambda x: model.last.`assign(`x * 2))\n"
        "f(x); f(-x); model.last",
        "X * -2",
    ),
    (
        "model.k = 1; f = nn.compile(lambda x: x * model.k); f(x)"
        " | nn.compile(lambda: setattr(model, 'k', 2))()",
        "model.k = 2; f(x)  # `change it outside`",
        "X * 2",
    ),
    (
        "opt = nn.optim.SGD(model, 1.0)\n"
        "f = nn.compile(lambda: opt.step(field.sum().backward())); f()"
        " | nn.compile(lambda: setattr(opt, 'lr', 0.5))()",
        "opt.lr = 0.5; f(); field  # `change it outside`",
        "W - 1.5",
    ),
]


def follow(mistake, repair, expected):
    setup, _, mistake = mistake.partition(" | ") if " | " in mistake else ("pass", "", mistake)
    first, second = new_scope(), new_scope()
    run(setup, first)
    message = message_of(mistake, first)
    run(setup, second)
    result, expected = run(pasted(repair, message), second), run(expected, new_scope())
    if not isinstance(expected, tuple):
        result, expected = [result], [expected]
    for got, wanted in zip(result, expected, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize(
    "row", FIELDS + LAYERS + FUNCTIONS + TENSORS + GRADIENTS + COMPILED, ids=itemgetter(0)
)
def test_the_advice_gives_what_was_meant(row, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    follow(*row)


class Penalized(nn.Module):
    def __init__(self, kl):
        self.layer, self.kl = new_scope()["model"], kl

    def forward(self, x):
        y = self.layer(x)
        self.kl = y.square().mean()
        return y


class Returning(Penalized):
    def forward(self, x):
        y = self.layer(x)
        return y, y.square().mean()


@pytest.mark.parametrize("kl", [None, nn.Buffer.of(0.0)], ids=["attribute", "buffer"])
def test_a_term_of_the_loss_is_to_be_returned(kl, mode):
    def train(model, loss):
        optimizer = nn.optim.SGD(model, lr=1.0)
        mode(lambda x: optimizer.step(loss(model, x).backward()))(X)
        return model.layer.weight

    with pytest.raises(nn.Error, match=r"return (it|the tensor)") as caught:
        train(Penalized(kl), lambda model, x: model(x).sum() + model.kl)
    assert "its gradient" in str(caught.value)
    assert "Buffer.of" not in str(caught.value)
    weight = train(Returning(kl), lambda model, x: sum(term.sum() for term in model(x)))
    assert_close(weight, W - (1 + Y / 2).T @ X)


def test_so_is_one_that_shows_no_history():
    model = Penalized(None)
    with nn.no_grad():
        model(X)
    with pytest.raises(nn.Error, match="if it depends on the weights, compute it in forward"):
        model.state_dict()


def test_a_buffer_is_advised_only_for_what_it_can_hold():
    for change in (lambda: nn.seed(0), new_scope()["model"].freeze):
        with pytest.raises(nn.errors.CompileError, match=r"change it outside$"):
            nn.compile(change)()
