"""The pretrained models in nnkit and in its peers, each in its best ordinary form.

Each function gives a step from NumPy inputs to a NumPy result, and imports only its own library.
As a program, this loads one model, runs it once, and prints a line and then its memory's status.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

PROMPT = np.arange(1000, 1016)[None]


def nnkit_generate(folder: str, dtype: str, count: int) -> Callable:
    from nnkit.models import from_pretrained

    model = from_pretrained(folder, dtype)
    return lambda ids: model.generate(ids, count, eos_token_id=()).numpy()


def transformers_generate(folder: str, dtype: str, count: int) -> Callable:
    import torch
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(ids: np.ndarray) -> np.ndarray:
        return model.generate(torch.from_numpy(ids), max_new_tokens=count, do_sample=False).numpy()

    return generate


def nnkit_forward(folder: str) -> Callable:
    import nnkit as nn
    from nnkit.models import from_pretrained

    model = nn.no_grad()(nn.compile(from_pretrained(folder)))
    return lambda *inputs: np.asarray(model(*inputs))


def transformers_encode(folder: str) -> Callable:
    import torch
    from transformers import AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = torch.inference_mode()(AutoModel.from_pretrained(folder, add_pooling_layer=False))
    return lambda *inputs: model(*map(torch.from_numpy, inputs)).last_hidden_state.numpy()


def onnx_encode(folder: str) -> Callable:
    from onnxruntime import InferenceSession

    session = InferenceSession(f"{folder}/onnx/model.onnx", providers=["CPUExecutionProvider"])
    return lambda ids, mask: session.run(
        None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    )[0]


def timm_classify(folder: str, folds_norms: bool = False) -> Callable:
    import torch
    from torch.fx.experimental.optimization import fuse

    from benchmarks.timm_import import import_timm

    model = import_timm().create_model(f"local-dir:{folder}", pretrained=True).eval()
    model = (fuse(model) if folds_norms else model).to(memory_format=torch.channels_last)

    @torch.inference_mode()
    def classify(images: np.ndarray) -> np.ndarray:
        return model(torch.from_numpy(images).contiguous(memory_format=torch.channels_last)).numpy()

    return classify


if __name__ == "__main__":
    function, folder, *generation = sys.argv[1:]
    if generation:
        output = globals()[function](folder, generation[0], int(generation[1]))(PROMPT)
    else:
        output = globals()[function](folder)(PROMPT, np.ones_like(PROMPT))
    print(output.shape, flush=True)
    print(Path("/proc/self/status").read_text())
