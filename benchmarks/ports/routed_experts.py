"""A mixture-of-experts layer that sends each token to two of eight feed-forward networks."""

import numpy as np

import nnkit as nn
from benchmarks.peers import import_torch
from nnkit import functional as F

EXPERTS, CHOSEN, BALANCE = 8, 2, 0.01


def _sizes(small):
    """The most tokens in a batch, the width, and the experts' hidden width."""
    return (40, 8, 16) if small else (1024, 128, 512)


def batches(count, small):
    most, width, _ = _sizes(small)
    rng = np.random.default_rng(0)
    tokens = [
        rng.standard_normal((n, width), "float32") for n in rng.integers(most // 4, most, count)
    ]
    return [(x, np.sin(x[:, ::-1])) for x in tokens]


def weights(small):
    _, width, hidden = _sizes(small)
    rng = np.random.default_rng(1)
    shapes = {
        "router": (width, EXPERTS),
        "up": (EXPERTS, width, hidden),
        "down": (EXPERTS, hidden, width),
    }
    return {
        k: rng.standard_normal(shape, "float32") / shape[-2] ** 0.5 for k, shape in shapes.items()
    }


def nnkit_step(weights, small):
    net = {name: nn.Parameter.of(x) for name, x in weights.items()}
    optimizer = nn.optim.AdamW(net, lr=1e-3)

    def step(x, y):
        x = nn.tensor(x)
        odds = F.softmax(x @ net["router"])
        gates, experts = odds.topk(CHOSEN)
        order, sizes = (
            experts.flatten().argsort(),
            nn.bincount(experts.flatten(), minlength=EXPERTS),
        )
        tokens = order // CHOSEN
        hidden = F.gelu(nn.grouped_matmul(x[tokens], net["up"], sizes))
        outputs = nn.grouped_matmul(hidden, net["down"], sizes) * gates.flatten()[order, None]
        imbalance = EXPERTS * (odds.mean(0) * sizes).sum() / tokens.size
        loss = F.mse_loss(x.index_add(0, tokens, outputs), y) + BALANCE * imbalance
        optimizer.step(loss.backward())
        return loss

    return step


def torch_step(weights, small):
    torch = import_torch()
    TF, router = torch.nn.functional, torch.tensor(weights["router"], requires_grad=True)
    ups, downs = ([torch.tensor(x, requires_grad=True) for x in weights[k]] for k in ("up", "down"))
    optimizer = torch.optim.AdamW([router, *ups, *downs], lr=1e-3, fused=True)

    def step(*batch):
        x, y = map(torch.from_numpy, batch)
        odds = (x @ router).softmax(-1)
        gates, experts = odds.topk(CHOSEN)
        total = x.clone()
        for expert, (up, down) in enumerate(zip(ups, downs, strict=True)):
            tokens, ranks = torch.where(experts == expert)
            outputs = TF.gelu(x.index_select(0, tokens) @ up) @ down
            total.index_add_(0, tokens, outputs * gates[tokens, ranks, None])
        sizes = experts.flatten().bincount(minlength=EXPERTS)
        imbalance = EXPERTS * (odds.mean(0) * sizes).sum() / experts.numel()
        loss = TF.mse_loss(total, y) + BALANCE * imbalance
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
