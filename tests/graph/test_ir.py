"""A graph is plain data, and keeps the ops that it was made from."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from nnkit.backends.allocation import Workspace
from nnkit.backends.cpu.plan import Plan
from nnkit.backends.plans import CPU_TARGET, CUDA_TARGET, Owner
from nnkit.functional.recurrence import recur
from nnkit.graph.passes.decompose import decompose
from nnkit.graph.passes.simplify import simplify
from nnkit.graph.primitives import Kind
from nnkit.graph.sizes import symbols_of
from tests.graph.test_passes import graph_of

RNG = np.random.default_rng(0)
RUN_PICKLED = """
import pickle, sys
from tests.graph.test_ir import result_bytes
for graph, arrays in pickle.load(sys.stdin.buffer):
    print(result_bytes(graph, arrays))
"""


def names(graph):
    computed = (x for x in graph.nodes if x.kind not in (Kind.SOURCE, Kind.VIEW))
    return [x.primitive.name for x in computed if x.primitive.name != "result"]


def differentiated(function):
    def both(*operands):
        operands = [nn.tensor(x, requires_grad=True) for x in operands]
        y = function(*operands)
        return y.detach(), *nn.grad(y, operands, upstream=y.detach())

    return both


def lstm(x, input_weight, weight):
    first = [nn.zeros((2, 4))] * 2
    return recur("lstm", x, first, input_weight, weight)[0]


NAMED = {
    "conv2d": (lambda x, w: F.conv2d(x, w, padding=1), (2, 3, 6, 6), (4, 3, 3, 3)),
    "conv_transpose1d": (lambda x, w: F.conv_transpose1d(x, w, stride=2), (2, 3, 6), (3, 2, 3)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2), (2, 3, 6, 6)),
    "adaptive_avg_pool1d": (lambda x: F.adaptive_avg_pool1d(x, 4), (2, 3, 6)),
    "layer_norm": (lambda x, w: F.layer_norm(x, 4, w), (3, 4), (4,)),
    "rms_norm": (lambda x: F.rms_norm(x, 4), (3, 4)),
    "group_norm": (lambda x: F.group_norm(x, 2), (3, 4, 5)),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), (3, 4)),
    "softmax": (F.softmax, (3, 4)),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), (2, 32, 8)),
    "recurrence": (lstm, (5, 2, 3), (16, 3), (16, 4)),
}


def graph_for(name):
    function, *shapes = NAMED[name]
    return graph_of(differentiated(function), *shapes)


def test_a_cnn_prints_as_a_handful_of_named_ops():
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    graph = graph_of(nn.Sequential(*layers).build(0).eval(), (2, 3, 8, 8))
    assert names(graph) == ["conv2d", "batch_norm_inference", "maximum", "max_pool2d"]
    convolution = "conv2d(v0, v1, v2, stride=(1, 1), padding=(1, 1), dilation=(1, 1), groups=1)"
    assert f"v3: float32[2, 4, 8, 8] = {convolution}" in str(graph).splitlines()


@pytest.mark.parametrize("name", NAMED)
def test_an_op_and_its_gradient_are_one_node_each(name):
    graph = graph_for(name)
    assert [x for x in names(graph) if x.startswith(name)] in (
        [name, f"{name}_vjp"],
        [name, f"{name}_gradient"],
    )
    for target in (CPU_TARGET, CUDA_TARGET):
        assert Kind.NAMED not in {x.kind for x in decompose(graph, target).nodes}


@pytest.mark.parametrize(("name", "loop"), [("attention", "each"), ("recurrence", "scan")])
def test_a_backend_chooses_whether_a_decomposition_has_loops(name, loop):
    assert names(decompose(graph_for(name), CPU_TARGET)).count(loop) == 2
    assert loop not in names(decompose(graph_for(name), CUDA_TARGET))


def test_a_vjp_does_not_repeat_the_forward_pass():
    assert names(simplify(decompose(graph_for("layer_norm"), CPU_TARGET))).count("sqrt") == 1


def test_a_product_keeps_its_operands_dtype_and_names_its_accumulator():
    function = differentiated(lambda x, y: x.to("bfloat16") @ y.to("bfloat16"))
    products = [x for x in graph_of(function, (4, 5), (5, 6)).nodes if x.primitive.name == "matmul"]
    assert len(products) == 3
    for node in products:
        assert {x.dtype.name for x in (node, *node.operands)} == {"bfloat16"}
        assert node.params["accumulator"] == np.float32


def test_graphs_compare_and_hash_by_what_they_compute():
    graphs = {graph_for(name) for name in [*NAMED, *NAMED]}
    assert len(graphs) == len(NAMED)
    assert graph_of(lambda x: x + 1, (2,)) != graph_of(lambda x: x + 2, (2,))


def result_bytes(graph, arrays):
    plan = Plan(graph, symbols_of([x.params for x in graph.nodes]), Workspace(), Owner(graph, ()))
    return b"".join(x.tobytes() for x in plan.bind(plan.symbols.inputs()[:-1]).run(arrays)).hex()


def test_a_pickled_graph_gives_the_same_bits_in_another_process():
    graphs = [graph_for(name) for name in ("conv2d", "layer_norm", "attention", "recurrence")]
    graphs += [decompose(graph, CPU_TARGET) for graph in graphs[2:]]
    cases = [(x, [RNG.normal(size=y.shape).astype(y.dtype) for y in x.inputs]) for x in graphs]
    pickled = pickle.dumps(cases)
    assert [graph for graph, _ in pickle.loads(pickled)] == graphs
    expected = [result_bytes(*case) for case in cases]
    command, root = [sys.executable, "-c", RUN_PICKLED], Path(__file__).parents[2]
    assert subprocess.check_output(command, input=pickled, cwd=root).decode().split() == expected


def test_a_graph_with_checks_and_writes_pickles_however_deep():
    count = nn.Buffer.of(0.0)

    def deep(x):
        for _ in range(3000):
            x = x.sin()
        count.assign(count + 1)
        return x[x.argmax()[None]]

    graph = graph_of(deep, (3,))
    twin = pickle.loads(pickle.dumps(graph))
    assert (twin, str(twin), len(twin.writes)) == (graph, str(graph), 1)
    assert "check" in names(twin)
