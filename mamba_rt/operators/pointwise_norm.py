"""The tanh and erf norms, which squash each value by itself."""

from typing import Any

from mamba_rt.backends.interface.eager import Array, accum_dtype
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.extras.pointwise_norm import Curve, PointwiseNorm
from mamba_rt.backends.interface.runtime import Parameter, Tensor
from mamba_rt.operators.call import Call, like
from mamba_rt.operators.replay import replayed
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

MAX_WIDTH = 1 << 16  # a block of threads holds a whole row


@replayed
def pointwise_norm(
    x: Array,
    weight: Array,
    bias: Array,
    alpha: Array,
    shift: Array = None,
    *,
    curve: Curve = "tanh",
    stream: Any = None,
) -> Array:
    """weight * curve(alpha * x + shift) + bias. x is (..., E), the weight and the bias are (E), and the rest (1)."""
    call = Call(stream)
    x, *others = _take(call, x, weight, bias, alpha, shift, curve)
    return call.run(_forward, x.dtype, (x, *others), like(x))[0]


@replayed
def pointwise_norm_backward(
    d_out: Array,
    x: Array,
    weight: Array,
    bias: Array,
    alpha: Array,
    shift: Array = None,
    *,
    curve: Curve = "tanh",
    stream: Any = None,
) -> tuple[Array, ...]:
    """The gradients of x, the weight, the bias, alpha and the shift."""
    call = Call(stream)
    x, curve, *parameters = _take(call, x, weight, bias, alpha, shift, curve)
    d_out = call.take("d_out", d_out, "... E", x.dtype)
    return call.run(_backward, x.dtype, (d_out, x, curve, *parameters), like(x, *parameters))


def _take(call: Call, x: Any, weight: Any, bias: Any, alpha: Any, shift: Any, curve: Any) -> tuple[Any, ...]:
    x = call.take("x", x, "... E")
    if x.shape[-1] > MAX_WIDTH:
        raise MambaError(f"the last axis of 'x' must have at most {MAX_WIDTH:,} values, not {x.shape[-1]:,}")
    wide = accum_dtype(x.dtype)
    weight, bias = call.take("weight", weight, "E", wide), call.take("bias", bias, "E", wide)
    alpha, shift = call.take("alpha", alpha, "1", wide), call.take("shift", shift, "1", wide, optional=True)
    return x, schema.convert(Curve, curve, "curve"), weight, bias, alpha, shift


def _norm(ops: ExtraOps, curve: Curve, *arrays: Array) -> PointwiseNorm:
    parameters: list[Any] = [None if each is None else Parameter(ops.vector(each)) for each in arrays]
    return PointwiseNorm(curve, *parameters)


def _forward(ops: ExtraOps, x: Array, *settings: Any) -> list[Tensor]:
    return [ops.pointwise_norm(ops.matrix(x), None, _norm(ops, *settings))]


def _backward(ops: ExtraOps, d_out: Array, x: Array, *settings: Any) -> list[Tensor]:
    norm = _norm(ops, *settings)
    parameters = [each for each in norm[1:] if each]
    for each in parameters:
        each.grad = ops.blank(each.value.shape, ops.wide)
    dx = ops.pointwise_norm_backward(ops.matrix(d_out), ops.matrix(x), None, norm)
    return [dx, *(each.grad for each in parameters)]
