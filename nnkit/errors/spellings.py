"""What to write in nnkit for each of PyTorch's names that it lacks. `hints` raises these."""

from typing import TypeAlias

Table: TypeAlias = dict[str, str]


def _table(rows: Table) -> Table:
    """A row for each of the names in a key, with that name in place of `{}` in its advice."""
    return {name: text.replace("{}", name) for key, text in rows.items() for name in key.split()}


_CASTS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "cpu": "cpu",
    "cuda": "cuda",
}
_INTEGER_CASTS = {"long": "int64", "int": "int32", "byte": "uint8", "bool": "bool"}
_LOSSES = {
    "BCELoss": "binary_cross_entropy",
    "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
    "CrossEntropyLoss": "cross_entropy",
    "HuberLoss": "huber_loss",
    "KLDivLoss": "kl_div",
    "L1Loss": "l1_loss",
    "MSELoss": "mse_loss",
    "NLLLoss": "nll_loss",
    "SmoothL1Loss": "smooth_l1_loss",
}
_RULES = {
    "constant_": "Constant(value)",
    "eye_": "identity",
    "kaiming_normal_": "KaimingNormal()",
    "kaiming_uniform_": "KaimingUniform()",
    "normal_": "Normal(std=..., mean=...)",
    "ones_": "ones",
    "orthogonal_": "Orthogonal()",
    "trunc_normal_": "TruncatedNormal(std=...)",
    "uniform_": "Uniform(low, high)",
    "xavier_normal_": "XavierNormal()",
    "xavier_uniform_": "XavierUniform()",
    "zeros_": "zeros",
}
_NO_ZEROING = "drop the call: optimizer.step(loss.backward()) uses new gradients each time"

INIT = {
    name: f"write field.rule = nn.init.{rule} before build(), or give nn.Parameter that rule"
    for name, rule in _RULES.items()
}

# Both methods and functions in PyTorch.
_OPS = _table(
    {
        "unsqueeze": "write t.expand_dims(axis)",
        "t": "write t.T",
        "movedim": "write t.moveaxis(source, destination)",
        "numel nelement": "write t.size",
        "clone": "drop the call, since tensors never change; detach() keeps a field's value",
        "chunk": "write t.split(sections=count, axis=axis)",
        "unbind": "write tuple(t.moveaxis(axis, 0))",
        "narrow": "slice it, as in t[:, start:][:, :length]",
        "repeat_interleave": "write t.repeat(count, axis=axis)",
        "gather": "write t.take_along_axis(indices, axis=axis, broadcast=False)",
        "take_along_dim": "write t.take_along_axis(indices, axis=axis)",
        "index_select": "index it, as in t[:, indices]",
        "masked_select": "write t[mask.broadcast_to(t.shape)]",
        "scatter index_put": "write t.index_assign(key, values), with a key as in NumPy",
        "masked_fill": "write nn.where(mask, value, t)",
        "nonzero": "write np.argwhere(t.numpy())",
        "clamp clamp_min clamp_max": "write t.clip(min, max)",
        "amax amin": "write t.max(axis) or t.min(axis)",
        "mm bmm mv dot": "write a @ b",
        "outer": "write a[:, None] * b",
        "sub mul div neg pow": "write the operator: a - b, a * b, a / b, -a or a ** b",
        "eq ne lt le gt ge": "write the operator, as in a == b or a < b",
        "allclose isclose": "write np.{}(a.numpy(), b.numpy())",
        "acos asin atan acosh asinh atanh atan2": "write arc for a, as in nn.arccos or nn.arctan2",
        "relu": "write nn.functional.relu(t)",
        "softmax log_softmax": "write nn.functional.{}(t, axis=axis)",
        "multinomial": "write nn.random.categorical(p.log())[..., None] for one sample",
        "bernoulli": "write nn.random.bernoulli(p).to(p.dtype)",
    }
)

# Programs also assign to these, which would change nothing.
TENSOR_SLOTS = {
    "grad": "write grads = loss.backward(), and then grads[t]",
    "data": "write t.detach() to read it, or field.assign(value) to change it",
}

TENSOR = _OPS | _table(
    {
        **{name: f'write t.to("{to}")' for name, to in (_CASTS | _INTEGER_CASTS).items()},
        "type type_as": "write t.to(other.dtype)",
        "is_cuda": 'write t.device != "cpu"',
        "is_floating_point": "write t.is_floating",
        "dim ndimension": "write t.ndim",
        "view view_as reshape_as unflatten": "write t.reshape(shape)",
        "expand expand_as": "write t.broadcast_to(shape), with every size given",
        "contiguous pin_memory": "drop the call: nnkit chooses the layout",
        "add": "write a + b",
        "matmul": "write a @ b",
        "maximum minimum where": "write the function nn.{}",
        "values indices": "max, min and sort give the values; argmax, argmin and argsort, indices",
        "new_zeros new_ones new_full new_empty": "write nn.full(shape, value, t.dtype, t.device)",
        "new_tensor": "write nn.tensor(data, t.dtype, t.device)",
        "requires_grad_": "write t.requires_grad = True or False",
        "retain_grad register_hook": "write nn.grad(loss, t) for the gradient of any tensor",
        "grad_fn is_leaf": "t.requires_grad tells whether gradients are recorded",
        "detach_": "write t = t.detach()",
        "masked_fill_": "write t = nn.where(mask, value, t)",
        "scatter_ index_put_": "write t = t.index_assign(key, values), with a key as in NumPy",
        "scatter_add_": "write t = t.scatter_add(indices, values, axis, broadcast=False)",
        "index_add_": "for rows, write t = t.scatter_add(indices[:, None], values, axis=0)",
        "copy_ fill_ zero_ normal_ uniform_ add_ sub_ mul_ div_ pow_ addcmul_ addcdiv_ lerp_ "
        "clamp_ clip_ abs_ neg_ exp_ log_ sqrt_ relu_ sigmoid_ tanh_ squeeze_ unsqueeze_": (
            "no operation changes a tensor; compute a new one, and for a parameter or buffer "
            "write field.assign(value)"
        ),
    }
)

MODULE = _table(
    {
        **{name: f'write model.to("{to}")' for name, to in _CASTS.items()},
        "parameters named_parameters": (
            "give an optimizer the model itself; nn.walk(model, of=nn.Parameter) lists each name "
            "and parameter, and model.num_parameters() counts their values"
        ),
        "buffers named_buffers": "nn.walk(model, of=nn.Buffer) lists each name and buffer",
        "modules named_modules children named_children apply": (
            "nn.walk(model, of=nn.Module) lists each name and module"
        ),
        "register_buffer": "write self.name = nn.Buffer.of(values)",
        "register_parameter": "write self.name = nn.Parameter.of(values)",
        "add_module register_module": "write setattr(model, name, module)",
        "register_forward_hook": "write `with nn.visitors.watch(model, pattern) as outputs:`",
        "requires_grad_": "write model.freeze() or model.unfreeze()",
        "reset_parameters": "write model.reset()",
        "flatten_parameters": "drop the call: nnkit chooses the layout",
        "zero_grad": _NO_ZEROING,
    }
)

COMPILED = _table(
    {
        "train eval to parameters state_dict load_state_dict": (
            "nn.compile gives a function; keep the model, and use it for everything but calls"
        )
    }
)

OPTIMIZER = _table(
    {
        "zero_grad": _NO_ZEROING,
        "param_groups add_param_group": (
            'read or assign optimizer.lr; make groups with groups={"head": {"lr": 0.1}}'
        ),
        "state_dict load_state_dict": (
            'write nn.save(run, path) or nn.load(run, path), with run = {"model": model, '
            '"optimizer": optimizer}'
        ),
    }
)

OPTIM = _table(
    {
        "lr_scheduler": (
            "give the optimizer a function of the step, as in "
            "lr=nn.optim.schedules.cosine(1e-3, steps); there is no scheduler to step"
        ),
        "swa_utils": "write nn.EMA(model, decay), or nn.visitors.average(*models)",
        "SparseAdam": "write nn.optim.Adam(model, touched_rows_only=True)",
    }
)

FUNCTIONAL = _table(
    {
        "logsigmoid": "write log_sigmoid",
        "upsample": "write interpolate",
        "instance_norm": "write group_norm, with a group for each channel",
        "dropout2d": "use the layer nn.Dropout2d",
        "relu_ elu_ leaky_relu_": "drop the underscore, and use the result",
    }
)

PACKAGE = _OPS | _table(
    {
        **{
            name: f'write the string "{dtype}"' for name, dtype in (_CASTS | _INTEGER_CASTS).items()
        },
        "float16 float32 float64 int8 int16 int32 int64 uint8": 'write the string "{}"',
        **{name: f"call nn.functional.{loss}(input, target)" for name, loss in _LOSSES.items()},
        "device": 'write the string "cpu", "cuda" or "cuda:1"',
        "nn": "layers are at the top, as in nn.Linear",
        "ModuleList ParameterList": "use a plain list",
        "ModuleDict ParameterDict": "use a plain dict",
        "InstanceNorm1d InstanceNorm2d InstanceNorm3d": "write nn.GroupNorm(c, c, affine=False)",
        "ZeroPad2d ConstantPad2d ReflectionPad2d ReplicationPad2d": (
            "call nn.functional.pad; a Sequential takes functions too"
        ),
        "Transformer": "use nn.TransformerEncoder and nn.TransformerDecoder",
        "DataParallel parallel distributed": "run the program under mpiexec, with nn.train",
        "utils": (
            "for clip_grad_norm_, give the optimizer clip_norm=; for a DataLoader, use "
            "nn.train.Batches; for checkpoint, nn.recompute; for a packed sequence, lengths="
        ),
        "amp autocast": 'write model.to("bfloat16"); the optimizer keeps float32 masters',
        "inference_mode set_grad_enabled": "write `with nn.no_grad():`",
        "manual_seed": "write nn.seed(n)",
        "from_numpy as_tensor FloatTensor LongTensor": "write nn.tensor(data, dtype)",
        "empty empty_like": "write nn.zeros(shape) or nn.zeros_like(t)",
        "randn": "write nn.random.normal(shape), with the shape as a tuple",
        "randn_like": "write nn.random.normal(t.shape, dtype=t.dtype, device=t.device)",
        "normal": "write nn.random.normal(shape) * std + mean",
        "rand": "write nn.random.uniform(shape), with the shape as a tuple",
        "rand_like": "write nn.random.uniform(t.shape, dtype=t.dtype, device=t.device)",
        "randint": "write nn.random.integers(low, high, shape)",
        "randperm": "write nn.random.permutation(count)",
        "cat concat": "write nn.concatenate(tensors, axis=axis)",
        "hstack vstack": "write nn.concatenate(tensors, axis=axis), or nn.stack to vstack vectors",
        "sigmoid": "write t.sigmoid()",
        "is_tensor": "write isinstance(t, nn.Tensor)",
        "linalg": "nn.norm, nn.einsum and @ are at the top; there are no solvers",
    }
)

KEYWORDS = _table(
    {
        "dim dims": "write axis=",
        "keepdim": "write keepdims=",
        "start_dim end_dim": "write start_axis= and end_axis=",
        "unbiased correction": "write ddof=1 for the unbiased estimate; the default is 0",
        "diagonal": "write k=",
        "p": "in a norm, write ord=",
        "device dtype": 'call .to("bfloat16") or .to("cuda") on the model or the tensor',
        "non_blocking": "drop it",
        "requires_grad": "set .requires_grad afterwards; state that never trains is an nn.Buffer",
        "grad_outputs gradient": "write nn.grad(y, x, upstream=gradient)",
        "create_graph": "write nn.grad(loss, tensors, create_graph=True)",
        "strict": "loading is strict; name what may differ, with skip= and allow_unexpected=",
        "map_location": "write model.to(device).load(path)",
        "weights_only": "drop it: nothing in a file is ever executed",
    }
)
