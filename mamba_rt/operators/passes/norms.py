"""The two norms, over the last axis of arrays that have any number of them."""

from collections.abc import Sequence
from typing import Any

from mamba_rt.backends.interface.eager import Array
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.operators.passes.base import Pass


class AddNormPass(Pass):
    """The norm of x, or of x + residual and then also that sum. The sum is made again rather than kept."""

    def load(self, *settings: Any) -> None:
        ops, x, (eps, centers) = self.ops, self.arrays["x"], settings
        self.norm = self.weights("weight"), self.weights("bias", x.shape[-1]) if centers else None, eps
        self.adds = "residual" in self.arrays
        residual = self.typed(self.arrays["residual"] if self.adds else x, ops.wide)
        self.out, self.total = ops.add_norm(residual, ops.as_rows(x, 1) if self.adds else None, *self.norm)

    def forward(self) -> Sequence[Tensor]:
        return [self.out, self.total] if self.adds else [self.out]

    def backward(self, d_out: Array, *d_rest: Array) -> None:
        ops = self.ops
        d_total = ops.as_rows(d_rest[0], 1) if d_rest else None
        d_residual, dx = ops.add_norm_backward(ops.as_rows(d_out, 1), d_total, self.total, *self.norm)
        self.gradients |= {"residual": d_residual, "x": dx}


class GatedNormPass(Pass):
    def load(self, *settings: Any) -> None:
        x, z = (self.ops.as_rows(self.arrays[name], 1) for name in ("x", "z"))
        eps, groups, gate_first = settings
        self.inputs = x, z, self.weights("weight"), eps, groups, gate_first

    def forward(self) -> Sequence[Tensor]:
        return [self.ops.gated_norm(*self.inputs)]

    def backward(self, d_out: Array, *d_rest: Array) -> None:
        ops, d_rows = self.ops, self.ops.as_rows(d_out, 1)
        dx, dz = ops.empty(d_rows.shape, ops.dtype), ops.empty(d_rows.shape, ops.dtype)
        ops.gated_norm_backward(dx, dz, d_rows, *self.inputs)
        self.gradients |= {"x": dx, "z": dz}
