"""Norms that squash each value by itself, and so need no statistics: weight * curve(alpha x + shift) + bias."""

from typing import Literal, NamedTuple, Protocol

from mamba_rt.backends.interface.runtime import Parameter, Tensor

Curve = Literal["tanh", "erf"]


class PointwiseNorm(NamedTuple):
    """The parameters are wide vectors. `alpha` and `shift` have one value."""

    curve: Curve
    weight: Parameter
    bias: Parameter
    alpha: Parameter
    shift: Parameter | None = None


class PointwiseNormOps(Protocol):
    def pointwise_norm(self, x: Tensor, plus: Tensor, norm: PointwiseNorm) -> Tensor:
        """Of each head of x + plus. Heads share the weight and the bias. x may be wide, and `plus` None."""

    def pointwise_norm_backward(self, d_out: Tensor, x: Tensor, plus: Tensor, norm: PointwiseNorm) -> Tensor:
        """The gradient of the sum, in the type of x."""
