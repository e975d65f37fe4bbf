"""Small random models, with weights large enough that every token matters."""

import json

import numpy as np

from nnkit import models

WORDS, LONGEST = 23, 40
_TEXT = {"vocab_size": WORDS, "initializer_range": 0.5}
_LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": LONGEST,
}
SETTINGS = {
    "GPT2": _TEXT
    | {"n_embd": 16, "n_head": 4, "n_layer": 2, "n_positions": LONGEST, "eos_token_id": None},
    "Llama": _TEXT | _LAYERS | {"num_key_value_heads": 2, "eos_token_id": None},
    "Bert": _TEXT | _LAYERS,
    "ResNet": {"layers": (1, 2, 1, 1), "channels": (4, 4, 8, 8), "num_classes": 7},
}
IDS = np.random.default_rng(0).integers(1, WORDS, (2, 6))
IMAGES = np.random.default_rng(0).standard_normal((2, 3, 16, 18), np.float32)


def tiny(name, **settings):
    config = getattr(models, f"{name}Config")(**SETTINGS[name] | settings)
    return getattr(models, name)(config).build(seed=0).eval()


def sample(name):
    return IMAGES if name == "ResNet" else IDS


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
