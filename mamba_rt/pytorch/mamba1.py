"""Mamba-1: its scan, its inner part as one op, and its module."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mamba_rt.operators.passes.scans import WIDEST_STATE
from mamba_rt.pytorch import ops
from mamba_rt.pytorch.arguments import (
    TINY,
    cast,
    expect,
    filter_taps,
    inverse_softplus,
    log_rates,
    refuse,
    resets_of,
    sizes,
    wide_type,
)
from mamba_rt.pytorch.conv import causal_conv1d_fn, causal_conv1d_update
from mamba_rt.pytorch.inference import (
    CachedMixer,
    InferenceParams,
    keep_last_inputs,
    one_token,
    selective_state_update,
)
from mamba_rt.pytorch.norms import rms_norm_fn
from mamba_rt.pytorch.parameters import depthwise_conv, first_dt_bias, undecayed
from mamba_rt.utils.errors import MambaError


def selective_scan_fn(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, z: Tensor | None = None,
    delta_bias: Tensor | None = None, delta_softplus: bool = False, return_last_state: bool = False, *,
    initial_states: Tensor | None = None, seq_idx: Tensor | None = None,
) -> Any:  # fmt: skip
    """The scan of `u` (batch, dim, seqlen). `B` and `C` are (batch, dstate, seqlen), or have groups before dstate."""
    batch, channels, length = sizes("u", u, "batch", "dim", "seqlen")
    size = _state_size("A", A, channels)
    expect(u.shape, delta=delta, z=z)
    expect((channels,), D=D, delta_bias=delta_bias)
    expect((batch, channels, size), initial_states=initial_states)
    b, c = _keys("B", B, batch, size, length), _keys("C", C, batch, size, length)
    groups = max(b.shape[2], c.shape[2])
    if channels % groups or min(b.shape[2], c.shape[2]) not in (1, groups):
        raise MambaError(f"'B' and 'C' must have one number of groups, which divides the {channels} channels")

    dt, dtype = ops.channels_last(delta), u.dtype
    if not delta_softplus:  # the kernels always apply it, and 16 bits are too few for its inverse
        dtype = wide_type(u)
        dt = dt.to(dtype) if delta_bias is None else dt.to(dtype) + delta_bias
        torch._assert_async((dt >= 0).all(), "mamba_rt.pytorch: 'delta' must not be negative without 'delta_softplus'")
        dt, delta_bias = inverse_softplus(dt + TINY), None
    activations = {"x": ops.channels_last(u), "dt": dt, "z": None if z is None else ops.channels_last(z)}
    activations |= {"B": b.expand(-1, -1, groups, -1), "C": c.expand(-1, -1, groups, -1)}
    named = {name: cast(tensor, dtype) for name, tensor in activations.items()}
    named |= {"A_log": log_rates(A), "D": D, "dt_bias": delta_bias, "state": cast(initial_states, wide_type(u))}
    named["resets"] = resets_of(seq_idx, batch, length)
    shapes = [(batch, length, channels)]
    if return_last_state:
        shapes.append((batch, channels, size))
    out, *final = ops.run("mamba1_scan", named, (return_last_state,), shapes)
    out = ops.channels_first(cast(out, u.dtype), like=u)
    return (out, final[0]) if return_last_state else out


def mamba_inner_fn(
    xz: Tensor, conv1d_weight: Tensor, conv1d_bias: Tensor | None, x_proj_weight: Tensor, delta_proj_weight: Tensor,
    out_proj_weight: Tensor, out_proj_bias: Tensor | None, A: Tensor, B: Tensor | None = None, C: Tensor | None = None,
    D: Tensor | None = None, delta_bias: Tensor | None = None, B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None, delta_softplus: bool = True, checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None, c_rms_weight: Tensor | None = None, dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6, *, seq_idx: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """All of Mamba-1 after `in_proj`, from `xz` (batch, 2 dim, seqlen) to (batch, seqlen, d_model)."""
    refuse(B=B, C=C)
    size = _state_size("A", A, sizes("xz", xz, "batch", "2 dim", "seqlen")[1] // 2)
    biases, gains = (None, B_proj_bias, C_proj_bias), (dt_rms_weight, b_rms_weight, c_rms_weight)
    if delta_softplus and all(each is None for each in (*biases, *gains)):
        weights = conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, log_rates(A), D, delta_bias
        y = _mixer(ops.channels_last(xz), *weights, seq_idx, returns_state=False)[0]
    else:
        x, z = ops.channels_last(xz).transpose(1, 2).chunk(2, dim=1)
        convolved = causal_conv1d_fn(x, conv1d_weight.flatten(1), conv1d_bias, seq_idx, activation="silu")
        widths = [delta_proj_weight.shape[1], size, size]
        selected = functional.linear(convolved.transpose(1, 2), x_proj_weight).split(widths, dim=-1)
        parts = []
        for part, bias, gain in zip(selected, biases, gains, strict=True):
            part = part if bias is None else part + bias.to(part.dtype)
            parts.append(part if gain is None else rms_norm_fn(part, gain, None, eps=b_c_dt_rms_eps))
        delta, b, c = (each.transpose(1, 2) for each in (functional.linear(parts[0], delta_proj_weight), *parts[1:]))
        y = selective_scan_fn(convolved, delta, A, b, c, D, z, delta_bias, delta_softplus, seq_idx=seq_idx)
        y = y.transpose(1, 2)
    return functional.linear(y, out_proj_weight, cast(out_proj_bias, out_proj_weight.dtype))


class Mamba(CachedMixer):
    def __init__(
        self, d_model: int, d_state: int = 16, d_conv: int = 4, expand: float = 2, dt_rank: Any = "auto",
        dt_min: float = 0.001, dt_max: float = 0.1, dt_init: str = "random", dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4, conv_bias: bool = True, bias: bool = False, use_fast_path: bool = True,
        layer_idx: int | None = None, device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        if dt_init not in ("random", "constant"):
            raise MambaError(f"'dt_init' must be 'random' or 'constant', not {dt_init!r}")
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner = channels = int(expand * d_model)
        self.dt_rank = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        self.use_fast_path, self.layer_idx, self.activation = use_fast_path, layer_idx, "silu"

        self.in_proj = nn.Linear(d_model, 2 * channels, bias, device, dtype)
        self.conv1d, self.act = depthwise_conv(channels, d_conv, conv_bias, device, dtype), nn.SiLU()
        self.x_proj = nn.Linear(channels, self.dt_rank + 2 * d_state, False, device, dtype)
        self.dt_proj = nn.Linear(self.dt_rank, channels, True, device, dtype)
        with torch.no_grad():
            bound = dt_scale / math.sqrt(self.dt_rank)
            if dt_init == "random":
                self.dt_proj.weight.uniform_(-bound, bound)
            else:
                self.dt_proj.weight.fill_(bound)
            self.dt_proj.bias.copy_(first_dt_bias(channels, dt_min, dt_max, dt_init_floor, device, dtype))
        self.dt_proj.bias._no_reinit = True  # for initializers that zero every other bias
        self.A_log = undecayed(torch.arange(1, d_state + 1, device=device).float().log().repeat(channels, 1))
        self.D = undecayed(torch.ones(channels, device=device))
        self.out_proj = nn.Linear(channels, d_model, bias, device, dtype)

    def forward(
        self, hidden_states: Tensor, inference_params: InferenceParams | None = None, *, seq_idx: Tensor | None = None
    ) -> Tensor:
        """From (batch, seqlen, d_model) to the same."""
        batch, _, _ = sizes("hidden_states", hidden_states, "batch", "seqlen", "d_model")
        if inference_params is not None:
            refuse(**{"seq_idx with inference_params": seq_idx})
            conv_state, ssm_state = self._get_states_from_cache(inference_params, batch)
            if inference_params.seqlen_offset > 0:
                return self.step(hidden_states, conv_state, ssm_state)[0]

        xz = self.in_proj(hidden_states)
        weights = self.conv1d.weight, self.conv1d.bias, self.x_proj.weight, self.dt_proj.weight, self.A_log, self.D
        y, *final = _mixer(xz, *weights, self.dt_proj.bias, seq_idx, returns_state=inference_params is not None)
        if inference_params is not None:
            keep_last_inputs(conv_state, xz[..., : self.d_inner])
            ssm_state.copy_(final[0].detach())
        return self.out_proj(y)

    def step(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One token (batch, 1, d_model). The states are updated in place."""
        x, z = self.in_proj(one_token(hidden_states)).chunk(2, dim=-1)
        x = causal_conv1d_update(x, conv_state, self.conv1d.weight[:, 0], self.conv1d.bias, self.activation)
        r, b, c = self.x_proj(x).split([self.dt_rank, self.d_state, self.d_state], dim=-1)
        dt, a = functional.linear(r, self.dt_proj.weight), -self.A_log.to(wide_type(x)).exp()
        y = selective_state_update(ssm_state, x, dt, a, b, c, self.D, z, self.dt_proj.bias, dt_softplus=True)
        return self.out_proj(y)[:, None], conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: Any = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        zeros = self.conv1d.weight.new_zeros
        conv_state = zeros(batch_size, self.d_inner, self.d_conv, dtype=dtype)
        return conv_state, zeros(batch_size, self.d_inner, self.d_state, dtype=dtype)


def _mixer(
    xz: Tensor, conv_weight: Tensor, conv_bias: Tensor | None, x_proj: Tensor, dt_proj: Tensor, a_log: Tensor,
    skip: Tensor | None, dt_bias: Tensor | None, seq_idx: Tensor | None, returns_state: bool,
) -> list[Tensor]:  # fmt: skip
    """The gated output from `xz` (batch, seqlen, 2 dim), and perhaps the final state."""
    batch, length, _ = sizes("xz", xz, "batch", "seqlen", "2 dim")
    channels, rank = sizes("delta_proj_weight", dt_proj, "dim", "dt_rank")
    size = _state_size("A", a_log, channels)
    expect((batch, length, 2 * channels), xz=xz)
    filter_taps("conv1d_weight", conv_weight, channels, 1)
    expect((rank + 2 * size, channels), x_proj_weight=x_proj)
    expect((channels,), conv1d_bias=conv_bias, D=skip, delta_bias=dt_bias)

    named = {"x": xz, "conv_weight": conv_weight, "conv_bias": conv_bias, "x_proj": x_proj, "dt_proj": dt_proj}
    named |= {"A_log": a_log, "D": skip, "dt_bias": dt_bias, "resets": resets_of(seq_idx, batch, length)}
    shapes = [(batch, length, channels)]
    if returns_state:
        shapes.append((batch, channels, size))
    return ops.run("mamba1_mixer", named, (returns_state,), shapes)


def _state_size(name: str, rates: Tensor, channels: int) -> int:
    size = sizes(name, rates, "dim", "dstate")[1]
    expect((channels, size), **{name: rates})
    if size > WIDEST_STATE:
        raise MambaError(f"{name!r} must have a dstate of at most {WIDEST_STATE}, not {size}")
    return size


def _keys(name: str, keys: Tensor, batch: int, size: int, length: int) -> Tensor:
    """B or C as (batch, seqlen, groups, dstate)."""
    if keys.dim() == 2:
        raise MambaError(f"{name!r} of the shape (dim, dstate), alike for all tokens, is not supported")
    groups = keys.shape[1:2] if keys.dim() == 4 else ()
    expect((batch, *groups, size, length), **{name: keys})
    return ops.channels_last(keys.reshape(batch, -1, length)).unflatten(2, (-1, size))
