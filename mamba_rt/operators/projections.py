"""Projections with a ReLU, and BitNet's low-bit projections. docs/operators/projections.md describes them."""

import math
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from mamba_rt.backends.interface.eager import Array, accum_dtype
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.extras.projections import (
    INT8_TOKENS,
    LARGEST_CODE,
    Coded,
    CodeFormat,
    Coding,
    Projection,
    Relu,
)
from mamba_rt.backends.interface.runtime import Parameter, Tensor
from mamba_rt.operators.call import Call
from mamba_rt.operators.replay import replayed
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

WeightFormat = Literal["binary", "ternary", "int8"]
ActivationFormat = Literal["int8", "int4", "uint8"]
Per = Literal["token", "tensor"]
Finite = Annotated[float, schema.Rule("finite", math.isfinite)]
I8, U8, BOOL = np.dtype(np.int8), np.dtype(np.uint8), np.dtype(bool)


class _Settings(NamedTuple):
    """A low-bit projection has the codings, and one with a ReLU the threshold."""

    weights: Coding | None = None
    activations: Coding = INT8_TOKENS
    threshold: float | None = None


@replayed
def relu_lowrank(
    x: Array, weight: Array, bias: Array = None, *, threshold: float = 0.0, mask: Array = None, stream: Any = None
) -> Array:
    """max(x weight^T + bias - threshold, 0) for each head, and 0 where the mask (L,) is.

    x is (..., H or 1, E), the weight (H, L, E), the bias (H, L) and the result (..., H, L). All may go without H.
    """
    return _Problem(x, weight, bias, mask, _relu_settings(threshold), stream).forward()


@replayed
def relu_lowrank_backward(
    d_out: Array,
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    threshold: float = 0.0,
    mask: Array = None,
    stream: Any = None,
) -> tuple[Array, Array, Array]:
    """The gradients of x, the weight and the bias."""
    return _Problem(x, weight, bias, mask, _relu_settings(threshold), stream).backward(d_out)


@replayed
def bit_linear(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    weight_format: WeightFormat = "ternary",
    x_format: ActivationFormat = "int8",
    per: Per = "token",
    stream: Any = None,
) -> Array:
    """x weight^T + bias, as a product of both sides' codes. `per` says what shares a scale in x.

    The shapes are those of `relu_lowrank`.
    """
    return _Problem(x, weight, bias, None, _bit_settings(weight_format, x_format, per), stream).forward()


@replayed
def bit_linear_backward(
    d_out: Array,
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    weight_format: WeightFormat = "ternary",
    x_format: ActivationFormat = "int8",
    per: Per = "token",
    stream: Any = None,
) -> tuple[Array, Array, Array]:
    """The straight-through gradients of x, the weight and the bias."""
    return _Problem(x, weight, bias, None, _bit_settings(weight_format, x_format, per), stream).backward(d_out)


@replayed
def bit_quantize(x: Array, *, format: CodeFormat, per: Per = "tensor", stream: Any = None) -> tuple[Array, Array]:
    """The codes of x (..., E), and scales that broadcast against them."""
    coding = Coding(schema.convert(CodeFormat, format, "format"), schema.convert(Per, per, "per") == "token")
    if coding.per_token and LARGEST_CODE[format] == 1:
        raise MambaError(f"'per' must be 'tensor' for the format {format!r}")
    call = Call(stream)
    x, codes = call.take("x", x, "... E"), U8 if format == "uint8" else I8
    results = [("... E", codes), ("... 1" if coding.per_token else (1,), accum_dtype(x.dtype))]
    return call.run(_quantize, x.dtype, (x, coding, codes), results)


class _Problem:
    """A projection's arguments, checked."""

    def __init__(self, x: Array, weight: Array, bias: Array, mask: Array, settings: _Settings, stream: Any) -> None:
        call = self.call = Call(stream)
        x, tokens = call.take("x", x, "... E"), call.sizes.pop("...")
        either = [x.dtype, accum_dtype(x.dtype)]
        weight = call.take("weight", weight, "... L E", either if settings.weights else x.dtype)
        if len(heads := call.sizes["..."]) > 1:
            raise MambaError(f"'weight' must have the shape (L, E) or (H, L, E), not {weight.shape}")
        if heads and tokens[-1:] not in (heads, (1,)):
            raise MambaError(f"'x' must have the shape (..., H or 1, E) with H = {heads[0]}, not {x.shape}")
        bias = call.take("bias", bias, "... L", accum_dtype(x.dtype), optional=True)
        mask = call.take("mask", mask, "L", [BOOL, *either], optional=True)
        call.sizes["..."] = (*tokens[:-1], *heads) if heads else tokens
        self.dtype, self.arguments = x.dtype, (x, weight, bias, mask, settings)

    def forward(self) -> Array:
        return self.call.run(_forward, self.dtype, self.arguments, [("... L", self.dtype)])[0]

    def backward(self, d_out: Array) -> tuple[Array, Array, Array]:
        d_out, (x, *parameters) = self.call.take("d_out", d_out, "... L", self.dtype), self.arguments[:3]
        results = [None if each is None else (each.shape, accum_dtype(self.dtype)) for each in parameters]
        return self.call.run(_backward, self.dtype, (d_out, *self.arguments), [(x.shape, self.dtype), *results])


def _relu_settings(threshold: float) -> _Settings:
    return _Settings(threshold=schema.convert(Finite, threshold, "threshold"))


def _bit_settings(weight_format: str, x_format: str, per: str) -> _Settings:
    per_token = schema.convert(Per, per, "per") == "token"
    return _Settings(
        Coding(schema.convert(WeightFormat, weight_format, "weight_format")),
        Coding(schema.convert(ActivationFormat, x_format, "x_format"), per_token),
    )


def _prepared(
    ops: ExtraOps, x: Array, weight: Array, bias: Array, mask: Array, settings: _Settings
) -> tuple[Tensor, Projection, Relu | None]:
    matrix, coded = ops.matrix(weight), None
    if settings.weights:
        coded = Coded(ops.empty(matrix.shape, ops.dtype), ops.empty((1,), ops.wide))
        ops.bit_codes(coded, matrix, settings.weights)
    shift = None if bias is None else Parameter(ops.vector(bias))
    relu = None if settings.threshold is None else Relu(settings.threshold, ops.vector(mask))
    return ops.matrix(x, len(weight.shape) - 1), Projection(Parameter(matrix), shift, coded, settings.activations), relu


def _forward(ops: ExtraOps, *arguments: Any) -> list[Tensor]:
    return [ops.project(*_prepared(ops, *arguments))]


def _backward(ops: ExtraOps, d_out: Array, *arguments: Any) -> list[Tensor]:
    x, projection, relu = _prepared(ops, *arguments)
    dy = ops.matrix(d_out, len(arguments[1].shape) - 1)
    if relu:
        dy = ops.masked_product(dy, where=ops.project(x, projection, relu))
    parameters = [each for each in (projection.weight, projection.bias) if each]
    for each in parameters:
        each.grad = ops.blank(each.value.shape, ops.wide)
    return [ops.project_backward(dy, x, projection), *(each.grad for each in parameters)]


def _quantize(ops: ExtraOps, x: Array, coding: Coding, dtype: np.dtype) -> Coded:
    matrix = ops.matrix(x)
    scales = ops.empty((matrix.shape[0] if coding.per_token else 1,), ops.wide)
    coded = Coded(ops.unpadded(matrix.shape, dtype), scales)
    ops.bit_codes(coded, matrix, coding)
    return coded
