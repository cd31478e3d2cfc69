"""Activations and norms on arrays, with their slopes. Norms work along the last axis."""

import numpy as np


def sigmoid(x: np.ndarray) -> np.ndarray:
    out = np.exp(-x)
    out += 1
    return np.reciprocal(out, out=out)


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


def silu_slope(x: np.ndarray) -> np.ndarray:
    s = sigmoid(x)
    return s * (1 + x * (1 - s))


def softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, 0)


def decay(log_decay: np.ndarray) -> np.ndarray:
    """exp of what is never positive. The floor keeps products clear of subnormal numbers, which are slow."""
    return np.exp(np.clip(log_decay, -40, 0))


def center(x: np.ndarray) -> np.ndarray:
    return x - x.mean(axis=-1, keepdims=True)


def normalize(x: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """x over its root mean square, and the factor."""
    scale = 1 / np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + eps)
    return x * scale, scale


def normalize_backward(d_unit: np.ndarray, unit: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return (d_unit - unit * (np.vecdot(d_unit, unit)[..., None] / unit.shape[-1])) * scale


def column_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The sum of a * b over every axis but the last."""
    axes = list(range(a.ndim))
    return np.einsum(a, axes, b, axes, axes[-1:])
