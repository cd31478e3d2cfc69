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


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def conv(weights, name, x):
    taps = weights[f"{name}.weight"][:, 0].T
    padded = np.concatenate([np.zeros((len(taps) - 1, x.shape[1])), x])
    return np.array([(padded[t : t + len(taps)] * taps).sum(axis=0) for t in range(len(x))]) + weights.get(
        f"{name}.bias", 0
    )
