"""The timed models for JAX, as functions of their weights. Images and weights are channels-last."""

import jax
import jax.numpy as jnp
import numpy as np


def arranged(model, weights):
    """The trainable weights, in the layouts that the functions below use."""
    result = {}
    for name, array in weights.items():
        owner, _, field = name.rpartition(".")
        by_rows = owner in ("tokens", "places", "board") or (model, owner) == ("table", "0")
        if array.ndim > 1 and not by_rows:
            array = array.transpose(*range(2, array.ndim), 1, 0)
        if not field.startswith(("running", "num_batches")):
            result[name] = jnp.asarray(array)
    return result


def _linear(p, name, x):
    y = x @ p[f"{name}.weight"]
    return y + p[f"{name}.bias"] if f"{name}.bias" in p else y


def _norm(p, name, x, axes=-1):
    centered = x - x.mean(axes, keepdims=True) if f"{name}.bias" in p else x
    y = centered * jax.lax.rsqrt(jnp.square(centered).mean(axes, keepdims=True) + 1e-5)
    return y * p[f"{name}.weight"] + p.get(f"{name}.bias", 0)


def _convolution(p, name, norm, x, stride=1):
    weight = p[f"{name}.weight"]
    y = jax.lax.conv_general_dilated(
        x,
        weight,
        (stride, stride),
        [(len(weight) // 2,) * 2] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // weight.shape[2],
    )
    return _norm(p, norm, y + p.get(f"{name}.bias", 0), (0, 1, 2))


def mlp(p, x, widths, prefix=""):
    for layer in range(len(widths) - 1):
        x = _linear(p, f"{prefix}{2 * layer}", jax.nn.relu(x) if layer else x)
    return x


def cnn(p, x, channels, side, classes):
    x, window = x.transpose(0, 2, 3, 1), (1, 2, 2, 1)
    for layer in range(0, 4 * len(channels) - 4, 4):
        x = jax.nn.relu(_convolution(p, layer, layer + 1, x))
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
    return _linear(p, layer + 5, x.transpose(0, 3, 1, 2).reshape(len(x), -1))


def resnet(p, x, channels, classes):
    def normed(name, x, stride=1):
        return _convolution(p, f"{name}.0", f"{name}.1", x, stride)

    x = jax.nn.relu(normed(0, x.transpose(0, 2, 3, 1)))
    for block in range(2, len(channels)):
        y = jax.nn.relu(normed(f"{block}.depthwise", jax.nn.relu(normed(f"{block}.strided", x, 2))))
        x = jax.nn.relu(normed(f"{block}.pointwise", y) + normed(f"{block}.shortcut", x, 2))
    return _linear(p, block + 3, x.mean((1, 2)))


def gpt(p, ids, vocabulary, length, width, heads, depth):
    x = p["tokens.weight"][ids] + p["places.weight"]
    for block in (f"blocks.{n}" for n in range(depth)):
        qkv = _linear(p, f"{block}.qkv", _norm(p, f"{block}.first", x))
        qkv = jnp.unstack(qkv.reshape(len(x), length, 3, heads, -1), axis=2)
        attended = jax.nn.dot_product_attention(*qkv, is_causal=True)
        x = x + _linear(p, f"{block}.out", attended.reshape(x.shape))
        hidden = _linear(p, f"{block}.up", _norm(p, f"{block}.second", x))
        x = x + _linear(p, f"{block}.down", jax.nn.gelu(hidden, approximate=True))
    return _linear(p, "head", _norm(p, "norm", x)).reshape(-1, vocabulary)


def llama(p, ids, vocabulary, length, width, heads, key_heads, hidden):
    size = width // heads
    angles = np.outer(np.arange(length), 10000.0 ** (-np.arange(0, size, 2) / size))[:, None]

    def turned(x):
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    x = p["tokens.weight"][ids]
    y = _norm(p, "first", x)
    query, key, value = (
        _linear(p, name, y).reshape(len(x), length, -1, size) for name in ("query", "key", "value")
    )
    attended = jax.nn.dot_product_attention(turned(query), turned(key), value, is_causal=True)
    x = x + _linear(p, "out", attended.reshape(x.shape))
    y = _norm(p, "second", x)
    x = x + _linear(p, "down", jax.nn.silu(_linear(p, "gate", y)) * _linear(p, "up", y))
    return _linear(p, "head", _norm(p, "norm", x)).reshape(-1, vocabulary)


def recurrent(p, x, kind, features, hidden, classes):
    def step(state, from_input):
        from_hidden = state[0] @ p["layer.weight_hh_l0"] + p["layer.bias_hh_l0"]
        if kind == "LSTM":
            admit, keep, candidate, emit = jnp.split(from_input + from_hidden, 4, -1)
            memory = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
            return [jax.nn.sigmoid(emit) * jnp.tanh(memory), memory], None
        new, old = jnp.split(from_input, 3, -1), jnp.split(from_hidden, 3, -1)
        candidate = jnp.tanh(new[2] + jax.nn.sigmoid(new[0] + old[0]) * old[2])
        return [candidate + jax.nn.sigmoid(new[1] + old[1]) * (state[0] - candidate)], None

    steps = x.swapaxes(0, 1) @ p["layer.weight_ih_l0"] + p["layer.bias_ih_l0"]
    first = [jnp.zeros((len(x), hidden))] * (2 if kind == "LSTM" else 1)
    return _linear(p, "head", jax.lax.scan(step, first, steps)[0][0])


def nnue(p, sides, features, width, classes):
    views = p["board.weight"][sides].sum(2) + p["board.bias"]
    return _linear(p, "head", jnp.square(views.clip(0, 1)).reshape(len(sides), -1))


def table(p, ids, rows, width, fields, classes):
    return mlp(p, p["0.weight"][ids].reshape(len(ids), -1), range(3), "2.")
