"""Projections with heads, a ReLU or BitNet's low-bit codes, and the small ops that the Dragon puts between them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from mamba_rt.backends.interface.runtime import Parameter, Tensor

CodeFormat = Literal["binary", "ternary", "int4", "int8", "uint8"]
LARGEST_CODE = {"binary": 1, "ternary": 1, "int4": 7, "int8": 127, "uint8": 255}
SMALLEST_SCALE = 1e-8


class Coding(NamedTuple):
    """A value stands as code x scale. Its size is |x|, or for uint8 max(x, 0), and Q is the largest code.

    binary, ternary   scale = mean size                 code = +1 from 0 up, else -1; the sign from the scale up, else 0
    the others        scale = 2 mean size / Q           code = x / scale, rounded away from 0 at a tie, and clamped
    those per token   scale = largest size / Q

    A value that is not finite makes its scale so, and a code is always a number.
    """

    format: CodeFormat
    per_token: bool = False  # a scale for each token and head, instead of one for the tensor


INT8_TOKENS = Coding("int8", per_token=True)


class Coded(NamedTuple):
    codes: Tensor  # a matrix. Matmuls take them in the backend's dtype, which holds them exactly
    scales: Tensor  # a wide vector


class Relu(NamedTuple):
    """max(z - threshold, 0), and 0 wherever the mask is. That is a vector which repeats along a row."""

    threshold: float = 0.0
    mask: Tensor = None


@dataclass(frozen=True)
class Projection:
    """An x with more columns than the weight has heads, and each head has its own share of the weight's rows."""

    weight: Parameter  # (outputs, inputs); it may have no `grad`
    bias: Parameter | None = None
    coded: Coded | None = None  # the weight's codes, which then take its place; x is coded too
    x_coding: Coding = INT8_TOKENS

    def heads(self, x: Tensor) -> int:
        return x.shape[1] // self.weight.value.shape[1]


class ProjectionsOps(Protocol):
    def project(self, x: Tensor, projection: Projection, relu: Relu | None = None) -> Tensor:
        """x weight^T + bias. Like any weight, codes must come from an earlier program or go to an eager routine."""

    def project_backward(self, dy: Tensor, x: Tensor, projection: Projection) -> Tensor:
        """dx, given the gradient before any ReLU. Gradients pass straight through the coding, even where it clamps."""

    def bit_codes(self, out: Coded, x: Tensor, coding: Coding) -> None:
        """Fills `out`, whose number of scales tells the heads. The codes may also be int8 or uint8."""

    def masked_product(self, x: Tensor, y: Tensor = None, plus: Tensor = None, where: Tensor = None) -> Tensor:
        """x * y + plus, and 0 unless `where` is positive. All but x may be None."""

    def norm_heads(self, x: Tensor, plus: Tensor, weight: Parameter, bias: Parameter | None, eps: float) -> Tensor:
        """The norm of `add_norm` on each head of x + plus. Heads share the weight. x may be wide, and `plus` None."""

    def norm_heads_backward(
        self, d_out: Tensor, x: Tensor, plus: Tensor, weight: Parameter, bias: Parameter | None, eps: float
    ) -> Tensor:
        """The gradient of the sum, in the type of x."""
