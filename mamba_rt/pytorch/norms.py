"""The norms of mamba_ssm.ops.triton.layer_norm and layernorm_gated."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mamba_rt.pytorch import ops
from mamba_rt.pytorch.arguments import cast, expect, refuse, sizes
from mamba_rt.utils.errors import MambaError


def layer_norm_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None, x1: None = None,
    weight1: None = None, bias1: None = None, eps: float = 1e-6, dropout_p: float = 0.0, rowscale: Tensor | None = None,
    prenorm: bool = False, residual_in_fp32: bool = False, is_rms_norm: bool = False, return_dropout_mask: bool = False,
) -> Any:  # fmt: skip
    """The norm of dropout(x * rowscale) + residual, and with `prenorm` also that sum."""
    refuse(x1=x1, weight1=weight1, bias1=bias1, return_dropout_mask=return_dropout_mask)
    expect((_width(x),), weight=weight, bias=bias)
    expect(x.shape, residual=residual)
    if rowscale is not None:
        x = (x * rowscale.reshape(*x.shape[:-1], 1)).to(x.dtype)
    if dropout_p:
        x = functional.dropout(x, dropout_p)

    named = {"x": x, "residual": residual, "weight": weight, "bias": None if is_rms_norm else bias}
    shapes = [x.shape] if residual is None else [x.shape, x.shape]
    out, *total = ops.run("add_norm", named, (float(eps), not is_rms_norm), shapes)
    if is_rms_norm and bias is not None:
        out = (out + bias).to(x.dtype)
    if not prenorm:
        return out
    if residual is None:
        return out, x.float() if residual_in_fp32 else x
    return out, cast(total[0], residual.dtype)


def rms_norm_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None, x1: None = None,
    weight1: None = None, bias1: None = None, eps: float = 1e-6, dropout_p: float = 0.0, rowscale: Tensor | None = None,
    prenorm: bool = False, residual_in_fp32: bool = False, return_dropout_mask: bool = False,
) -> Any:  # fmt: skip
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32,
        is_rms_norm=True, return_dropout_mask=return_dropout_mask,
    )  # fmt: skip


def rmsnorm_fn(
    x: Tensor, weight: Tensor, bias: None, z: Tensor | None = None, eps: float = 1e-6, group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:  # fmt: skip
    """norm(x) * silu(z), or else norm(x * silu(z)), with each group of channels normed alone."""
    refuse(bias=bias)
    width = _width(x)
    expect((width,), weight=weight)
    expect(x.shape, z=z)
    size = width if group_size is None else group_size
    if size < 1 or width % size:
        raise MambaError(f"'group_size' must divide the width {width}, and {size} does not")
    if z is not None:
        named = {"x": x, "z": cast(z, x.dtype), "weight": weight}
        return ops.run("gated_norm", named, (float(eps), width // size, not norm_before_gate), [x.shape])[0]
    if size == width:
        return rms_norm_fn(x, weight, None, eps=eps)
    normed = rms_norm_fn(x.unflatten(-1, (-1, size)), weight.new_ones(size), None, eps=eps)
    return (normed.flatten(-2) * weight).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.eps, self.drop = eps, nn.Dropout(dropout_p) if dropout_p else None
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        dropout_p = self.drop.p if self.drop is not None and self.training else 0.0
        return rms_norm_fn(
            x, self.weight, self.bias, residual, eps=self.eps, dropout_p=dropout_p, prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
        )  # fmt: skip


class RMSNormGated(nn.Module):
    """What mamba_ssm.ops.triton.layernorm_gated calls RMSNorm."""

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, group_size: int | None = None, norm_before_gate: bool = True,
        device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return rmsnorm_fn(x, self.weight, self.bias, z, self.eps, self.group_size, self.norm_before_gate)


def _width(x: Tensor) -> int:
    return sizes("x", x, *["..."] * (x.dim() - 1), "dim")[-1]
