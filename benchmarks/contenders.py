"""A training step in each framework, in its best ordinary form.

Each step takes a NumPy batch and returns the loss. Frameworks are imported only where they run.
"""

from collections.abc import Callable
from functools import partial

from benchmarks.peers import import_torch
from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY, Workload


def nnkit_step(workload: Workload, weights: dict, compiled: bool, device: str = "cpu") -> Callable:
    import nnkit as nn
    from nnkit import functional as F

    model = workload.made_with(nn, F).load_state_dict(weights).to(device, workload.dtype)
    optimizer = nn.optim.AdamW(model, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        optimizer.step(loss.backward())
        return loss

    return nn.compile(step) if compiled else step


def torch_step(workload: Workload, weights: dict, compiled: bool, device: str = "cpu") -> Callable:
    torch = import_torch()
    from benchmarks.torch_layers import nn

    model = workload.made_with(nn, torch.nn.functional)
    model.load_state_dict({name: torch.from_numpy(x) for name, x in weights.items()})
    layout = torch.channels_last if len(workload.batch) == 4 else torch.preserve_format
    model.to(device, memory_format=layout)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )

    def loss_of(x, y):
        return torch.nn.functional.cross_entropy(model(x), y)

    if workload.dtype != "float32":  # the weights stay float32, like nnkit's master weights
        loss_of = torch.autocast(device, getattr(torch, workload.dtype))(loss_of)
    mode = None if device == "cpu" else "reduce-overhead"  # which uses CUDA graphs
    forward = torch.compile(loss_of, dynamic=False, mode=mode) if compiled else loss_of

    def tensors(x):
        if isinstance(x, tuple):
            return tuple(map(tensors, x))
        return torch.as_tensor(x).to(device, memory_format=layout)

    def step(x, y):
        optimizer.zero_grad()
        loss = forward(tensors(x), torch.as_tensor(y, device=device))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def jax_step(workload: Workload, weights: dict, asynchronous: bool) -> Callable:
    import jax
    import optax

    from benchmarks import jax_models

    jax.config.update("jax_cpu_enable_async_dispatch", asynchronous)
    layers = jax_models.arranged(workload.model, weights)
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    # As a flat list, the state costs less to pass than as optax's nested tuples.
    state, structure = jax.tree.flatten((layers, optimizer.init(layers)))

    def loss_of(layers, x, y):
        logits = getattr(jax_models, workload.model)(layers, x, *workload.sizes)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @partial(jax.jit, donate_argnums=0)
    def advance(state, x, y):
        layers, moments = jax.tree.unflatten(structure, state)
        loss, gradients = jax.value_and_grad(loss_of)(layers, x, y)
        updates, moments = optimizer.update(gradients, moments, layers)
        return jax.tree.leaves((optax.apply_updates(layers, updates), moments)), loss

    def step(x, y):
        nonlocal state
        state, loss = advance(state, x, y)
        return loss

    return step


OURS = {
    "nnkit compiled": partial(nnkit_step, compiled=True),
    "nnkit eager": partial(nnkit_step, compiled=False),
}
TORCH = {
    "PyTorch eager": partial(torch_step, compiled=False),
    "torch.compile": partial(torch_step, compiled=True),
}
PEERS = TORCH | {
    "jax.jit": partial(jax_step, asynchronous=True),
    "jax.jit, sync": partial(jax_step, asynchronous=False),
}
