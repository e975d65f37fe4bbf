"""Each line of PyTorch below fails in nnkit. Its error's advice, pasted, gives PyTorch's values,
dtypes and gradients. Every spelling in `nnkit.errors.spellings` must have such a line."""

import contextlib
import re
from copy import deepcopy
from functools import cache

import numpy as np
import pytest
from scipy.stats import ks_2samp

import nnkit as nn
from nnkit import functional as F
from nnkit.errors import spellings
from tests.errors.pasting import message_of, pasted, run
from tests.helpers import as_array, assert_close

torch = pytest.importorskip("torch")

RNG = np.random.default_rng(0)
LEAVES = {
    name: RNG.uniform(0.1, 0.9, shape).astype("float32")
    for name, shape in {
        "t": (3, 4),
        "other": (3, 4),
        "values": (3, 4),
        "weight": 3,
        "bias": 3,
    }.items()
}
CONSTANTS = {
    "indices": np.array([[2, 0, 3, 1], [0, 1, 3, 2], [3, 2, 1, 0]]),
    "mask": LEAVES["t"] > 0.5,
    "p": np.tile(np.float32([0.1, 0.2, 0.7]), (1000, 1)),
}
SETTINGS = {"axis": 1, "count": 2, "value": 0.5, "min": 0.3, "max": 0.6, "shape": (2, 6)}
SETTINGS |= {"data": [[1, 2]], "np": np, "contextlib": contextlib, "path": "file.pt"}


def rows(names, mistake, repair="$"):
    """A row for each name, which takes the place of `{}`."""
    return {mistake.replace("{}", x): repair.replace("{}", x) for x in names.split()}


# A line of PyTorch, and its repair as `pasted` reads it. What comes before " | " sets up both.
OPS = {
    **rows("unsqueeze amax amin unbind softmax log_softmax", "axis = 0 | t.{}(axis)"),
    **rows("t numel nelement dim ndimension clone neg relu nonzero is_floating_point", "t.{}()"),
    **rows("acos asin atan asinh atanh float double half bfloat16 cpu", "t.{}()"),
    **rows("long int byte bool acosh", "t = t * 9 + 1 | t.{}()"),
    **rows("sub mul div pow add atan2 maximum minimum", "a, b = t, other | a.{}(b)"),
    **rows("eq ne lt le gt ge isclose allclose", "a, b = indices, indices[0] | a.{}(b)"),
    **rows("mm matmul", "a, b = t, other.T | a.{}(b)"),
    **rows("dot", "a, b = t[0], t[1] | a.{}(b)"),
    "a, b = t, other[0] | a.mv(b)": "$",
    "a, b = t[None], other.T[None] | a.bmm(b)": "$",
    "source, destination = 0, 2; t = t[None] | t.movedim(source, destination)": "$",
    "t.chunk(count, axis)": "$",
    "t.chunk(2)": "t.split(`size=`2)",
    "start, length = -2, 2 | t.narrow(1, start, length)": "`t[:, start:][:, :length]`",
    "t.repeat_interleave(count, axis)": "$",
    "t.gather(axis, indices)": "$",
    "t.take_along_dim(indices, axis)": "$",
    "indices = indices[0, :2] | t.index_select(1, indices)": "`t[:, indices]`",
    "mask = mask[0] | t.masked_select(mask)": "$",
    "t.masked_fill(mask, value)": "$",
    "t.where(mask, other)": "$",
    "mask.nonzero(as_tuple=True)": "t = mask; `nn.nonzero(t)`",
    "torch.nonzero(mask, as_tuple=True)": "nn.nonzero(mask)  # `drop it`",
    "torch.nonzero(mask, as_tuple=False)": "it = nn.nonzero(mask); `nn.stack(it, axis=1)`",
    "a = t * 0 | torch.searchsorted(a, a, right=True)": 'nn.searchsorted(a, a, `side="right"`)',
    **rows(
        "scatter scatter_",
        "t, indices, values = t * 1, indices[:2, :3], values[:2, :3] | t.{}(axis, indices, values)",
        "`key = list(np.indices(indices.shape)); key[axis] = indices`; $; t",
    ),
    "key = (indices[0, :2], indices[1, :2]); values = bias[:2] | t.index_put(key, values)": "$",
    "t = t * 1; key = (indices[0, :2],); values = other[:2] | t.index_put_(key, values)": "$; t",
    "t = t * 1; axis = 0; indices = indices[0, :3] // 2 | t.index_add_(0, indices, values)": "$; t",
    "t = t * 1; indices = indices // 2 | t.scatter_add_(axis, indices, values)": "$; t",
    "t = t * 1 | t.masked_fill_(mask, value)": "$; t",
    "t.clamp(min, max)": "$",
    "t.diagonal(dim1=1, dim2=0)": "t.diagonal(`axis1=`1, `axis2=`0)",
    "t.diagonal(dim2=0, dim1=1)": "t.diagonal(`axis1=`1, `axis2=`0)",
    "t.clamp_min(min)": "$",
    "t.clamp_max(max)": "$",
    "other = indices | t.type_as(other)": "$",
    "other = indices | t.type(other.dtype)": "$",
    "t.is_cuda": "$",
    "t.view(shape)": "$",
    **rows("view_as reshape_as", "other = other.T | t.{}(other)"),
    "sizes = (2, -1) | t.unflatten(axis, sizes)": "$",
    "t.expand(2, -1, -1)": "shape = (2, 3, 4); $",
    "t = t[0] | t.expand_as(other)": "$",
    "t.T.contiguous()": "t.T  # `drop the call`",
    "t.max(1).values, t.max(1).indices": "t.`max`(1), t.`argmax`(1)",
    "t.sort().indices": "t.`argsort`()",
    **rows("new_zeros new_ones", "t = indices | t.{}(shape)"),
    "t.new_full(shape, value)": "$",
    "t.new_tensor(data)": "$",
    "t.new_empty(shape).shape": "$.shape",
    "torch.empty(shape).shape": "$.shape",
    "torch.empty_like(t).shape": "$.shape",
    **rows("cat concat", "tensors = [t, other] | torch.{}(tensors, axis)"),
    **rows("hstack vstack", "tensors = [t, other] | torch.{}(tensors)"),
    "tensors = [t[0], t[1]] | torch.hstack(tensors)": "`nn.concatenate(tensors)`",
    "tensors = [t[0], t[1]] | torch.vstack(tensors)": "`nn.stack(tensors)`",
    "torch.sigmoid(t)": "$",
    "torch.is_tensor(t)": "$",
    **rows("norm vector_norm", "torch.linalg.{}(t)"),
    **rows(
        "det inverse logdet linalg.eigvalsh linalg.svdvals",
        "a = t @ t.T + torch.eye(3) | torch.{}(a)",
    ),
    "L, b = (t @ t.T).tril() + torch.eye(3), other | torch.cholesky_solve(b, L)": "$",
    "a = t @ t.T | torch.slogdet(a)[1]": "$[1]",
    "n = 6 | torch.hann_window(n)": "$",
    "n = 6 | torch.fft.rfftfreq(n)": "$",
    "z = torch.stft(t, 4, window=t[0], return_complex=True); torch.view_as_real(z)": (
        "$(t, 4, window=t[0])"
    ),
    "torch.istft(torch.stft(t, 4, window=t[0], return_complex=True), 4, window=t[0])": (
        "$(nn.fft.stft(t, 4, window=t[0]), 4, window=t[0])"
    ),
    "array = np.arange(3.0) | torch.from_numpy(array)": "$",
    "array = np.ones(3) | t = torch.from_numpy(array); array += 1; t": (
        "t = `nn.from_dlpack(array)`; array += 1; t"
    ),
    "torch.as_tensor(data, dtype=torch.int32)": "dtype = 'int32'; `nn.tensor(data, dtype)`",
    "dtype = wide | torch.as_tensor(t, dtype=dtype)": "`t.to(dtype)`",
    **rows("FloatTensor LongTensor", "torch.{}(data)"),
    **rows(
        "float double half bfloat16 long int bool "
        "float16 float32 float64 int8 int16 int32 int64 uint8",
        "(t * 9).to(torch.{})",
        "(t * 9).to($)",
    ),
    "t.to(torch.device('cpu'))": 't.to(`"cpu"`)',
}

# The arguments of each, and the same without changing a tensor.
_IN_PLACE = {
    "copy_(b)": "b",
    "fill_(2)": "a * 0 + 2",
    "zero_()": "a * 0",
    "add_(b)": "a + b",
    "sub_(b)": "a - b",
    "mul_(b)": "a * b",
    "div_(b)": "a / b",
    "pow_(b)": "a**b",
    "addcmul_(b, b)": "a + b * b",
    "addcdiv_(b, b + 1)": "a + b / (b + 1)",
    "lerp_(b, 0.5)": "(a + b) / 2",
    "neg_()": "-a",
    "relu_()": "F.relu(a)",
    "normal_(2, 0)": "nn.random.normal(a.shape, 2, 0)",
    "uniform_(2, 2)": "nn.random.uniform(a.shape, 2, 2)",
    **rows("clamp clip", "{}_(min, max)", "a.clip(min, max)"),
    **rows("abs exp log sqrt sigmoid tanh squeeze", "{}_()", "a.{}()"),
}
IN_PLACE = {
    **{
        f"a, b = field, t.detach() | a.{call}": f"value = {new}; `field.assign(value)`; field"
        for call, new in _IN_PLACE.items()
    },
    "t = t * 1 | t.unsqueeze_(0)": "t.expand_dims(0)  # `compute a new one`",
    "t = t * 1 | t.mul_(other.detach())": "t * other.detach()  # `compute a new one`",
    "field.data = t.detach(); field": "value = t; `field.assign(value)`; field",
    "t.data * t": "`t.detach()` * t",
    "t = t * t | t.detach_() * other": "$; t * other",
    "t = model[0].bias | old = t.clone(); t.data.zero_(); old, grad((old * old).sum(), t)": (
        "old = $; t.assign(0); old, grad((old * old).sum(), t)"
    ),
}

KEYWORDS = {
    "t.sum(dim=1, keepdim=True)": "t.sum(`axis=`1, keepdims=True)",
    "t.mean(1, keepdim=True)": "t.mean(1, `keepdims=`True)",
    "t.flip(dims=[1])": "t.flip(`axis=`[1])",
    **rows(
        "permute tile", "in_forward(lambda: t.{}(dims=(1, 0)))", "t.{}((1, 0))  # `by position`"
    ),
    **rows("max min sort", "t.{}(dim=1)[0]", "t.{}(`axis=`1)  # `drop [0]`"),
    **rows("max min sort", "t.{}(dim=1)[1]", "t.`arg{}`(`axis=`1)"),
    "t.max(1, keepdim=True)[0]": "t.max(1, `keepdims=`True)  # `drop [0]`",
    **rows("std var", "t.{}(dim=1)", "t.{}(`axis=`1, `ddof=1`)"),
    "t.var(unbiased=False)": "t.var(`ddof=`0)",
    "t.var(correction=2)": "t.var(`ddof=`2)",
    "t[None].flatten(start_dim=1)": "t[None].flatten(`start_axis=`1)",
    "t[None].flatten(end_dim=1)": "t[None].flatten(`end_axis=`1)",
    "t.triu(diagonal=1)": "t.triu(`k=`1)",
    "t[0].norm(p=1)": "t[0].norm(`ord=`1)",
    "dtype = wide | (t + 1e4).sum(dtype=dtype) - 12e4": "(t + 1e4)`.to(dtype)`.sum() - 12e4",
    "dtype = wide | in_forward(lambda: torch.ones_like(t, dtype=dtype))": (
        "nn.ones_like(t)`.to(dtype)`"
    ),
    "device = 'cpu' | nn.LayerNorm(4, device=device)(t)": "nn.LayerNorm(4)`.to(device)`.build()(t)",
    "in_forward(lambda: t.to('cpu', non_blocking=True))": "t.to('cpu')  # `drop it`",
}

GRADIENTS = {
    "loss = (t * t).sum() | loss.backward(); t.grad": "`grads = loss.backward()`; `grads[t]`",
    "t = t.detach() | t.requires_grad_(); grad((t * t).sum(), t)": "$; grad((t * t).sum(), t)",
    "z = torch.ones(2, requires_grad=True); grad((z * z).sum(), z)": (
        "z = nn.ones(2); z`.requires_grad` = True; grad((z * z).sum(), z)"
    ),
    "t = t * 2; loss = (t * t).sum() | t.retain_grad(); loss.backward(retain_graph=True)"
    "; t.grad, loss": "$, loss",
    "t = t * 2; hook = lambda g: g * 3 | t.register_hook(hook); t * t": (
        "`t = nn.custom_op(lambda x: x, lambda g, out, x: hook(g))(t)`; t * t"
    ),
    "t = t * 2 | t.grad_fn is not None": "`t.requires_grad`",
    "t = t * 2 | not t.is_leaf": "`t.requires_grad`",
    "y, x, gradient = t * t, t, other | grads(y, x, grad_outputs=gradient)[0]": "$  # `drop [0]`",
    "y, gradient = t * t, t | y.backward(gradient=gradient); t.grad": "$[t]",
    "loss, tensors = (t**3).sum(), [t] | loss.backward(create_graph=True); t.grad": "$[0]",
    "torch.func.vmap(torch.exp)(t)": "`nn.vmap`(nn.exp)(t)",
    "torch.func; torch.autograd.functional.jvp(torch.exp, t, t, create_graph=True)": (
        "`nn.jvp`(nn.exp, (t,), (t,))"
    ),
    "model, x, values = model[0], t, {} | torch.func.functional_call(model, values, x)": (
        "`nn.call(model, values, x)`"
    ),
    "with torch.inference_mode(): y = t * 2\ny": "`with nn.no_grad():` y = t * 2\ny",
    **rows(
        "True False",
        "mode = {} | with torch.set_grad_enabled(mode): y = t * 2\ny",
        "`with contextlib.nullcontext() if mode else nn.no_grad():` y = t * 2\ny",
    ),
}

_IMAGE = "x = t[None, None]; left, right, top, bottom = sides = 1, 2, 0, 1 | "
LAYERS = {
    **rows(
        "HuberLoss L1Loss MSELoss SmoothL1Loss",
        "input, target = t * 4, other | nn.{}()(input, target)",
    ),
    **rows(
        "BCELoss BCEWithLogitsLoss KLDivLoss",
        "input, target = t, other.detach() | nn.{}()(input, target)",
    ),
    **rows("CrossEntropyLoss NLLLoss", "input, target = t, indices[:, 0] | nn.{}()(input, target)"),
    **rows("ZeroPad2d ReflectionPad2d ReplicationPad2d", _IMAGE + "nn.{}(sides)(x)", "($)(x)"),
    _IMAGE + "nn.ConstantPad2d(sides, value)(x)": "($)(x)",
    **{
        f"c = 3; x = t.reshape{shape} | nn.InstanceNorm{len(shape) - 2}d(c)(x)": "$(x)"
        for shape in [(1, 3, 4), (1, 3, 2, 2), (1, 3, 2, 1, 2)]
    },
    "t = t[None] | F.instance_norm(t, weight=weight, bias=bias)": "$",
    "F.logsigmoid(t)": "F.$(t)",
    "F.upsample(t[None], 6)": "F.$(t[None], 6)",
    **rows("relu elu leaky_relu", "F.{}_(t - 0.5)", "F.{}(t - 0.5)  # `drop the underscore`"),
    "F.dropout2d(t[None, None], 0.5, training=False)": (
        "p = 0.5; nn.Sequential(`nn.Dropout2d(p)`).build().`eval()`(t[None, None])"
    ),
    "torch.nn.LayerNorm(4)(t)": "nn.LayerNorm(4).build()(t)  # `layers are at the top`",
    "net = nn.Transformer(4, 2, 1, 1, 8, 0); net.load_state_dict(transformer); net(t, other)": (
        "d = 4; net = nn.Module()\n"
        "a, b = nn.TransformerEncoderLayer(d, 2, 8, 0), nn.TransformerDecoderLayer(d, 2, 8, 0)\n"
        "net.encoder = `nn.TransformerEncoder`(a, 1, `norm=nn.LayerNorm(d)`)\n"
        "net.decoder = `nn.TransformerDecoder`(b, 1, `norm=nn.LayerNorm(d)`)\n"
        "net.load_state_dict(transformer).decoder(other, net.encoder(t))"
    ),
    **{
        f"x = {x} | model.x = nn.{kind}{form}({held}); state(model)": (
            f"model.x = {held}; state(model)  # `plain {form.lower()}`"
        )
        for kind, x in [("Module", "copy(model[1])"), ("Parameter", "copy(model[0].bias)")]
        for form, held in [("List", "[x]"), ("Dict", "{'k': x}")]
    },
}

MODELS = {
    **rows("float double half bfloat16 cpu", "model = model[0] | state(model.{}())", "state($)"),
    "[p for p in model.parameters()]": "[p for _, p in `nn.walk(model, of=nn.Parameter)`]",
    "sum(p.numel() for p in model.parameters())": "`model.num_parameters()`",
    "dict(model.named_parameters())": "dict(`nn.walk(model, of=nn.Parameter)`)",
    "list(model.buffers())": "[b for _, b in `nn.walk(model, of=nn.Buffer)`]",
    "dict(model.named_buffers())": "dict(`nn.walk(model, of=nn.Buffer)`)",
    "[m(t) for m in list(model.modules())[:2]]": (
        "[m(t) for _, m in list(`nn.walk(model, of=nn.Module)`)[:2]]"
    ),
    "dict(model.named_modules())['0'](t)": "dict(`nn.walk(model, of=nn.Module)`)['0'](t)",
    "f = lambda m: setattr(m, 'eps', 0.5) | model.apply(f); model(t)": (
        "[f(m) for _, m in `nn.walk(model, of=nn.Module)`]; model(t)"
    ),
    "nn.Sequential(*list(model.children())[:-1])(t)": "nn.Sequential(*`list(model)`[:-1])(t)",
    "dict(model.named_children())['0'](t)": "`vars(model)`['0'](t)",
    "self, values = model, values.detach() | self.register_buffer('name', values); state(self)": (
        "$; state(self)"
    ),
    "model.register_buffer('name', mask, persistent=False); state(model), model.name": (
        "model.name = `nn.Buffer.of(`mask, `persistent=`False); state(model), model.name"
    ),
    "self = model | self.register_parameter('name', nn.Parameter(values)); step(); state(self)": (
        "$; step(); state(self)"
    ),
    **rows(
        "add_module register_module",
        "name, module = 'last', nn.Tanh() | model.{}(name, module); model(t)",
        "$; model(t)",
    ),
    "ys = []; model[0].register_forward_hook(lambda m, x, y: ys.append(y)); model(t); ys[0]": (
        "pattern = '0'\n`with nn.visitors.watch(model, pattern) as outputs:` model(t)\noutputs['0']"
    ),
    "model = model[1] | model.requires_grad_(False); model(t.T), state(model), model.bias * 1": (
        "$; model(t.T), state(model), model.bias * 1"
    ),
    "model.requires_grad_(True); step(); state(model)": (
        "model.freeze(); `model.unfreeze()`; step(); state(model)"
    ),
    "step(); model = model[1] | model.reset_parameters(); state(model)": "state($)",
    "lstm = nn.LSTM(4, 2) | lstm.flatten_parameters(); model(t)": "model(t)  # `drop the call`",
    **rows(
        "model optimizer",
        "step() | {}.zero_grad(); step(); state(model)",
        "loss = loss_of(model); `optimizer.step(loss.backward())`; state(model)",
    ),
    "m = model[0]; given = dict(weight=t.detach(), aux=t) | m.load_state_dict(given, strict=False)"
    "; state(m)": "state(m.load_state_dict(given, `skip=`'bias', `allow_unexpected=`'aux'))",
    "device = 'cpu'; save(model); step()"
    " | model.load_state_dict(torch.load(path, map_location=device)); state(model)": "state($)",
    "save(model); step() | model.load_state_dict(torch.load(path, weights_only=True))"
    "; state(model)": "state(model.load(path))  # `drop it`",
    **{
        f"f = compiled(model) | f.{call}; {then}": f"{ours}; {then}  # `keep the model`"
        for call, ours, then in [
            ("eval()", "model.eval()", "f(t.detach()).detach()"),
            ("train(False)", "model.train(False)", "f(t.detach()).detach()"),
            ("to(wide)", "model.to(wide)", "model[0].weight"),
        ]
    },
    "f = compiled(model) | list(f.parameters())": (
        "[p for _, p in nn.walk(model, of=nn.Parameter)]  # `keep the model`"
    ),
    "f = compiled(model[0]) | f.state_dict()": "model[0].state_dict()  # `keep the model`",
    "m = model[0]; f = compiled(m); f(t.detach()); new = dict(weight=other, bias=bias)"
    " | f.load_state_dict(new); f(t.detach()).detach()": (
        "m.load_state_dict(new); f(t.detach()).detach()  # `keep the model`"
    ),
}

TRAINING = {
    "optimizer.param_groups[0]['lr'] = 0.5; step(); state(model)": (
        "`optimizer.lr` = 0.5; step(); state(model)"
    ),
    "head, body = model; o = torch.optim.SGD(listed(body), 0.5)"
    " | o.add_param_group({'params': listed(head), 'lr': 0.1}); step(o); state(model)": (
        'o = nn.optim.SGD(dict(head=head, body=body), 0.5, `groups={"head": {"lr": 0.1}}`)\n'
        "step(o); state(model)"
    ),
    **rows(
        "state_dict load_state_dict",
        "step(); both = model, optimizer | optimizer.{}"
        "; kept = [copy(x.state_dict()) for x in both]; step()"
        "; [x.load_state_dict(y) for x, y in zip(both, kept)]; step(); state(model)",
        '`run = {"model": model, "optimizer": optimizer}`\n'
        "`nn.save(run, path)`; step(); `nn.load(run, path)`; step(); state(model)",
    ),
    "steps = 4 | o = torch.optim.SGD(listed(model), 1e-3)"
    "; s = torch.optim.lr_scheduler.CosineAnnealingLR(o, steps)"
    "; [(step(o), s.step()) for _ in range(3)]; state(model)": (
        "o = nn.optim.SGD(model, `lr=nn.optim.schedules.cosine(1e-3, steps)`)\n"
        "[step(o) for _ in range(3)]; state(model)"
    ),
    "layer = model[0] | mean = torch.optim.swa_utils.AveragedModel(layer)"
    "; [(step(), mean.update_parameters(layer)) for _ in range(3)]; state(mean.module)": (
        "models = [(step(), layer.copy())[1] for _ in range(3)]\n"
        "state(`nn.visitors.average(*models)`)"
    ),
    "model, decay = model[0], 0.75 | swa = torch.optim.swa_utils"
    "; ema = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(decay))"
    "; [(step(), ema.update_parameters(model)) for _ in range(3)]; state(ema.module)": (
        "step(); ema = $  # `where the averaging starts`\n"
        "[(step(), ema.update()) for _ in range(2)]; state(ema.model)"
    ),
    "model = nn.Embedding.from_pretrained(t.detach(), freeze=False, sparse=True)"
    " | o = torch.optim.SparseAdam(listed(model))"
    "; [step(o, model(row[:1] % 3).sum()) for row in indices]; state(model)": (
        "o = $; [step(o, model(row[:1] % 3).sum()) for row in indices]; state(model)"
    ),
    "clip = nn.utils.clip_grad_norm_; o = torch.optim.SGD(listed(model), 1)"
    "; loss_of(model).backward(); clip(listed(model), 0.1); o.step(); state(model)": (
        "step(nn.optim.SGD(model, 1, `clip_norm=`0.1)); state(model)"
    ),
    "[x for x in torch.utils.data.DataLoader(indices, 2)]": (
        "[x for (x,) in `nn.train.Batches`(indices, batch_size=2)]"
    ),
    "torch.utils.checkpoint.checkpoint(model[0], t, use_reentrant=False)": (
        "`nn.recompute`(model[0])(t)"
    ),
    "lstm = recurrent(); x, sizes = t[..., None], [3, 2, 1, 1]"
    " | lstm(nn.utils.rnn.pack_padded_sequence(x, sizes))[1]": "lstm(x, `lengths=`sizes)[1]",
    **rows(
        "autocast amp.autocast",
        "model = model[0] | with torch.{}('cpu'): y = model(t.detach())\ny",
        "$(t.numpy())",
    ),
    "torch.manual_seed(1); a = torch.rand(9); torch.manual_seed(1); a == torch.rand(9)": (
        "n = 1; $; a = nn.random.uniform(9); $; a == nn.random.uniform(9)"
    ),
}

_RULE_SETTINGS = (
    "a, mode, nonlinearity, gain, mean, std, low, high = 2, 'fan_out', 'leaky_relu', 3, 1, 2, -1, 5"
)
# These agree in their distribution.
RANDOM = {
    **rows("randn rand", "shape = (50, 60) | torch.{}(shape)"),
    **rows("randn_like rand_like", "t = p.to(wide) | torch.{}(t)"),
    "mean, std, shape = 3, 2, p.shape | torch.normal(mean, std, shape)": "$",
    "low, high, shape = 2, 5, p.shape | torch.randint(low, high, shape)": "$",
    "count = 99 | torch.randperm(count)": "$",
    "torch.multinomial(p, 1)": "$",
    "torch.bernoulli(p)": "$",
    **{
        f"{_RULE_SETTINGS}; field = table() | nn.init.{call}": "$; `nn.visitors.reset(field)`"
        for call in [
            *("eye_(field)", "ones_(field)", "zeros_(field)", "constant_(field, value)"),
            *("normal_(field, mean, std)", "trunc_normal_(field, mean, std, low, high)"),
            *("uniform_(field, low, high)", "orthogonal_(field, gain)"),
            *(f"xavier_{x}_(field, gain)" for x in ("normal", "uniform")),
            *(f"kaiming_{x}_(field, a, mode, nonlinearity)" for x in ("normal", "uniform")),
        ]
    },
}

EXACT = OPS | IN_PLACE | KEYWORDS | GRADIENTS | LAYERS | MODELS | TRAINING

# PyTorch cannot run these here. The files named follow the advice.
ELSEWHERE = {
    **dict.fromkeys(["cuda", "pin_memory"], "tests/cuda/test_advice.py"),
    **dict.fromkeys(["DataParallel", "parallel", "distributed"], "tests/train/test_parallel.py"),
}


@cache
def first_weights(kind, *sizes):
    torch.manual_seed(0)
    return kind(*sizes).state_dict()


def new_scope(lib):
    theirs = lib is torch
    layers = torch.nn if theirs else nn
    scope = {name: lib.tensor(x, requires_grad=True) for name, x in LEAVES.items()}
    scope |= {name: lib.tensor(x) for name, x in CONSTANTS.items()}

    def loaded(name, *sizes):
        layer = getattr(layers, name)(*sizes)
        layer.load_state_dict(first_weights(getattr(torch.nn, name), *sizes))
        return layer

    def listed(model):
        return list(model.parameters()) if theirs else model

    model = layers.Sequential(loaded("Linear", 4, 3), loaded("BatchNorm1d", 3, 0.1))
    optimizer = lib.optim.SGD(listed(model), lr=0.1, momentum=0.5)

    def loss_of(model):
        return (model(lib.tensor(LEAVES["t"])) - lib.tensor(LEAVES["bias"])).square().sum()

    def step(optimizer=optimizer, loss=None):
        loss = loss_of(model) if loss is None else loss
        if theirs:
            optimizer.zero_grad()
            loss.backward()
        optimizer.step(None if theirs else loss.backward())

    def as_field(array):
        return torch.tensor(array) if theirs else nn.Buffer.of(array)

    return (
        SETTINGS
        | scope
        | {
            "torch": lib,
            "nn": layers,
            "F": torch.nn.functional if theirs else F,
            "model": model,
            "optimizer": optimizer,
            "step": step,
            "loss_of": loss_of,
            "listed": listed,
            "copy": deepcopy,
            "wide": torch.float64 if theirs else "float64",
            "field": as_field(LEAVES["values"]),
            "table": lambda: as_field(np.full((80, 40), 7, "float32")),
            "transformer": first_weights(torch.nn.Transformer, 4, 2, 1, 1, 8),
            "recurrent": lambda: loaded("LSTM", 1, 2),
            "compiled": (lambda model: model) if theirs else nn.compile,
            "save": lambda model: lib.save(model.state_dict() if theirs else model, "file.pt"),
            "state": lambda m: {k: v for k, v in m.state_dict().items() if not k.endswith("eps")},
            "in_forward": lambda f: nn.Sequential(lambda _: f())(None),
            "grads": torch.autograd.grad if theirs else nn.grad,
            "grad": (lambda y, x: torch.autograd.grad(y, x)[0]) if theirs else nn.grad,
        }
    )


def set_up(lib, row):
    """The scope, the row's line, and the tensors whose gradients are compared."""
    setup, line = row.split(" | ") if " | " in row else ("pass", row)
    scope = new_scope(lib)
    leaves = [scope[name] for name in LEAVES]
    run(setup, scope)
    return scope, line, leaves


@cache
def message_for(row):
    scope, line, _ = set_up(nn, row)
    return message_of(line, scope)


def both_ways(row, repair):
    torch.manual_seed(0)
    nn.seed(0)
    scope, line, their_leaves = set_up(torch, row)
    theirs = run(line, scope)
    repair = pasted(repair, message_for(row))
    scope, _, leaves = set_up(nn, row)
    return run(repair, scope), theirs, leaves, their_leaves


def pairs(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[name] for name in theirs], list(theirs.values())
    if not isinstance(theirs, list | tuple):
        return [(ours, theirs)]
    return [pair for both in zip(ours, theirs, strict=True) for pair in pairs(*both)]


def values_of(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert f"torch.{ours.dtype}" == str(theirs.dtype)
        theirs = theirs.detach().double().numpy()
    return as_array(ours).astype("float64"), np.asarray(theirs, "float64")


@pytest.fixture(autouse=True)
def _in_a_new_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, of what it deprecates
@pytest.mark.parametrize("row", EXACT)
def test_the_advice_gives_pytorchs_numbers(row):
    ours, theirs, leaves, their_leaves = both_ways(row, EXACT[row])
    for got, wanted in pairs(ours, theirs):
        assert_close(*values_of(got, wanted), atol=1e-5)
        tracked = getattr(wanted, "requires_grad", False)
        assert getattr(got, "requires_grad", False) == tracked
        if tracked:
            upstream = np.arange(1.0, got.size + 1).reshape(got.shape) / 16
            found = nn.grad(got, leaves, upstream=upstream, retain_graph=True)
            expected = torch.autograd.grad(
                wanted, their_leaves, torch.tensor(upstream), True, materialize_grads=True
            )
            for pair in pairs(found, expected):
                assert_close(*values_of(*pair), atol=1e-5)


@pytest.mark.parametrize("row", RANDOM)
def test_the_advice_gives_pytorchs_distribution(row):
    got, wanted = values_of(*both_ways(row, RANDOM[row])[:2])
    assert got.shape == wanted.shape
    assert ks_2samp(got.ravel(), wanted.ravel(), method="asymp").pvalue > 1e-3


def test_a_tensor_goes_to_pytorch_without_its_gradient():
    scope = {"torch": torch, "t": nn.tensor([-1.0, 2.0], requires_grad=True)}
    repair = "torch.relu(`torch.from_numpy(t.numpy())`)  # `cuts its gradient`"
    assert run(pasted(repair, message_of("torch.relu(t)", scope)), scope).tolist() == [0, 2]


def test_every_spelling_has_a_row():
    said = [message_for(row) for row in EXACT | RANDOM]
    tables = [x for name, x in vars(spellings).items() if name.isupper() and name[0] != "_"]
    unfollowed = {
        key
        for table in tables
        for key, advice in table.items()
        if not any(
            advice in message and re.search(rf"\b{key.rpartition('.')[2]}('|=|\(\))", message)
            for message in said
        )
    }
    assert unfollowed == ELSEWHERE.keys()
