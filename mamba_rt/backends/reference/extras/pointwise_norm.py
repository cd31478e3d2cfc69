"""The tanh and erf norms in NumPy."""

import math

import numpy as np

from mamba_rt.backends.interface.extras.pointwise_norm import PointwiseNorm
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.backends.reference.eager import Eager


class PointwiseNorms(Eager):
    def pointwise_norm(self, x: Tensor, plus: Tensor, norm: PointwiseNorm) -> Tensor:
        _, _, squashed = _squash(x, plus, norm)
        return (norm.weight.value * squashed + norm.bias.value).reshape(x.shape)

    def pointwise_norm_backward(self, d_out: Tensor, x: Tensor, plus: Tensor, norm: PointwiseNorm) -> Tensor:
        total, z, squashed = _squash(x, plus, norm)
        slope = 1 - squashed**2 if norm.curve == "tanh" else 2 / math.sqrt(math.pi) * np.exp(-z * z)
        d_out = d_out.reshape(total.shape)
        dz = d_out * norm.weight.value * slope
        norm.weight.grad += (d_out * squashed).sum(axis=0)
        norm.bias.grad += d_out.sum(axis=0)
        norm.alpha.grad += (dz * total).sum()
        if norm.shift:
            norm.shift.grad += dz.sum()
        return (dz * norm.alpha.value).reshape(x.shape)


def _squash(x: np.ndarray, plus: np.ndarray | None, norm: PointwiseNorm) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sum, the curve's argument and its value, each with a row for each head."""
    total = (x if plus is None else x + plus).reshape(-1, norm.weight.value.size)
    z = norm.alpha.value * total + (norm.shift.value if norm.shift else 0)
    if norm.curve == "tanh":
        return total, z, np.tanh(z)
    return total, z, np.fromiter(map(math.erf, z.ravel().tolist()), z.dtype, z.size).reshape(z.shape)
