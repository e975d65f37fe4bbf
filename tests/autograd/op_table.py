"""One row per op: how to call it, the same in PyTorch, and what operands it takes.

The tests and `benchmarks.ops` both run on these rows. An operand is written as its axes and its
kind, as in `"mn:positive"`: a letter is a size that the caller chooses, and a digit is itself.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import nnkit as nn
from nnkit import functional as F

TEST_SIZES = {"m": 3, "n": 4, "k": 5}

# Each maps values that are spread over (-2, 2), given the sizes.
KINDS = {
    "": lambda x, sizes: x,
    "positive": lambda x, sizes: abs(x) + 0.25,
    "unit": lambda x, sizes: x / 2,
    "share": lambda x, sizes: abs(x) / 2,
    "above one": lambda x, sizes: abs(x) + 1.25,
    "near one": lambda x, sizes: 1 + x / 8,
    "dominant": lambda x, sizes: x / x.shape[-1] ** 0.5 / 4 + np.eye(x.shape[-1]),
    "graded": lambda x, sizes: x / 8 + np.eye(*x.shape[-2:]) * np.arange(1, x.shape[-1] + 1),
    "mask": lambda x, sizes: x > 0,
    "integer": lambda x, sizes: (x * 64).astype("int64") | 1,
    "row": lambda x, sizes: ((x + 2) / 4 * sizes["m"]).astype("int64"),
    "column": lambda x, sizes: ((x + 2) / 4 * sizes["n"]).astype("int64"),
    "each row": lambda x, sizes: np.argsort(x) % max(sizes["m"], 1),
}


class _Lazy:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        setattr(self, name, getattr(importlib.import_module(self._module), name))
        return getattr(self, name)


T, TF = _Lazy("torch"), _Lazy("torch.nn.functional")


class Row(NamedTuple):
    name: str  # of the public function, then any variant
    ours: Callable
    theirs: Callable
    specs: str = "mn"
    any_rank: bool = False
    random: bool = False
    true_gradient: bool = True

    def operands(self, sizes=TEST_SIZES, scalar=False):
        """Small ones are distinct, exact in 16 bits, and clear of the kinks at 0, 0.5 and 1."""
        rng, arrays = np.random.default_rng(0), []
        exact = iter(rng.permutation(np.arange(-127, 128, 2)) / 64)
        for spec in self.specs.split(", "):
            axes, _, kind = spec.partition(":")
            shape = () if scalar else [sizes[x] if x in sizes else int(x) for x in axes]
            count = int(np.prod(shape))
            values = (
                np.fromiter(exact, float, count)
                if sizes["n"] < 8
                else rng.uniform(-1.99, 1.99, count)
            )
            arrays.append(np.asarray(KINDS[kind](values.reshape(shape), sizes)))
        return arrays

    def tensors(self, dtype="float64", device=None, **options):
        return as_leaves(self.operands(**options), dtype, device)

    def run(self, *operands):
        """The result, then the gradient of each operand that has one."""
        nn.seed(0)
        return self.differentiated(*operands)

    def differentiated(self, *operands):
        result = self.ours(*operands)
        if not result.requires_grad:
            return [result]
        wrt = [x for x in operands if x.requires_grad]
        return [result, *nn.grad(result, wrt, upstream=upstream_for(result.shape))]


def as_leaves(arrays, dtype, device=None):
    return [
        nn.tensor(x, dtype, device, requires_grad=True)
        if x.dtype.kind == "f"
        else nn.tensor(x, device=device)
        for x in arrays
    ]


def upstream_for(shape):
    """Exact in 16 bits, and different from one element to the next."""
    return (np.arange(int(np.prod(shape))) * 5 % 13 - 6.5).reshape(shape) / 4


def weighted(result):
    return (result * upstream_for(result.shape)).sum()


def same(name, function, specs="mn", **options):
    """A row that is spelled alike in both libraries."""
    return Row(name, function, function, specs, **options)


def pointwise(name, specs="mn", torch_name=None):
    return Row(
        name, getattr(nn, name), lambda *xs: getattr(T, torch_name or name)(*xs), specs, True
    )


def functional(name, *arguments, specs="mn", variant="", any_rank=False, **options):
    def bind(library):
        return lambda *xs: getattr(library, name)(*xs, *arguments, **options)

    return Row(f"{name} {variant}".strip(), bind(F), bind(TF), specs, any_rank)


def reductions(name, torch_name=None, specs="mn", **torch_options):
    for axis in (None, 0, 1):
        named = {} if axis is None else {"dim": axis}
        yield Row(
            f"{name} axis={axis}",
            lambda x, axis=axis: getattr(nn, name)(x, axis=axis),
            lambda x, named=named: getattr(T, torch_name or name)(x, **named, **torch_options),
            specs,
            any_rank=axis is None,
        )


def made(name, ours, theirs, random=False):
    """An op that makes a tensor from nothing. Its operand lends it a shape and a device."""
    return Row(
        name,
        lambda x: ours(x.shape, device=x.device),
        lambda x: theirs(x.shape),
        "mn:mask",
        random=random,
    )


def matrices(name, function, specs):
    """`function` takes either library's `linalg` first."""
    return Row(name, partial(function, nn.linalg), lambda *xs: function(T.linalg, *xs), specs)


def sparse_product(indices, values, weight):
    return nn.SparseBatch(indices, weight.shape[0], values) @ weight


def torch_dense(indices, values):
    return T.zeros_like(values[:, :1]).repeat(1, 64).scatter_add(1, indices % 64, values)


def torch_assign(x, key, values):
    x = x.clone()
    x[key] = values
    return x


TWO, ROW_WISE = "mn, mn", "mn, n"
INTEGERS, MASKS = "mn:integer, mn:integer", "mn:mask, mn:mask"

ARITHMETIC = [
    *(pointwise(name, TWO) for name in ("add", "subtract", "multiply", "maximum", "minimum")),
    *(pointwise(name, TWO) for name in ("arctan2", "logaddexp")),
    *(pointwise(name, "mn, mn:positive") for name in ("divide", "remainder")),
    pointwise("floor_divide", INTEGERS),
    pointwise("power", "mn:positive, mn", "pow"),
    same("add broadcast", lambda x, y: x + y, ROW_WISE),
    same("multiply by a column", lambda x, y: x * y, "mn, m1"),
    same("multiply by a number", lambda x: 3 * x, any_rank=True),
    same("power 3", lambda x: x**3, any_rank=True),
    same("power 1.5", lambda x: x**1.5, "mn:positive", any_rank=True),
    *map(pointwise, "negative abs sign square floor ceil trunc round nan_to_num".split()),
    *map(pointwise, "exp expm1 sin cos arctan sinh cosh tanh arcsinh erf".split()),
    *(pointwise(x, "mn:positive") for x in "sqrt rsqrt reciprocal log log1p log2 log10".split()),
    *(pointwise(name, "mn:unit") for name in ("tan", "arcsin", "arccos", "arctanh")),
    pointwise("arccosh", "mn:above one"),
    *map(pointwise, ("lgamma", "digamma")),
    same("clip", lambda x: x.clip(-0.5, 1), any_rank=True),
    Row("to", lambda x: x.to("float64"), lambda x: x.double(), any_rank=True),
]
LOGIC = [
    *(pointwise(x, TWO) for x in "less less_equal greater greater_equal not_equal".split()),
    pointwise("equal", TWO, "eq"),
    *map(pointwise, ("isfinite", "isinf", "isnan")),
    *(pointwise(name, MASKS) for name in ("logical_and", "logical_or", "logical_xor")),
    pointwise("logical_not", "mn:mask"),
    same("bits", lambda x, y: (x & y) ^ (~x | y), INTEGERS, any_rank=True),
    same("shifts", lambda x: x << 3 >> 1, "mn:integer", any_rank=True),
    pointwise("where", "mn:mask, mn, mn"),
    same("tril", lambda x: x.tril(1)),
    same("triu", lambda x: x.triu()),
    same("diagonal", lambda x: x.diagonal(1, 2, 0), "m2n"),
    same("diag", lambda x: x.diag(-1), "m"),
]
REDUCTIONS = [
    *(row for name in ("sum", "mean", "argmax", "argmin") for row in reductions(name)),
    *(row for name in ("var", "std") for row in reductions(name, correction=0)),
    *(row for name in ("any", "all") for row in reductions(name, specs="mn:mask")),
    *reductions("max", "amax"),
    *reductions("min", "amin"),
    *reductions("prod", specs="mn:near one"),
    *reductions("norm"),
    *(same(f"logsumexp axis={n}", lambda x, n=n: x.logsumexp(n)) for n in (0, 1)),
    *(same(f"cumsum axis={n}", lambda x, n=n: x.cumsum(n)) for n in (0, 1)),
    Row("sort", nn.sort, lambda x: x.sort(stable=True).values),
    Row(
        "argsort",
        lambda x: x.argsort(0, True),
        lambda x: x.argsort(dim=0, descending=True, stable=True),
    ),
    same("topk", lambda x: x.topk(3).values),
]
PRODUCTS = [
    same("matmul", lambda x, y: x @ y, "mk, kn"),
    same("matmul by a vector", lambda x, y: x @ y, ROW_WISE),
    same("matmul of a vector", lambda x, y: x @ y, "m, mn"),
    same("matmul batched", lambda x, y: x @ y, "2mk, 2kn"),
    same("outer", lambda x, y: x.outer(y), "m, n"),
    *(
        Row(
            f"einsum {text}",
            lambda *xs, text=text: nn.einsum(text, *xs),
            lambda *xs, text=text: T.einsum(text, *xs),
            specs,
        )
        for text, specs in [
            ("bik,bjk->bij", "2mk, 2nk"),
            ("ij,ij->i", TWO),
            ("ij,jk,k", "mn, nk, k"),
        ]
    ),
    Row(
        "SparseBatch product",
        sparse_product,
        lambda i, v, w: TF.embedding_bag(i, w, mode="sum", per_sample_weights=v),
        "m8:column, m8, nk",
    ),
    Row(
        "SparseBatch to_dense",
        lambda i, v: nn.SparseBatch(i % 64, 64, v).to_dense(),
        torch_dense,
        "mn:column, mn",
    ),
]
LINALG = [
    matrices("cholesky", lambda L, a: L.cholesky(a + a.mT), "nn:dominant"),
    matrices("cholesky upper", lambda L, a: L.cholesky(a + a.mT, upper=True), "m33:dominant"),
    matrices("solve", lambda L, a, b: L.solve(a, b), "nn:dominant, nm"),
    matrices("solve stack", lambda L, a, b: L.solve(a, b, left=False), "m33:dominant, 23"),
    matrices(
        "solve_triangular", lambda L, a, b: L.solve_triangular(a, b, upper=True), "nn:dominant, mn2"
    ),
    matrices("inv", lambda L, a: L.inv(a), "m33:dominant"),
    matrices("det", lambda L, a: L.det(a), "m33:dominant"),
    matrices("slogdet", lambda L, a: L.slogdet(a)[1], "m33:dominant"),
    # Each is blind to the signs of the vectors, which are arbitrary.
    matrices("eigh", lambda L, a: (x := L.eigh(a + a.mT))[1] ** 2 + x[0][:, None], "m33:graded"),
    matrices("qr", lambda L, a: (x := L.qr(a))[0] ** 2 @ x[1] ** 2, "m43:graded"),
    matrices("svd", lambda L, a: (x := L.svd(a, False))[0] / x[1][:, None] @ x[2], "m43:graded"),
]
FOURIER = [
    Row("rfft", nn.fft.rfft, lambda x: T.view_as_real(T.fft.rfft(x))),
    Row("irfft", nn.fft.irfft, lambda x: T.fft.irfft(T.view_as_complex(x)), "mn2"),
    Row(
        "stft",
        lambda x, w: nn.fft.stft(x, 4, 3, window=w),
        lambda x, w: T.view_as_real(T.stft(x, 4, 3, window=w, return_complex=True)),
        "mn, 4",
    ),
    Row(
        "istft",
        lambda x, w: nn.fft.istft(x, 4, 2, window=w),
        lambda x, w: T.istft(T.view_as_complex(x), 4, 2, window=w),
        "m3n2, 4:near one",
    ),
]
SHAPES = [
    same("reshape", lambda x: x.reshape(x.shape[1], x.shape[0])),
    same("flatten", lambda x: x.flatten(), any_rank=True),
    same("squeeze", lambda x: x.squeeze(1), "m1n"),
    Row("expand_dims", lambda x: x.expand_dims(0), lambda x: x.unsqueeze(0), any_rank=True),
    Row("transpose", nn.transpose, lambda x: x.T),
    same("swapaxes", lambda x: x.swapaxes(0, -1), "m2n"),
    same("permute", lambda x: x.permute(2, 0, 1), "m2n"),
    same("moveaxis", lambda x: x.moveaxis(0, -1), "m2n"),
    same("broadcast_to", lambda x: x.broadcast_to((2, *x.shape)), any_rank=True),
    Row("flip", lambda x: x.flip(1), lambda x: x.flip(1)),
    same("roll", lambda x: x.roll((1, -2), (0, 1))),
    same("tile", lambda x: x.tile((2, 2))),
    Row(
        "meshgrid",
        lambda *xs: nn.stack(nn.meshgrid(*xs, indexing="xy")),
        lambda *xs: T.stack(T.meshgrid(*xs, indexing="xy")),
        "m, n, 2",
    ),
    Row("repeat", lambda x: x.repeat(2, axis=0), lambda x: x.repeat_interleave(2, 0)),
    Row("repeat last", lambda x: x.repeat(2, axis=1), lambda x: x.repeat_interleave(2, 1)),
    Row("concatenate", lambda *xs: nn.concatenate(xs, 1), lambda *xs: T.cat(xs, 1), "mn, mk"),
    Row("stack", lambda *xs: nn.stack(xs), lambda *xs: T.stack(xs), TWO, any_rank=True),
    Row(
        "split",
        lambda x: nn.stack(x.split(sections=2, axis=1)),
        lambda x: T.stack(x.chunk(2, 1)),
    ),
    Row(
        "chunks",
        lambda x: nn.stack(x.chunks((1, max(x.shape[1], 1), x.shape[2] // 2))),
        lambda x: T.stack([part for half in x.split(1) for part in half.chunk(2, 2)]),
        "2mn",
    ),
    *(
        functional("pad", (1, 2, 2, 1), mode, specs="1mn", variant=mode)
        for mode in ("constant", "reflect", "replicate", "circular")
    ),
]
INDEXING = [
    same("index slices", lambda x: x[1:, ::2]),
    same("index rows", lambda x, i: x[i], "mn, m:row"),
    same("index columns", lambda x, i: x[:, i], "mn, n:column"),
    same("index pairs", lambda x, i, j: x[i, j], "mn, mn:row, mn:column"),
    Row(
        "index_assign slices",
        lambda x, v: x.index_assign(np.s_[:, :1], v),
        lambda x, v: torch_assign(x, np.s_[:, :1], v),
        "mn, m1",
    ),
    Row("index_assign rows", nn.Tensor.index_assign, torch_assign, "mn, m:each row, mn"),
    Row("take_along_axis", nn.take_along_axis, lambda x, i: x.gather(1, i), "mn, mk:column"),
    Row("scatter_add", nn.scatter_add, lambda x, i, v: x.scatter_add(1, i, v), "mn, mk:column, mk"),
    Row(
        "one_hot",
        lambda i, x: nn.one_hot(i, x.shape[0]),
        lambda i, x: TF.one_hot(i, len(x)),
        "m:column, n:mask",
    ),
]
CREATION = [
    Row(
        "tensor", lambda x: nn.tensor(x), lambda x: x.detach().clone(), "mn:integer", any_rank=True
    ),
    made("zeros", nn.zeros, lambda shape: T.zeros(shape)),
    made("ones", nn.ones, lambda shape: T.ones(shape)),
    made("full", lambda s, device: nn.full(s, 0.5, device=device), lambda s: T.full(s, 0.5)),
    *map(pointwise, ("zeros_like", "ones_like")),
    Row("full_like", lambda x: nn.full_like(x, 2), lambda x: T.full_like(x, 2), any_rank=True),
    made(
        "arange",
        lambda s, device: nn.arange(s[0] * s[1], device=device),
        lambda s: T.arange(s[0] * s[1]),
    ),
    made(
        "linspace",
        lambda s, device: nn.linspace(0, 11, s[0] * s[1], device=device),
        lambda s: T.linspace(0, 11, s[0] * s[1]),
    ),
    made("eye", lambda s, device: nn.eye(*s, device=device), lambda s: T.eye(*s)),
    made("uniform", nn.random.uniform, lambda s: T.rand(s), random=True),
    made("normal", nn.random.normal, lambda s: T.randn(s), random=True),
    made(
        "integers",
        lambda s, device: nn.random.integers(0, 9, s, device),
        lambda s: T.randint(9, s),
        random=True,
    ),
    made(
        "permutation",
        lambda s, device: nn.random.permutation(s[0] * s[1], device),
        lambda s: T.randperm(s[0] * s[1]),
        random=True,
    ),
    Row(
        "bernoulli",
        nn.random.bernoulli,
        lambda p: T.bernoulli(p.detach()).bool(),
        "mn:share",
        random=True,
    ),
    Row(
        "categorical",
        nn.random.categorical,
        lambda x: T.multinomial(x.detach().softmax(1), 1)[:, 0],
        random=True,
    ),
]
FUNCTIONAL = [
    *(
        functional(x, any_rank=True)
        for x in "relu leaky_relu elu gelu silu softplus sigmoid".split()
    ),
    functional("gelu", variant="tanh", approximate="tanh", any_rank=True),
    functional("prelu", specs=ROW_WISE),
    Row("log_sigmoid", F.log_sigmoid, lambda x: TF.logsigmoid(x), any_rank=True),
    Row("clipped_relu", F.clipped_relu, lambda x: TF.hardtanh(x, 0, 1), any_rank=True),
    Row(
        "squared_clipped_relu",
        F.squared_clipped_relu,
        lambda x: TF.hardtanh(x, 0, 1) ** 2,
        any_rank=True,
    ),
    *(functional(x, n, variant=f"axis={n}") for x in ("softmax", "log_softmax") for n in (0, 1)),
    functional("linear", specs="mk, nk, n"),
    Row(
        "layer_norm",
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        lambda x, w, b: TF.layer_norm(x, w.shape, w, b),
        "mn, n, n",
    ),
    *(functional(x, any_rank=True) for x in "relu6 hardtanh hardswish mish".split()),
    Row("hardsigmoid", F.hardsigmoid, lambda x: TF.relu6(x + 3) / 6, any_rank=True),
    functional("glu"),
    Row(
        "rms_norm",
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
        lambda x, w: TF.rms_norm(x, w.shape, w, 1e-6),
        ROW_WISE,
    ),
    Row(
        "group_norm",
        lambda x, w, b: F.group_norm(x, 1, w, b),
        lambda x, w, b: TF.group_norm(x, 1, w, b),
        "mn, n, n",
    ),
    Row(
        "batch_norm",
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
        lambda x, w, b: TF.batch_norm(x, None, None, w, b, True),
        "mn, n, n",
    ),
    functional("interpolate", specs="m1n", scale_factor=2, mode="linear"),
    Row(
        "rotary_embedding",
        F.rotary_embedding,
        lambda x, c, s: x * c.tile(2) + T.cat([-x[..., 1:] * s, x[..., :1] * s], -1),
        "mn2, n1, n1",
    ),
    functional("dropout", 0.25, any_rank=True)._replace(random=True),
    functional("normalize"),
    functional("cosine_similarity", specs=TWO),
    Row(
        "fake_quantize",
        lambda x: F.fake_quantize(x, 0.25, 1, -4, 5),
        lambda x: T.fake_quantize_per_tensor_affine(x, 0.25, 1, -4, 5),
        any_rank=True,
        true_gradient=False,
    ),
]
WINDOWED = [
    functional("conv1d", specs="m2n, 223, 2", padding=1),
    functional("conv2d", specs="m2n2, 2123", padding=1, stride=(1, 2), groups=2),
    functional("conv_transpose2d", specs="m1n2, 1222, 2", stride=2),
    functional("max_pool2d", 3, 2, 1, specs="1mn2"),
    functional("avg_pool2d", 2, specs="m1n2"),
    functional("adaptive_max_pool2d", (3, 1), specs="m1n2"),
    functional("adaptive_avg_pool2d", (3, 1), specs="m1n2"),
    functional("scaled_dot_product_attention", specs="m22, m32, m3n"),
    functional("embedding", specs="m:column, nk"),
    functional("embedding_bag", specs="m2:column, nk"),
]
LOSSES = [
    *(functional(name, specs=TWO, any_rank=True) for name in ("mse_loss", "l1_loss")),
    Row("rmse_loss", F.rmse_loss, lambda x, y: TF.mse_loss(x, y).sqrt(), TWO, any_rank=True),
    functional("huber_loss", specs=TWO, any_rank=True, delta=0.7),
    functional("smooth_l1_loss", specs=TWO, any_rank=True, beta=0.7),
    functional("cross_entropy", specs="mn, m:column"),
    functional("cross_entropy", specs="mn, m:column", variant="smoothed", label_smoothing=0.25),
    functional("cross_entropy", specs="mn, mn:share", variant="probabilities"),
    functional("nll_loss", specs="mn, m:column"),
    functional("binary_cross_entropy", specs="mn:share, mn:share", any_rank=True),
    functional("binary_cross_entropy_with_logits", specs="mn, mn:share", any_rank=True),
    functional("kl_div", specs="mn, mn:share", any_rank=True, reduction="sum"),
]

from tests.autograd.irregular_table import IRREGULAR  # noqa: E402 (it uses the names above)

ROWS = [
    *ARITHMETIC,
    *LOGIC,
    *REDUCTIONS,
    *PRODUCTS,
    *LINALG,
    *FOURIER,
    *SHAPES,
    *INDEXING,
    *IRREGULAR,
    *CREATION,
    *FUNCTIONAL,
    *WINDOWED,
    *LOSSES,
]
