"""Launches for the tanh and erf norms."""

from mamba_rt.backends.cuda.launch.eager import Eager
from mamba_rt.backends.cuda.launch.layers import Layers, row_shape
from mamba_rt.backends.cuda.runtime import value_of
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.backends.interface.extras.pointwise_norm import PointwiseNorm


class PointwiseNorms(Eager, Layers):
    def pointwise_norm(self, x: Tensor, plus: Tensor | None, norm: PointwiseNorm) -> Tensor:
        out, width = self.empty(x.shape, self.dtype), norm.weight.value.size
        weight, bias, alpha, shift = map(value_of, norm[1:])
        arguments = out, x, plus, weight, bias, alpha, shift, x.shape[1] // width
        shape, erf = row_shape(width, x, plus, weight, bias), norm.curve == "erf"
        self.launch("extras/pointwise_norm/squash", x.size // width, *arguments, **shape, In=x.dtype, ERF=erf)
        return out

    def pointwise_norm_backward(self, d_out: Tensor, x: Tensor, plus: Tensor | None, norm: PointwiseNorm) -> Tensor:
        dx, width = self.empty(x.shape, x.dtype), norm.weight.value.size
        weight, _, alpha, shift = map(value_of, norm[1:])
        parts, share = self.row_shares(x.size // width)
        columns, scalars = self.empty((parts, 2 * width), self.wide), self.empty((parts, 2), self.wide)
        counts = x.shape[1] // width, x.size // width, share
        arguments = dx, columns, scalars, d_out, x, plus, weight, alpha, shift, *counts
        shape, erf = row_shape(width, d_out, x, plus, weight), norm.curve == "erf"
        self.launch("extras/pointwise_norm/squash_backward", parts, *arguments, **shape, In=x.dtype, ERF=erf)
        self.add_gradients(columns, norm.weight, norm.bias)
        self.add_gradients(scalars, norm.alpha, norm.shift)
        return dx
