"""Checks the callers' arguments, and puts them in the terms of our ops. `torch.compile` traces all of this."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mamba_rt.operators.passes.scans import MAX_TAPS
from mamba_rt.utils.errors import MambaError

FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
TINY = 1e-20  # keeps a logarithm finite, and changes no f32 above 1e-12


def sizes(name: str, tensor: Tensor, *axes: str) -> tuple[int, ...]:
    """The shape of a float tensor that has these axes, none of them empty."""
    _check_float(name, tensor)
    if tensor.dim() != len(axes) or tensor.numel() == 0:
        wanted = f"({', '.join(axes)})"
        raise MambaError(f"{name!r} must have the shape {wanted} and not be empty, but is {tuple(tensor.shape)}")
    return tensor.shape


def expect(shape: tuple[int, ...], **tensors: Tensor | None) -> None:
    """Those that are present must be floats of this shape."""
    for name, tensor in tensors.items():
        if tensor is not None:
            _check_float(name, tensor)
            expect_shape(name, tensor, shape)


def expect_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise MambaError(f"{name!r} must have the shape {tuple(shape)}, not {tuple(tensor.shape)}")


def refuse(**arguments: Any) -> None:
    """For mamba-ssm's arguments that we lack. Each must be None or False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise MambaError(f"{name!r} is not supported by mamba_rt.pytorch")


def filter_taps(name: str, weight: Tensor, *leading: int) -> int:
    """The last axis of a filter, whose other axes must have these sizes."""
    _check_float(name, weight)
    taps = weight.shape[-1] if weight.numel() > 1 else 1
    expect_shape(name, weight, (*leading, taps))
    if taps > MAX_TAPS:
        raise MambaError(f"{name!r} must have a width of at most {MAX_TAPS}, not {taps}")
    return taps


def is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise MambaError(f"'activation' must be None, 'silu' or 'swish', not {activation!r}")
    return activation is not None


def resets_of(seq_idx: Tensor | None, batch: int, length: int) -> Tensor | None:
    """True where a token begins a new document. A row's first token goes on from the initial state."""
    if seq_idx is None:
        return None
    expect_shape("seq_idx", seq_idx, (batch, length))
    return functional.pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0))


def log_rates(a: Tensor) -> Tensor:
    """A_log, which the scans take in place of A."""
    torch._assert_async((a <= 0).all(), "mamba_rt.pytorch: 'A' must not be positive or NaN")
    return torch.log(TINY - a.to(wide_type(a)))


def inverse_softplus(dt: Tensor) -> Tensor:
    return dt + torch.log(-torch.expm1(-dt))


def wide_type(tensor: Tensor) -> torch.dtype:
    """Of the states that go with such activations."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _check_float(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise MambaError(f"{name!r} must be a tensor of real floats, not {found}")
