"""The causal convolution and the three Mambas' scans. docs/operators/scans.md has the maths and the shapes.

Each returns its output and its final state. Backward, `d_state` is the gradient of that state, and the results are the
gradients of the arrays in order, with that of the initial `state` last.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from mamba_rt.backends.interface.eager import Array, accum_dtype
from mamba_rt.backends.interface.mamba3 import Mamba3Shape
from mamba_rt.nn.config import Limits
from mamba_rt.operators.call import Call, Result
from mamba_rt.operators.passes.base import Pass
from mamba_rt.operators.passes.scans import (
    MAX_RANK,
    MAX_TAPS,
    STATE_PARTS,
    WIDEST_KEY,
    WIDEST_STATE,
    ConvPass,
    Mamba1Pass,
    Mamba2Pass,
    Mamba3Pass,
)
from mamba_rt.operators.replay import replayed
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

Activation = Literal["silu"] | None
RateActivation = Literal["heavy_tail", "softplus"]


@replayed
def causal_conv(
    x: Array, weight: Array, bias: Array = None, state: Array = None, *,
    resets: Array = None, activation: Activation = None, stream: Any = None,
) -> tuple[Any, Any]:  # fmt: skip
    """A depthwise convolution of `x` (B, T, D) with `weight` (D, K). The state is the last K - 1 inputs."""
    return _conv(x, weight, bias, activation, stream).forward(state, resets)


@replayed
def causal_conv_backward(
    d_out: Array, x: Array, weight: Array, bias: Array = None, state: Array = None, *,
    resets: Array = None, activation: Activation = None, d_state: Array = None, stream: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    return _conv(x, weight, bias, activation, stream).backward(d_out, state, resets, d_state)


@replayed
def mamba1_scan(
    x: Array, dt: Array, A_log: Array, B: Array, C: Array, D: Array = None, z: Array = None, dt_bias: Array = None,
    state: Array = None, *, resets: Array = None, stream: Any = None,
) -> tuple[Any, Any]:  # fmt: skip
    """The selective scan of `x` (B, T, E). `dt` comes before its bias and its softplus."""
    return _mamba1(x, dt, A_log, B, C, D, z, dt_bias, stream).forward(state, resets)


@replayed
def mamba1_scan_backward(
    d_out: Array, x: Array, dt: Array, A_log: Array, B: Array, C: Array, D: Array = None, z: Array = None,
    dt_bias: Array = None, state: Array = None, *, resets: Array = None, d_state: Array = None, stream: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    return _mamba1(x, dt, A_log, B, C, D, z, dt_bias, stream).backward(d_out, state, resets, d_state)


@replayed
def mamba2_scan(
    x: Array, dt: Array, A_log: Array, B: Array, C: Array, D: Array = None, z: Array = None, dt_bias: Array = None,
    state: Array = None, *, resets: Array = None, dt_limit: tuple[float, float] = (0.0, math.inf), stream: Any = None,
) -> tuple[Any, Any]:  # fmt: skip
    """The chunked scan of `x` (B, T, H, P). `dt` comes before its bias and its softplus."""
    return _mamba2(x, dt, A_log, B, C, D, z, dt_bias, dt_limit, stream).forward(state, resets)


@replayed
def mamba2_scan_backward(
    d_out: Array, x: Array, dt: Array, A_log: Array, B: Array, C: Array, D: Array = None, z: Array = None,
    dt_bias: Array = None, state: Array = None, *,
    resets: Array = None, dt_limit: tuple[float, float] = (0.0, math.inf), d_state: Array = None, stream: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    return _mamba2(x, dt, A_log, B, C, D, z, dt_bias, dt_limit, stream).backward(d_out, state, resets, d_state)


@replayed
def mamba3_scan(
    x: Array, z: Array, dt: Array, A: Array, B: Array, C: Array, trap: Array, angles: Array,
    B_norm: Array, C_norm: Array, B_bias: Array, C_bias: Array, D: Array = None, dt_bias: Array = None,
    norm: Array = None, mimo_x: Array = None, mimo_z: Array = None, mimo_o: Array = None,
    state: Sequence[Array] | None = None, *, resets: Array = None,
    eps: float = 1e-5, A_floor: float = 1e-4, A_activation: RateActivation = "heavy_tail", stream: Any = None,
) -> tuple[Any, Any]:  # fmt: skip
    """All of Mamba-3 between its two projections: MIMO if given those weights. The state is (S, k, x, theta)."""
    request = _mamba3(
        (x, z, dt, A, B, C, trap, angles), (B_norm, C_norm, B_bias, C_bias, D, dt_bias, norm), (mimo_x, mimo_z, mimo_o),
        eps, A_floor, A_activation, stream,
    )  # fmt: skip
    return request.forward(state, resets)


@replayed
def mamba3_scan_backward(
    d_out: Array, x: Array, z: Array, dt: Array, A: Array, B: Array, C: Array, trap: Array, angles: Array,
    B_norm: Array, C_norm: Array, B_bias: Array, C_bias: Array, D: Array = None, dt_bias: Array = None,
    norm: Array = None, mimo_x: Array = None, mimo_z: Array = None, mimo_o: Array = None,
    state: Sequence[Array] | None = None, *, resets: Array = None,
    eps: float = 1e-5, A_floor: float = 1e-4, A_activation: RateActivation = "heavy_tail",
    d_state: Sequence[Array] | None = None, stream: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    request = _mamba3(
        (x, z, dt, A, B, C, trap, angles), (B_norm, C_norm, B_bias, C_bias, D, dt_bias, norm), (mimo_x, mimo_z, mimo_o),
        eps, A_floor, A_activation, stream,
    )  # fmt: skip
    return request.backward(d_out, state, resets, d_state)


class _Request:
    """Takes an operator's arrays in order, and then runs its pass. The output has the shape and the type of `x`."""

    def __init__(self, kind: type[Pass], x: Any, axes: str, stream: Any) -> None:
        self.kind, self.axes, self.call = kind, axes, Call(stream)
        x = self.call.take("x", x, axes)
        self.dtype, self.named = x.dtype, [("x", x)]
        self.gradients: list[Result] = [(axes, x.dtype)]
        self.state_axes: list[str] = []  # of each part
        self.settings: tuple[Any, ...] = ()

    def activations(self, axes: str, optional: bool = False, **arrays: Any) -> None:
        self._take(arrays, axes, optional, self.dtype)

    def weights(self, axes: str, optional: bool = False, **arrays: Any) -> None:
        self._take(arrays, axes, optional, accum_dtype(self.dtype))

    def sizes(self, axes: str) -> tuple[int, ...]:
        return self.call.shape(axes)

    def forward(self, state: Any, resets: Any) -> tuple[Any, Any]:
        results = [(self.axes, self.dtype), *((axes, accum_dtype(self.dtype)) for axes in self.state_axes)]
        out, *final = self.call.run(self.kind.outputs, self.dtype, self._arguments(state, resets), results)
        return out, _whole(final)

    def backward(self, d_out: Any, state: Any, resets: Any, d_state: Any) -> tuple[Any, ...]:
        given = self.call.take("d_out", d_out, self.axes, self.dtype), *self._parts("d_state", d_state)
        results = self.gradients + [(axes, accum_dtype(self.dtype)) for axes in self.state_axes if state is not None]
        found = self.call.run(self.kind.all_gradients, self.dtype, (*self._arguments(state, resets), given), results)
        return *found[: len(self.named)], None if state is None else _whole(found[len(self.named) :])

    def _take(self, arrays: dict[str, Any], axes: str, optional: bool, gradient: np.dtype) -> None:
        for name, given in arrays.items():
            array = self.call.take(name, given, axes, [gradient, self.dtype], optional=optional)
            self.named.append((name, array))
            self.gradients.append(None if array is None else (axes, gradient))

    def _arguments(self, state: Any, resets: Any) -> tuple[Any, ...]:
        resets = self.call.take("resets", resets, "B T", np.dtype(bool), optional=True)
        parts = zip(STATE_PARTS, self._parts("state", state), strict=False)
        returns_state = True
        return (*self.named, *parts, ("resets", resets)), (returns_state, *self.settings)

    def _parts(self, name: str, state: Any) -> tuple[Array, ...]:
        if state is None:
            return ()
        if (count := len(self.state_axes)) > 1 and not (isinstance(state, tuple | list) and len(state) == count):
            raise MambaError(f"{name!r} must be a tuple of {count} arrays")
        parts = {f"{name}[{index}]": part for index, part in enumerate(state)} if count > 1 else {name: state}
        pairs = zip(parts.items(), self.state_axes, strict=True)
        return tuple(self.call.take(*part, axes, accum_dtype(self.dtype), empty=True) for part, axes in pairs)


def _whole(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


def _conv(x: Any, weight: Any, bias: Any, activation: Any, stream: Any) -> _Request:
    request = _Request(ConvPass, x, "B T D", stream)
    request.weights("D K", weight=weight)
    request.weights("D", optional=True, bias=bias)
    if (taps := request.sizes("K")[0]) > MAX_TAPS:
        raise MambaError(f"'weight' must have at most {MAX_TAPS} taps, not {taps}")
    request.state_axes = [f"B {taps - 1} D"]
    request.settings = (schema.convert(Activation, activation, "activation") == "silu",)
    return request


def _mamba1(x: Any, dt: Any, a_log: Any, b: Any, c: Any, skip: Any, z: Any, dt_bias: Any, stream: Any) -> _Request:
    request = _Request(Mamba1Pass, x, "B T E", stream)
    request.activations("B T E", dt=dt)
    request.weights("E N", A_log=a_log)
    request.activations("B T N", B=b, C=c)
    request.weights("E", optional=True, D=skip)
    request.activations("B T E", optional=True, z=z)
    request.weights("E", optional=True, dt_bias=dt_bias)
    if (size := request.sizes("N")[0]) > WIDEST_STATE:
        raise MambaError(f"'A_log' must have an N up to {WIDEST_STATE}, not {size}")
    request.state_axes = ["B E N"]
    return request


def _mamba2(
    x: Any, dt: Any, a_log: Any, b: Any, c: Any, skip: Any, z: Any, dt_bias: Any, dt_limit: Any, stream: Any
) -> _Request:
    request = _Request(Mamba2Pass, x, "B T H P", stream)
    request.activations("B T H", dt=dt)
    request.weights("H", A_log=a_log)
    request.activations("B T G N", B=b, C=c)
    request.weights("H", optional=True, D=skip)
    request.activations("B T H P", optional=True, z=z)
    request.weights("H", optional=True, dt_bias=dt_bias)
    request.state_axes = ["B H P N"]
    _heads(request)
    request.settings = schema.convert(Limits, dt_limit, "dt_limit")
    return request


def _mamba3(inputs: tuple, weights: tuple, mimo: tuple, eps: Any, floor: Any, activation: Any, stream: Any) -> _Request:
    (x, z, dt, a, b, c, trap, angles), (b_norm, c_norm, b_bias, c_bias, skip, dt_bias, norm) = inputs, weights
    request, is_mimo = _Request(Mamba3Pass, x, "B T H P", stream), any(each is not None for each in mimo)
    ranks = "R" if is_mimo else ""
    request.activations("B T H P", z=z)
    request.activations("B T H", dt=dt, A=a)
    request.activations(f"B T {ranks} G N", B=b, C=c)
    request.activations("B T H", trap=trap)
    request.activations("B T M", angles=angles)
    request.weights("N", B_norm=b_norm, C_norm=c_norm)
    request.weights(f"H {ranks} N", B_bias=b_bias, C_bias=c_bias)
    request.weights("H", optional=True, D=skip, dt_bias=dt_bias)
    request.weights(str(math.prod(request.sizes("H P"))), optional=True, norm=norm)
    request.weights("H R P", optional=not is_mimo, mimo_x=mimo[0], mimo_z=mimo[1], mimo_o=mimo[2])

    rank, pairs = request.sizes(f"{ranks or 1} M")
    shape = Mamba3Shape(*_heads(request), rank, pairs, is_mimo)
    if shape.state % 2 or shape.state > WIDEST_KEY or rank > MAX_RANK:
        raise MambaError(
            f"'B' must have an even N up to {WIDEST_KEY} and R up to {MAX_RANK}, not {shape.state} and {rank}"
        )
    if 2 * pairs > shape.state:
        raise MambaError(f"'angles' must turn at most N / 2 = {shape.state // 2} pairs, not {pairs}")
    request.state_axes = ["B H P N", f"B H {ranks} N", "B H P", "B H M"]
    limits = schema.convert(schema.Positive, eps, "eps"), schema.convert(schema.Positive, floor, "A_floor")
    heavy_tail = schema.convert(RateActivation, activation, "A_activation") == "heavy_tail"
    request.settings = *dataclasses.astuple(shape), *limits, heavy_tail
    return request


def _heads(request: _Request) -> tuple[int, int, int, int]:
    heads, head_dim, groups, size = request.sizes("H P G N")
    if heads % groups:
        raise MambaError(f"the groups of 'B' must divide the {heads} heads, and {groups} does not")
    return heads, head_dim, groups, size
