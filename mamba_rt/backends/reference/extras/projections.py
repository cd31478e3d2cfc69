"""Projections with heads, a ReLU or low-bit codes, in NumPy."""

import numpy as np

from mamba_rt.backends.interface.extras.projections import LARGEST_CODE, SMALLEST_SCALE, Coded, Coding, Projection, Relu
from mamba_rt.backends.interface.runtime import Parameter, Tensor
from mamba_rt.backends.reference.eager import Eager
from mamba_rt.backends.reference.layers import Layers


class Projections(Eager, Layers):
    def project(self, x: Tensor, projection: Projection, relu: Relu | None = None) -> Tensor:
        heads, weight = projection.heads(x), projection.weight.value
        if coded := projection.coded:
            (x, x_scales), weight = self._coded_input(x, projection), coded.codes
        z = _joined(_by_head(x, heads) @ weight.reshape(heads, -1, weight.shape[1]).mT)
        if coded:
            z = _scaled(z, x_scales * coded.scales)
        if projection.bias:
            z += projection.bias.value
        if not relu:
            return z
        out = np.maximum(z - relu.threshold, 0)
        return out if relu.mask is None else np.where(np.resize(relu.mask, z.shape[1]), out, 0)

    def project_backward(self, dy: Tensor, x: Tensor, projection: Projection) -> Tensor:
        heads, weight, grad = projection.heads(x), projection.weight.value, projection.weight.grad
        if projection.coded:
            x, weight = _scaled(*self._coded_input(x, projection)), _scaled(*projection.coded)
        if grad is not None:
            grad += (_by_head(dy, heads).mT @ _by_head(x, heads)).reshape(grad.shape)
        if projection.bias:
            projection.bias.grad += dy.sum(axis=0)
        return _joined(_by_head(dy, heads) @ weight.reshape(heads, -1, weight.shape[1]))

    def bit_codes(self, out: Coded, x: Tensor, coding: Coding) -> None:
        largest, x = LARGEST_CODE[coding.format], x.reshape(out.scales.size, -1)
        sizes = np.maximum(x, 0) if coding.format == "uint8" else np.abs(x)
        if coding.per_token:
            scales = sizes.max(axis=1) / largest
        else:
            scales = sizes.mean(axis=1, dtype=np.float64) * (1 if largest == 1 else 2) / largest
        out.scales[...] = np.maximum(scales, SMALLEST_SCALE)
        if coding.format == "binary":
            steps = np.ones_like(x)
        elif coding.format == "ternary":
            steps = sizes >= out.scales[:, None]
        else:
            ratios = np.fmax(sizes / out.scales[:, None], 0)  # NaN gives 0
            steps = np.floor(ratios)
            steps = np.minimum(steps + (ratios - steps >= 0.5), largest)
        out.codes[...] = (steps * (1 - 2 * (x < 0).view(np.int8))).reshape(out.codes.shape)

    def masked_product(self, x: Tensor, y: Tensor = None, plus: Tensor = None, where: Tensor = None) -> Tensor:
        out = x.copy() if y is None else x * y
        if plus is not None:
            out += plus
        return out if where is None else np.where(where > 0, out, 0)

    def norm_heads(self, x: Tensor, plus: Tensor, weight: Parameter, bias: Parameter | None, eps: float) -> Tensor:
        total = (x if plus is None else x + plus).reshape(-1, weight.value.size)
        return self.add_norm(total, None, weight, bias, eps)[0].reshape(x.shape)

    def norm_heads_backward(
        self, d_out: Tensor, x: Tensor, plus: Tensor, weight: Parameter, bias: Parameter | None, eps: float
    ) -> Tensor:
        total = (x if plus is None else x + plus).reshape(-1, weight.value.size)
        return self.add_norm_backward(d_out.reshape(total.shape), None, total, weight, bias, eps)[0].reshape(x.shape)

    def _coded_input(self, x: Tensor, projection: Projection) -> Coded:
        scales = len(x) * projection.heads(x) if projection.x_coding.per_token else 1
        coded = Coded(self.empty(x.shape, self.dtype), self.empty((scales,), self.wide))
        self.bit_codes(coded, x, projection.x_coding)
        return coded


def _by_head(x: np.ndarray, heads: int) -> np.ndarray:
    """As (heads, tokens, columns)."""
    return x.reshape(len(x), heads, -1).swapaxes(0, 1)


def _joined(x: np.ndarray) -> np.ndarray:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)


def _scaled(x: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return (x.reshape(len(scales), -1) * scales[:, None]).reshape(x.shape)
