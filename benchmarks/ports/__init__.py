"""Ten jobs, each in nnkit and in PyTorch. The tests run them small, and the benchmark large.

A port has `batches(count, small)`, `weights(small)`, and `nnkit_step` and `torch_step`. Those take
`(weights, small)` and give a step, which trains on a batch and returns the loss.
"""

from importlib import import_module
from types import ModuleType

NAMES = """
    maml per_sample_clipping ensemble gaussian_process normalizing_flow ppo graph_attention
    routed_experts selective_scan speech_ctc
""".split()


def port(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")
