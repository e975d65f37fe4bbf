"""`torch.nn`, with the few layers of the timed models that it lacks, in their best form."""

from types import SimpleNamespace

import torch


class SparseLinear(torch.nn.Module):
    def __init__(self, features, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(features, width))
        self.bias = torch.nn.Parameter(torch.empty(width))

    def forward(self, indices):
        return torch.nn.functional.embedding_bag(indices, self.weight, mode="sum") + self.bias


class RotaryEmbedding(torch.nn.Module):
    def __init__(self, size, length):
        super().__init__()
        angles = torch.outer(torch.arange(length), 10000.0 ** (-torch.arange(0, size, 2) / size))
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)


nn = SimpleNamespace(
    **vars(torch.nn),
    SparseLinear=SparseLinear,
    SparseBatch=lambda indices, size: indices,
    RotaryEmbedding=RotaryEmbedding,
    concatenate=torch.concatenate,
    zeros=torch.zeros,
    index_select=lambda x, rows: x.index_select(0, rows),
    scatter_add=lambda zeros, rows, values, axis: zeros.index_add_(axis, rows[:, 0], values),
)
