"""Times matrix products beside PyTorch's, and fails unless the large ones are level with them."""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from math import prod

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.goals import LEVEL, Row, report
from benchmarks.peers import import_torch
from benchmarks.turns import in_turns, seconds

SHAPES = {
    "small": [(32, 64, 64), (128, 784, 256), (512, 512, 512)],
    "large": [(1024, 1024, 1024), (256, 2048, 2048), (2048, 2048, 2048)],
}
LAYOUTS = {"x @ y": (False, False), "x @ y.T": (False, True), "x.T @ y": (True, False)}
LINEAR = "x @ y.T"  # the one layout of int8, which is a quantized linear layer on float32 input
TOLERANCES = {"float32": 1e-5, "bfloat16": 1e-2, "int8": 5e-2}
ENGINES = ["fbgemm", "onednn"]  # of PyTorch's dynamically quantized linear layer
INT8_PEERS = [*(f"Linear, {engine}" for engine in ENGINES), "compiled _int_mm"]

Shape = tuple[int, int, int]


def _multiply(layout: str, y, x):
    flips = LAYOUTS[layout]
    return (x.T if flips[0] else x) @ (y.T if flips[1] else y)


def _count(shape: Shape) -> int:
    """Products to a call, to spread its cost."""
    return max(1, min(100, 2**28 // prod(shape)))


def _operands(shape: Shape, layout: str) -> list[np.ndarray]:
    """A stack of left operands, and the right one."""
    left, right = (
        side[::-1] if flip else side
        for side, flip in zip((shape[:2], shape[1:]), LAYOUTS[layout], strict=True)
    )
    rng = np.random.default_rng(0)
    return [rng.standard_normal(x, "float32") for x in [(_count(shape), *left), right]]


def _check(result: object, dtype: str, shape: Shape, layout: str) -> None:
    stack, y = _operands(shape, layout)
    with threadpool_limits(1, "blas"):  # or its threads would spin while others are timed
        expected = _multiply(layout, y, stack[0])
    error = np.sqrt(np.mean((np.asarray(result, "float32") - expected) ** 2)) / expected.std()
    assert error < TOLERANCES[dtype], f"{dtype} {layout} of {shape} is off by {error:.2g}"


@cache
def _nnkit_call(dtype: str, shape: Shape, layout: str) -> Callable:
    import nnkit as nn

    stack, y = _operands(shape, layout)
    if dtype == "int8":
        layer = nn.Linear(*shape[1:], bias=False).build().load_state_dict({"weight": y})
        stack, y = nn.tensor(stack), layer.quantize("int8")
    else:
        stack, y = nn.tensor(stack, dtype), nn.tensor(y, dtype)

    @nn.no_grad()
    @nn.compile
    def multiply(stack, y):
        first, *rest = (y(x) if dtype == "int8" else _multiply(layout, y, x) for x in stack)
        return first, sum(x[0, 0] for x in rest)

    _check(multiply(stack, y)[0], dtype, shape, layout)
    return partial(multiply, stack, y)


def _torch_int8(x, y) -> tuple[list[Callable], Callable]:
    """The layers of `INT8_PEERS`, and the bare product of `x` and `y` as integers."""
    torch = import_torch()
    warnings.filterwarnings("ignore", ".*deprecated")

    def dynamic(engine: str) -> Callable:
        torch.backends.quantized.engine = engine
        layer = torch.nn.Sequential(torch.nn.Linear(*y.shape[::-1], bias=False))
        layer[0].weight.data = y
        return torch.ao.quantization.quantize_dynamic(layer)[0]

    def quantized(x):
        scales = x.abs().amax(1, keepdim=True) / 127
        return (x * scales.reciprocal()).round().to(torch.int8), scales

    def linear(x):
        rows, scales = quantized(x)
        return torch._int_mm(rows, weight) * scales * weight_scales

    (rows, _), (weight, weight_scales) = quantized(x), (part.T for part in quantized(y))
    weight = min(weight, weight.contiguous(), key=lambda w: seconds(lambda: torch._int_mm(rows, w)))
    layers = [*map(dynamic, ENGINES), torch.compile(linear, dynamic=False, fullgraph=True)]
    return layers, lambda _: torch._int_mm(rows, weight)


@cache
def _torch_calls(dtype: str, shape: Shape, layout: str) -> list[Callable]:
    torch = import_torch()
    stack, y = map(torch.from_numpy, _operands(shape, layout))
    if dtype == "int8":
        forms, *limit = _torch_int8(stack[0], y)
    else:
        stack, y = (x.to(getattr(torch, dtype)) for x in (stack, y))
        forms, limit = [partial(_multiply, layout, y)], []
    for form in forms:
        _check(form(stack[0]).float().numpy(), dtype, shape, layout)
    each = stack.unbind()
    return [lambda form=form: [form(x) for x in each] for form in forms + limit]


def time_nnkit(*case: object) -> float:
    return seconds(_nnkit_call(*case))


def time_torch(*case: object) -> list[float]:
    return [seconds(call) for call in _torch_calls(*case)]


def rows(dtype: str, sizes: list[str], measure: Callable) -> Iterator[Row]:
    layouts, peers = ([LINEAR], INT8_PEERS) if dtype == "int8" else (LAYOUTS, ["PyTorch"])
    cases = [(dtype, shape, x) for size in sizes for shape in SHAPES[size] for x in layouts]
    for (_, shape, layout), our_time, their_times in zip(cases, *measure(cases), strict=True):
        work = 2e-9 * _count(shape) * prod(shape)
        ours, theirs = work / our_time, work / their_times
        best, least = theirs[: len(peers)].argmax(), LEVEL if shape in SHAPES["large"] else None
        figures = f"{ours:.0f}", peers[best], f"{theirs[best]:.0f}", ours / theirs[best]
        yield Row(f"{'x'.join(map(str, shape))}, {layout}", *figures, least)
        for limit in theirs[len(peers) :]:
            yield Row("", "", "bare _int_mm", f"{limit:.0f}", ours / limit)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=4)
    options, missed = parser.parse_args(), False
    with in_turns(time_nnkit, time_torch, options.rounds) as measure:
        for dtype in options.only:
            title = f"GFLOP/s in {dtype}, by rows, inner size and columns"
            missed |= report(list(rows(dtype, options.sizes, measure)), title)
    return missed


if __name__ == "__main__":
    sys.exit(main())
