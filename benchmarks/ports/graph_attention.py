"""A graph attention network that classifies small graphs, each batch of them merged into one."""

import numpy as np

import nnkit as nn
from benchmarks.peers import import_torch
from nnkit import functional as F

HEADS, CLASSES = 4, 10


def _sizes(small):
    """Graphs in a batch, the most nodes in one, features, width and layers."""
    return (5, 14, 10, 16, 1) if small else (32, 60, 32, 128, 3)


def batches(count, small):
    """A node has a loop, and two random edges that run both ways."""
    graphs, most, features, _, _ = _sizes(small)
    rng, made = np.random.default_rng(0), []
    for _ in range(count):
        sizes, labels = rng.integers(10, most + 1, graphs), rng.integers(0, CLASSES, graphs)
        owners, nodes = np.repeat(np.arange(graphs), sizes), np.arange(sizes.sum())
        ends, starts = sizes.cumsum()[owners], np.tile(nodes, 2)
        others = rng.integers(ends - sizes[owners], ends, (2, nodes.size)).ravel()
        x = rng.standard_normal((nodes.size, features), "float32")
        x[nodes, labels[owners]] += 1
        made.append((x, np.r_[nodes, starts, others], np.r_[nodes, others, starts], owners, labels))
    return made


def _network(layers, small):
    *_, features, width, depth = _sizes(small)
    made = {"embed": layers.Linear(features, width), "head": layers.Linear(width, CLASSES)}
    for n in range(depth):
        made[f"value{n}"] = layers.Linear(width, width)
        for name in ("sender", "receiver"):
            made[f"{name}{n}"] = layers.Linear(width, HEADS, bias=False)
    return made, range(depth)


def weights(small):
    net, _ = _network(nn, small)
    nn.visitors.build(net, seed=0)
    return nn.visitors.state_dict(net)


def nnkit_step(weights, small):
    net, layers = _network(nn, small)
    nn.visitors.load_state_dict(net, weights)
    optimizer = nn.optim.AdamW(net, lr=1e-3)

    def step(x, sources, targets, owners, labels):
        x, nodes = net["embed"](x), x.shape[0]
        for n in layers:
            values = net[f"value{n}"](x)
            scores = net[f"sender{n}"](values)[sources] + net[f"receiver{n}"](values)[targets]
            shares = nn.segment_softmax(F.leaky_relu(scores, 0.2), targets, nodes)
            messages = values.reshape(nodes, HEADS, -1)[sources] * shares[..., None]
            x = x + F.elu(nn.segment_sum(messages, targets, nodes).flatten(1))
        loss = F.cross_entropy(net["head"](nn.segment_mean(x, owners, labels.shape[0])), labels)
        optimizer.step(loss.backward())
        return loss

    return step


def torch_step(weights, small):
    torch = import_torch()
    TF, (net, layers) = torch.nn.functional, _network(torch.nn, small)
    net = torch.nn.ModuleDict(net)
    net.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3, fused=True)

    def sums(values, ids, count):
        return values.new_zeros(count, *values.shape[1:]).index_add_(0, ids, values)

    def softmax(scores, ids, count):
        top, spread = scores.new_zeros(count, HEADS), ids[:, None].expand_as(scores)
        top.scatter_reduce_(0, spread, scores.detach(), "amax", include_self=False)
        shares = (scores - top.index_select(0, ids)).exp()
        return shares / sums(shares, ids, count).index_select(0, ids)

    def step(*batch):
        x, sources, targets, owners, labels = map(torch.from_numpy, batch)
        x, nodes = net["embed"](x), len(x)
        for n in layers:  # with `index_select`, since `x[rows]` has a slow gradient
            values = net[f"value{n}"](x)
            scores = net[f"sender{n}"](values).index_select(0, sources)
            scores = scores + net[f"receiver{n}"](values).index_select(0, targets)
            shares = softmax(TF.leaky_relu(scores, 0.2), targets, nodes)
            messages = values.index_select(0, sources).unflatten(1, (HEADS, -1)) * shares[..., None]
            x = x + TF.elu(sums(messages.flatten(1), targets, nodes))
        means = sums(x, owners, len(labels)) / owners.bincount()[:, None]
        loss = TF.cross_entropy(net["head"](means), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
