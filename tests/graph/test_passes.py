"""Each pass on a graph small enough to read."""

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from nnkit.backends.cpu.lowering.codegen import loop_task
from nnkit.backends.nests import Nest
from nnkit.backends.plans import CPU_TARGET
from nnkit.graph import pipeline
from nnkit.graph.layouts import layout_of
from nnkit.graph.passes.hoist_views import hoist_views
from nnkit.graph.passes.memory_order import follow_memory_order
from nnkit.graph.passes.simplify import simplify
from nnkit.graph.passes.split_reductions import split_reductions
from nnkit.graph.primitives import NotAView
from nnkit.graph.schedule.steps import IterationSpace, loops_over
from nnkit.graph.sizes import Symbols
from nnkit.jit.recording import record
from nnkit.jit.structure import Call, flatten
from tests.helpers import assert_close


def graph_of(function, *shapes):
    positional = tuple(flatten(nn.zeros(shape), []) for shape in shapes)
    return record(function, Call(True, positional, flatten({}, [])), Symbols(), False).graph


def schedule(graph):
    return pipeline.schedule(graph, CPU_TARGET)


def steps_of(function, *shapes):
    _, memory = schedule(graph_of(function, *shapes))
    return [" ".join(node.primitive.name for node in step.nodes) for step in memory.steps]


def test_a_graph_prints_as_a_program():
    assert str(graph_of(lambda x: (x * 2).sum(1, keepdims=True), (3, 4))).splitlines() == [
        "v0: float32[3, 4] = input()",
        "v1: float32[] = constant(2.0)",
        "v2: float32[3, 4] = multiply(v0, v1)",
        "v3: float32[3, 1] = sum(v2, axes=(1,))",
        "return v3",
    ]


@pytest.mark.parametrize(
    ("function", "remaining"),
    [
        (lambda x: x.exp() + x.exp(), "input exp add"),
        (lambda x: (x * (nn.tensor(3.0) - 2)).reshape(-1).reshape(3, 1).sum(1, True), "input"),
        (lambda x: x.broadcast_to((3, 9)).exp(), "input exp broadcast_to"),
        (lambda x: x[:0].sum(), "input constant"),
        (lambda x: (x.log(), x[[0, 1]])[0], "input log"),
    ],
)
def test_simplify(function, remaining):
    nodes = simplify(graph_of(function, (3, 1))).nodes
    assert " ".join(node.primitive.name for node in nodes) == remaining


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (lambda x: F.relu(x @ x.T + 1), ["matmul", "add maximum"]),
        (lambda x: x @ x[:, :2], ["multiply sum multiply sum", "copy copy"]),
        (lambda x: x @ x[0], ["multiply sum"]),
        (F.softmax, ["max subtract exp sum divide multiply"]),
        (lambda x: (x * x).sum(0, keepdims=True), ["multiply sum"]),
        (lambda x: (x.exp().T + x.T).T, ["exp add"]),
        (lambda x: x.exp().T + x, ["exp", "add"]),
        (lambda x: x.exp().reshape(2, 8).sum(1), ["exp sum"]),
        (lambda x: nn.concatenate([x.exp(), x.log()]), ["exp log copy copy"]),
        (lambda x: x.T.reshape(-1) + 1, ["copy", "add"]),
        (
            lambda x: x - x.max(0, keepdims=True) - x.max(1, keepdims=True),
            ["max", "subtract max subtract"],
        ),
    ],
)
def test_fusion(function, steps):
    assert steps_of(function, (4, 4)) == steps


def test_two_inputs_of_one_shape_stay_apart():
    scaled = nn.compile(lambda x, y: nn.ones(3) * x - nn.ones(3) * y)
    assert scaled(nn.full(3, 5.0), nn.full(3, 2.0)).tolist() == [3, 3, 3]


def test_layer_norm_is_one_step():
    (step,) = steps_of(lambda x, w: F.layer_norm(x, 4, w, w), (3, 4), (4,))
    assert {"sum", "subtract", "sqrt", "multiply", "add"} <= set(step.split())


def test_a_large_total_is_taken_by_rows_first():
    assert steps_of(lambda x: x.exp().sum(keepdims=True), (300, 400)) == ["exp sum", "sum"]


@pytest.mark.parametrize(
    ("update", "steps"),
    [
        (lambda field, x: field.assign(field + x), ["add"]),
        (lambda field, x: field.assign(field.T + x), ["add", "copy"]),
        (lambda field, x: field.assign(field @ x), ["matmul", "copy"]),
        (lambda field, x: field.assign(x @ x), ["matmul"]),
        (lambda field, x: field.assign(field.index_assign([2, 0], x[:2])), ["put"]),
        (lambda field, x: field.assign(field.index_assign(1, x[0])), ["assemble"]),
        (lambda field, x: field.assign(field.index_assign(1, field[0])), ["assemble", "copy"]),
    ],
)
def test_a_write_goes_straight_to_its_field_when_that_is_safe(update, steps):
    field = nn.Buffer.of(np.ones((4, 4)))
    assert steps_of(lambda x: update(field, x), (4, 4)) == steps


def test_a_slot_that_threads_share_waits_for_a_value_of_its_size():
    def funnel(x, down, up):
        return x @ down @ up @ down @ down.T @ down @ up @ down

    _, memory = schedule(graph_of(funnel, (1024, 64), (64, 48), (48, 64)))
    slots = {(at, x.nbytes) for x, (array, at) in memory.places.items() if array == memory.arena}
    assert memory.arena_bytes == sum(size for _, size in slots) == 4 * 1024 * (64 + 48)

    def narrowing(x):
        for width in range(64, 8, -8):
            x = x @ nn.ones((x.shape[1], width)).cumsum(0)
        return x

    all_apart = 4 * sum(range(24, 72, 8)) << 16
    assert schedule(graph_of(narrowing, (1 << 16, 64)))[1].arena_bytes < all_apart


def test_arena_slots_are_reused():
    def chain(x):
        for _ in range(50):
            x = x @ x
        return x

    assert schedule(graph_of(chain, (16, 16)))[1].arena_bytes == 2 * 16 * 16 * 4


def test_views_become_strides():
    layout = layout_of(graph_of(lambda x: x[1:, ::-2].T, (3, 4)).outputs[0])
    assert layout[1:] == (7, (2, 2), (-2, 4))
    with pytest.raises(NotAView):
        layout_of(graph_of(lambda x: x.T.reshape(-1), (3, 4)).outputs[0])


def test_axes_merge_into_one_loop_where_no_operand_can_tell():
    layouts = [layout_of(node) for node in graph_of(lambda *xs: xs, (2, 3, 4), (4,)).outputs]
    assert loops_over(IterationSpace((2, 3, 4)), layouts[:1]) == [(24, False, (1,))]
    assert loops_over(IterationSpace((2, 3, 4)), layouts) == [
        (6, False, (4, 0)),
        (4, False, (1, 1)),
    ]


def channels_last(x):
    return x.moveaxis(-1, 1)


@pytest.mark.parametrize(
    ("function", "remaining"),
    [
        (lambda x: channels_last(x).exp().moveaxis(1, -1), "input exp"),
        (lambda x: channels_last(x).sum((2, 3), keepdims=True), "input sum reshape"),
        (lambda x: nn.concatenate([channels_last(x)] * 2, 1), "input assemble transpose"),
        (lambda x: channels_last(x) + x, "input transpose add"),
    ],
)
def test_work_follows_the_order_of_memory(function, remaining):
    nodes = simplify(follow_memory_order(graph_of(function, (4, 4, 4, 4)))).nodes
    assert " ".join(node.primitive.name for node in nodes) == remaining


def test_a_view_moves_ahead_only_of_work_that_it_does_not_repeat():
    def halves(x):
        y = x.exp()
        return y[:2] * y[2:]

    def overlapping(x):
        y = x.exp()
        return y[1:] * y[:-1]

    assert steps_of(halves, (4, 4)) == ["exp exp multiply"]
    assert steps_of(overlapping, (4, 4)) == ["exp", "multiply"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.sum() * 2).reshape(1, 1, 1) + x,
        lambda x: (x[:1].exp()[None] + x).sum(0),
        lambda x: nn.concatenate([(x.max() + 1)[None], x]),
    ],
)
def test_a_view_of_one_element_keeps_its_axes(function):
    x = nn.tensor([1.0, 2.0, 3.0])
    compiled, eager = nn.compile(function)(x), function(x)
    assert compiled.shape == eager.shape
    assert_close(compiled, eager)


def test_a_shared_operand_is_moved_once_however_many_paths_lead_to_it():
    def squared(x):
        for _ in range(12):
            x = x * x
        return x.reshape(-1).sin()

    graph = graph_of(squared, (4, 4))
    assert len(hoist_views(graph).nodes) == len(graph.nodes)


def test_a_cast_to_16_bits_follows_any_number_of_concatenations():
    def grown(x):
        y = x
        for _ in range(400):
            y = nn.concatenate([y, x])
        return y.to("bfloat16")

    (result,) = simplify(graph_of(grown, (2,))).results
    assert (result.primitive.name, result.dtype.name) == ("assemble", "bfloat16")


def test_a_product_reads_through_any_number_of_views():
    def shortened(x, y):
        for _ in range(1200):
            y = y[1:]
        return x @ y

    assert steps_of(shortened, (4, 4), (1204, 4)) == ["matmul"]


@pytest.mark.parametrize(
    ("first", "steps"), [(lambda x: x + 2, ["add max", "add max"]), (nn.exp, ["exp max", "max"])]
)
def test_a_cheap_value_is_computed_where_it_is_needed(first, steps):
    def twice(x):
        y = first(x)
        return y.max(0, keepdims=True), y.max(1, keepdims=True)

    assert steps_of(twice, (5, 5)) == steps


def test_a_convolution_stores_no_patches():
    def convolve(x, w):
        return F.conv2d(channels_last(x), w).moveaxis(1, -1)

    assert steps_of(convolve, (2, 9, 9, 4), (5, 4, 3, 3)) == ["folded_matmul"]


def test_column_sums_are_split_so_that_threads_share_the_rows():
    graph = split_reductions(graph_of(lambda x: x.sum((0, 1, 2), True), (8, 30, 30, 16)))
    assert [node.params["axes"] for node in graph.nodes[1:]] == [(2,), (1,), (0,)]


def test_a_loop_writes_over_what_it_is_the_last_to_read():
    graph = graph_of(lambda x: (x @ x).exp() @ x, (16, 16))
    assert schedule(graph)[1].arena_bytes == 16 * 16 * 4


@pytest.mark.parametrize("rows", [1, 2, 20])
def test_a_16_bit_weight_is_widened_only_inside_the_kernel(rows):
    layer = nn.Linear(300, 200).to("bfloat16").build(0)
    x = np.random.default_rng(0).normal(size=(rows, 300))
    assert schedule(graph_of(lambda: layer(x)))[1].arena_bytes < layer.weight.nbytes / 2
    assert_close(nn.compile(layer)(x), layer.to("float32", copy=True)(x), 2e-2, 2e-2)


def test_a_softmax_computes_each_exponential_once():
    (step,) = schedule(graph_of(F.softmax, (5, 40)))[1].steps
    assert loop_task(Nest.of(step), 1).source.count("exp(") == 1
