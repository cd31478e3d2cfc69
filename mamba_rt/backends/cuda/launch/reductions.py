"""Reductions across blocks. Kernels leave rows of partial sums, and these are added in a fixed order: no atomics."""

from mamba_rt.backends.cuda.compiler import Kernel
from mamba_rt.backends.cuda.launch.copies import Copies
from mamba_rt.backends.cuda.sums import SUMS, Sum, sums_launch
from mamba_rt.backends.cuda.tensor import Tensor, vector_width
from mamba_rt.backends.interface.runtime import Parameter, split
from mamba_rt.utils.sizes import ceil_div

TALL = 2048  # rows beyond which a sum takes two rounds


class Reductions(Copies):
    def add_rows(self, total: Tensor, parts: Tensor) -> None:
        """total += the sum of the rows of `parts`."""
        if parts.shape[0] > TALL:
            fewer = self.empty((ceil_div(parts.shape[0], 256), parts.shape[1]), self.wide)
            self._add_rows(fewer, parts, share=256)
            parts = fewer
        self._add_rows(total.reshape(total.size), parts, share=parts.shape[0])

    def add_gradients(self, partials: Tensor, *parameters: Parameter | None) -> None:
        """Adds up partial gradients that lie side by side. Absent parameters come last."""
        grads = [parameter.grad for parameter in parameters if parameter]
        for grad, parts in zip(grads, split(partials, *(grad.size for grad in grads)), strict=True):
            self.add_rows(grad, parts)

    def _add_rows(self, total: Tensor, parts: Tensor, share: int) -> None:
        (rows, width), vector = parts.shape, vector_width(4, parts.shape[1], total, parts)
        lanes = 1 if width >= 32768 else 64
        blocks = ceil_div(width // vector, 256 // lanes) * ceil_div(rows, share)
        kernel = Kernel("layers/add_rows", (("T", parts.dtype), ("VEC", vector), ("SUMS", SUMS)))
        self.record(sums_launch(kernel, [Sum(total, parts, rows, width, share, lanes)], [blocks]))
