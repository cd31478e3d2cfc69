"""Projections with heads, a ReLU or low-bit codes: a GEMM for each head, and one pass over the sums."""

import numpy as np

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.launch.eager import Eager
from mamba_rt.backends.cuda.launch.layers import Layers, row_shape
from mamba_rt.backends.cuda.runtime import value_of
from mamba_rt.backends.cuda.tensor import Tensor, vector_width
from mamba_rt.backends.interface.extras.projections import LARGEST_CODE, Coded, Coding, Projection, Relu
from mamba_rt.backends.interface.runtime import Parameter, split
from mamba_rt.utils.sizes import ceil_div

MAX_PARTS = 256  # of a tensor's sum: one for each thread of tensor_codes.cu


class Projections(Eager, Layers):
    def project(self, x: Tensor, projection: Projection, relu: Relu | None = None) -> Tensor:
        heads, weight, bias = projection.heads(x), projection.weight.value, value_of(projection.bias)
        x_scales = weight_scale = None
        if projection.coded:
            (x, x_scales), (weight, weight_scale) = self._coded_input(x, projection), projection.coded
        out = self.empty((x.shape[0], weight.shape[0]), self.dtype)
        adjusted = projection.coded or bias or (relu and relu.threshold)  # then the sums must not be rounded first
        sums = self.empty(out.shape, self.wide) if adjusted else out
        for own, columns, rows in zip(_columns(sums, heads), _columns(x, heads), _rows(weight, heads), strict=True):
            self.gemm(own, columns, rows, transpose_b=True)
        if relu or adjusted:
            self._finish_sums(out, sums, x_scales, weight_scale, bias, relu)
        return out

    def project_backward(self, dy: Tensor, x: Tensor, projection: Projection) -> Tensor:
        heads, weight, grad = projection.heads(x), projection.weight.value, projection.weight.grad
        if projection.coded:
            x, weight = self._decoded(self._coded_input(x, projection)), self._decoded(projection.coded)
        if projection.bias:
            self.add_rows(projection.bias.grad, dy)
        dx = self.empty(x.shape, self.dtype)
        shares = map(Parameter, _rows(weight, heads), _rows(grad, heads) if grad else [None] * heads)
        for share, own_dy, own_x, own_dx in zip(shares, *(_columns(each, heads) for each in (dy, x, dx)), strict=True):
            self.linear_backward(own_dy, own_x, share, dx=own_dx)
        return dx

    def bit_codes(self, out: Coded, x: Tensor, coding: Coding) -> None:
        rows, heads = x.shape[0], out.scales.size // x.shape[0] if coding.per_token else 1
        width = x.shape[1] // heads
        vector, unsigned = vector_width(8, width, x, out.codes), coding.format == "uint8"
        source: dict[str, Constant] = {"T": x.dtype, "VEC": vector, "UNSIGNED": unsigned}
        target = {"Code": out.codes.dtype, "LARGEST": LARGEST_CODE[coding.format], "BINARY": coding.format == "binary"}
        if coding.per_token:
            threads = min(512, 32 * ceil_div(width // vector, 32))
            self.launch(
                "extras/bitnet/token_codes", rows * heads, *out, x, heads, width, **source, **target, THREADS=threads
            )
            return
        parts = self.empty((min(MAX_PARTS, ceil_div(x.size // vector, 1024)),), np.float64)
        self.launch("extras/bitnet/size_sums", parts.size, parts, x, *x.shape, **source)
        blocks = ceil_div(x.size // vector, 256)
        self.launch("extras/bitnet/tensor_codes", blocks, *out, x, parts, parts.size, *x.shape, **source, **target)

    def masked_product(
        self, x: Tensor, y: Tensor | None = None, plus: Tensor | None = None, where: Tensor | None = None
    ) -> Tensor:
        out = self.empty(x.shape, self.dtype)
        self.elementwise("extras/bitnet/masked_product", x.shape, out, x, y, plus, where)
        return out

    def norm_heads(
        self, x: Tensor, plus: Tensor | None, weight: Parameter, bias: Parameter | None, eps: float
    ) -> Tensor:
        out, width = self.empty(x.shape, self.dtype), weight.value.size
        arguments = out, x, plus, weight.value, value_of(bias), eps, x.shape[1] // width
        shape = row_shape(width, x, plus)
        self.launch("extras/bitnet/norm_heads", x.size // width, *arguments, **shape, In=x.dtype, CENTER=bool(bias))
        return out

    def norm_heads_backward(
        self, d_out: Tensor, x: Tensor, plus: Tensor | None, weight: Parameter, bias: Parameter | None, eps: float
    ) -> Tensor:
        dx, width = self.empty(x.shape, x.dtype), weight.value.size
        parts, share = self.row_shares(x.size // width)
        partials = self.empty((parts, 2 * width), self.wide)
        arguments = dx, partials, d_out, x, plus, weight.value, eps, x.shape[1] // width, x.size // width, share
        shape = row_shape(width, d_out, x, plus)
        self.launch("extras/bitnet/norm_heads_backward", parts, *arguments, **shape, In=x.dtype, CENTER=bool(bias))
        self.add_gradients(partials, weight, bias)
        return dx

    def _coded_input(self, x: Tensor, projection: Projection) -> Coded:
        scales = x.shape[0] * projection.heads(x) if projection.x_coding.per_token else 1
        coded = Coded(self.empty(x.shape, self.dtype), self.empty((scales,), self.wide))
        self.bit_codes(coded, x, projection.x_coding)
        return coded

    def _decoded(self, coded: Coded) -> Tensor:
        self._finish_sums(values := self.empty(coded.codes.shape, self.dtype), *coded)
        return values

    def _finish_sums(
        self,
        out: Tensor,
        sums: Tensor,
        scales: Tensor | None,
        factor: Tensor | None = None,
        bias: Tensor | None = None,
        relu: Relu | None = None,
    ) -> None:
        (rows, width), (threshold, mask) = out.shape, relu or Relu()
        heads = scales.size // rows if scales and scales.size > 1 else 0
        vector = vector_width(8, width // (heads or 1), sums, bias)
        arguments = (
            out,
            sums,
            scales,
            heads,
            factor,
            bias,
            int(bool(relu)),
            float(threshold),
            mask,
            mask.size if mask else 1,
        )
        types = {"In": sums.dtype, "Mask": mask.dtype if mask and mask.dtype != bool else np.dtype(np.uint8)}
        self.launch(
            "extras/bitnet/finish_sums", ceil_div(out.size // vector, 256), *arguments, rows, width, **types, VEC=vector
        )


def _columns(x: Tensor, heads: int) -> list[Tensor]:
    return split(x, *[x.shape[1] // heads] * heads)


def _rows(weight: Tensor, heads: int) -> list[Tensor]:
    share = weight.shape[0] // heads
    return [weight[head * share : (head + 1) * share] for head in range(heads)]
