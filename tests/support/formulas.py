"""The pieces that the token loops share, written as plainly as possible, in f64."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def softplus(x):
    return np.log1p(np.exp(x))


def rms(x, eps):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)


def norm(config, weights, name, x):
    x = x if config.rms_norm else x - x.mean(axis=-1, keepdims=True)
    return rms(x, config.norm_eps) * weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def linear(weights, name, x):
    weight = weights[f"{name}.weight"]
    if weights.get(f"{name}.weight.ternary"):
        x, weight = coded(x, "int8", "token"), coded(weight, "ternary")
    return x @ weight.T + weights.get(f"{name}.bias", 0)


def mlp(weights, prefix, x, activation, gate_multiplier=1):
    h = linear(weights, f"{prefix}fc1", x)
    if activation == "swiglu":
        y, gate = np.split(h, 2, axis=-1)
        return linear(weights, f"{prefix}fc2", y * silu(gate * gate_multiplier))
    return linear(weights, f"{prefix}fc2", np.maximum(h, 0) ** 2)


def conv(weights, name, x):
    taps = weights[f"{name}.weight"][:, 0].T
    padded = np.concatenate([np.zeros((len(taps) - 1, x.shape[1])), x])
    return np.array([(padded[t : t + len(taps)] * taps).sum(axis=0) for t in range(len(x))]) + weights.get(
        f"{name}.bias", 0
    )


def bit_codes(x, format, per):
    """The codes of values that share a scale, and that scale."""
    largest = {"binary": 1, "ternary": 1, "int4": 7, "int8": 127, "uint8": 255}[format]
    x = np.maximum(x, 0) if format == "uint8" else x
    if largest == 1:
        scale = max(np.abs(x).mean(), 1e-8)
        return np.where(x >= 0, 1, -1) * (format == "binary" or np.abs(x) >= scale), scale
    scale = max((np.abs(x).max() if per == "token" else 2 * np.abs(x).mean()) / largest, 1e-8)
    return np.clip(np.sign(x) * np.floor(np.abs(x) / scale + 0.5), -largest, largest), scale


def coded(values, format, per="tensor"):
    """What the codes stand for."""
    rows = values.reshape(-1, values.shape[-1] if per == "token" else values.size)
    return np.array([np.multiply(*bit_codes(row, format, per)) for row in rows]).reshape(values.shape)
