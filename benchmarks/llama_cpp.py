"""llama.cpp as a peer: its files for a Llama folder, their weights, and its speed on them."""

import json
import os
import subprocess
from pathlib import Path

import gguf
import numpy as np

import nnkit as nn
from benchmarks.peers import cached


def config_of(folder: str) -> dict:
    return json.loads(Path(folder, "config.json").read_text())


def _names(folder: str) -> dict[str, str]:
    """GGUF's name for each weight."""
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config_of(folder)["num_hidden_layers"])
    with nn.checkpoint.open(f"{folder}/model.safetensors") as file:
        return {name: known.get_name(name, [".weight"]) for name in file}


def _write_bfloat16(folder: str, path: Path) -> None:
    """For speed and for rounding alone: there is no tokenizer, and the rows of queries and keys
    are not permuted for llama.cpp's rotary embedding."""
    config, writer = config_of(folder), gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    with nn.checkpoint.open(f"{folder}/model.safetensors") as file:
        for ours, theirs in _names(folder).items():
            if (weight := file[ours]).ndim == 1:
                writer.add_tensor(theirs, weight.astype("float32"))
            else:
                bits = weight.astype("bfloat16", copy=False).view("uint8")
                writer.add_tensor(theirs, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    writer.close()


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def quantized(programs: Path, folder: str, kind: str) -> Path:
    """The file that llama-quantize makes, for a `kind` such as "Q4_0"."""

    def write(path: Path) -> None:
        _write_bfloat16(folder, source := path.with_suffix(".bf16"))
        _run(programs / "llama-quantize", source, path, kind)

    return cached(f"{Path(folder).name}.{kind}.gguf", write)


def dequantized(path: Path, folder: str) -> dict[str, np.ndarray]:
    """The float32 weights that a file stands for, under the names that they have in `folder`."""
    found = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in gguf.GGUFReader(path).tensors}
    return {ours: found[theirs] for ours, theirs in _names(folder).items()}


def tokens_a_second(programs: Path, path: Path, context: int, count: int, repeats: int) -> float:
    """Of `count` new tokens after `context`, or with none, of the prompt itself. It is the best of
    all repeats, with flash attention and without, on every core."""
    sizes = ["-p", 0, "-d", context] if count else ["-p", context]
    options = "-n", count, "-r", repeats, "-t", len(os.sched_getaffinity(0)), "-fa", "on,off"
    tests = json.loads(_run(programs / "llama-bench", "-m", path, *sizes, *options, "-o", "json"))
    return max(rate for test in tests for rate in test["samples_ts"])
