"""Mamba-2: its scan, its inner part as one op, and its module. `chunk_size` changes no result, and is not read."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mamba_rt.pytorch import ops
from mamba_rt.pytorch.arguments import (
    TINY,
    cast,
    expect,
    filter_taps,
    inverse_softplus,
    is_silu,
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
from mamba_rt.pytorch.norms import RMSNormGated, rmsnorm_fn
from mamba_rt.pytorch.parameters import count_heads, depthwise_conv, first_dt_bias, undecayed
from mamba_rt.utils.errors import MambaError

Limits = tuple[float, float]
NO_LIMITS = 0.0, math.inf


def mamba_chunk_scan_combined(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, D: Tensor | None = None,
    z: Tensor | None = None, dt_bias: Tensor | None = None, initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None, cu_seqlens: Tensor | None = None, dt_softplus: bool = False,
    dt_limit: Limits = NO_LIMITS, return_final_states: bool = False, return_varlen_states: bool = False,
) -> Any:  # fmt: skip
    """The scan of `x` (batch, seqlen, nheads, headdim). `cu_seqlens` goes only with `return_varlen_states`."""
    refuse(return_varlen_states=return_varlen_states)
    batch, length, heads, head_dim = sizes("x", x, "batch", "seqlen", "nheads", "headdim")
    _, _, groups, size = sizes("B", B, "batch", "seqlen", "ngroups", "dstate")
    count_heads(heads * head_dim, head_dim, groups)
    skips_by_channel = D is not None and D.dim() == 2
    expect(x.shape, z=z)
    expect((batch, length, heads), dt=dt)
    expect((batch, length, groups, size), B=B, C=C)
    expect((heads,), A=A, dt_bias=dt_bias)
    expect((heads, head_dim) if skips_by_channel else (heads,), D=D)
    expect((batch, heads, head_dim, size), initial_states=initial_states)

    dtype = x.dtype
    if not dt_softplus:  # the kernels always apply it, and 16 bits are too few for its inverse
        dtype = wide_type(x)
        dt = dt.to(dtype) if dt_bias is None else dt.to(dtype) + dt_bias
        dt, dt_bias = inverse_softplus(dt.clamp(min=0) + TINY), None
    activations = {"x": x, "dt": dt, "B": B, "C": C, "z": None if skips_by_channel else z}
    named = {name: cast(tensor, dtype) for name, tensor in activations.items()}
    named |= {"A_log": log_rates(A), "D": None if skips_by_channel else D, "dt_bias": dt_bias}
    named |= {"state": cast(initial_states, wide_type(x)), "resets": resets_of(seq_idx, batch, length)}
    shapes = [x.shape]
    if return_final_states:
        shapes.append((batch, heads, head_dim, size))
    out, *final = ops.run("mamba2_scan", named, (return_final_states, *_limits(dt_limit)), shapes)
    if skips_by_channel:
        out = out + D * x
        out = out if z is None else out * functional.silu(z)
    out = cast(out, x.dtype)
    return (out, final[0]) if return_final_states else out


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor, conv1d_weight: Tensor, conv1d_bias: Tensor | None, dt_bias: Tensor, A: Tensor, D: Tensor,
    chunk_size: int, initial_states: Tensor | None = None, seq_idx: Tensor | None = None, dt_limit: Limits = NO_LIMITS,
    return_final_states: bool = False, activation: str | None = "silu", rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6, outproj_weight: Tensor | None = None, outproj_bias: Tensor | None = None,
    headdim: int | None = None, ngroups: int = 1, norm_before_gate: bool = True,
) -> Any:  # fmt: skip
    """All of Mamba-2 after `in_proj`, from its result (batch, seqlen, 2 dim + 2 ngroups dstate + nheads)."""
    sizes("A", A, "nheads")
    if headdim is None and D.dim() != 2:
        raise MambaError("'headdim' must be given, unless 'D' has the shape (nheads, headdim)")
    out, *final = _mixer(
        zxbcdt, conv1d_weight, conv1d_bias, dt_bias, log_rates(A), D, headdim or D.shape[1], ngroups, dt_limit,
        (rmsnorm_weight, rmsnorm_eps, norm_before_gate), seq_idx, initial_states, return_final_states, activation,
    )  # fmt: skip
    if outproj_weight is not None:
        out = functional.linear(out, outproj_weight, cast(outproj_bias, outproj_weight.dtype))
    return (out, final[0]) if return_final_states else out


class Mamba2(CachedMixer):
    def __init__(
        self, d_model: int, d_state: int = 128, d_conv: int = 4, conv_init: float | None = None, expand: int = 2,
        headdim: int = 64, d_ssm: int | None = None, ngroups: int = 1, A_init_range: Limits = (1, 16),
        D_has_hdim: bool = False, rmsnorm: bool = True, norm_before_gate: bool = False, dt_min: float = 0.001,
        dt_max: float = 0.1, dt_init_floor: float = 1e-4, dt_limit: Limits = NO_LIMITS, bias: bool = False,
        conv_bias: bool = True, chunk_size: int = 256, use_mem_eff_path: bool = True, layer_idx: int | None = None,
        process_group: None = None, sequence_parallel: bool = True, device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        refuse(process_group=process_group)
        if not 0 < A_init_range[0] <= A_init_range[1]:
            raise MambaError(f"'A_init_range' must be (low, high) and above 0, not {A_init_range}")
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner = int(expand * d_model)
        self.d_ssm = self.d_inner if d_ssm is None else d_ssm  # the other inner channels are a gated MLP's
        self.headdim, self.ngroups, self.nheads = headdim, ngroups, count_heads(self.d_ssm, headdim, ngroups)
        self.D_has_hdim, self.rmsnorm, self.norm_before_gate = D_has_hdim, rmsnorm, norm_before_gate
        self.dt_limit, self.conv_init, self.layer_idx, self.activation = dt_limit, conv_init, layer_idx, "silu"
        self.chunk_size, self.use_mem_eff_path = chunk_size, use_mem_eff_path
        self.process_group, self.sequence_parallel = process_group, sequence_parallel

        keys = 2 * ngroups * d_state
        self.in_proj = nn.Linear(d_model, 2 * self.d_inner + keys + self.nheads, bias, device, dtype)
        self.conv1d, self.act = depthwise_conv(self.d_ssm + keys, d_conv, conv_bias, device, dtype), nn.SiLU()
        if conv_init is not None:
            nn.init.uniform_(self.conv1d.weight, -conv_init, conv_init)
        self.dt_bias = undecayed(first_dt_bias(self.nheads, dt_min, dt_max, dt_init_floor, device, dtype))
        rates = torch.empty(self.nheads, dtype=torch.float32, device=device).uniform_(*A_init_range)
        self.A_log = undecayed(rates.log().to(dtype=dtype))
        self.D = undecayed(torch.ones(self.d_ssm if D_has_hdim else self.nheads, device=device))
        if rmsnorm:
            self.norm = RMSNormGated(self.d_ssm, 1e-5, self.d_ssm // ngroups, norm_before_gate, device, dtype)
        self.out_proj = nn.Linear(self.d_inner, d_model, bias, device, dtype)

    def forward(
        self, u: Tensor, seqlen: int | None = None, seq_idx: Tensor | None = None, cu_seqlens: Tensor | None = None,
        inference_params: InferenceParams | None = None,
    ) -> Tensor:  # fmt: skip
        """From (batch, seqlen, d_model) to the same. Given `seqlen`, the first two axes are one."""
        if seqlen is not None:
            sequences = u.unflatten(0, (-1, seqlen))
            return Mamba2.forward(self, sequences, None, seq_idx, cu_seqlens, inference_params).flatten(0, 1)
        batch, _, _ = sizes("u", u, "batch", "seqlen", "d_model")
        if inference_params is not None:
            refuse(**{"seq_idx with inference_params": seq_idx, "cu_seqlens with inference_params": cu_seqlens})
            conv_state, ssm_state = self._get_states_from_cache(inference_params, batch)
            if inference_params.seqlen_offset > 0:
                return self.step(u, conv_state, ssm_state)[0]

        zxbcdt, skip = self.in_proj(u), self.D.view(self.nheads, -1) if self.D_has_hdim else self.D
        norm = (self.norm.weight, self.norm.eps, self.norm_before_gate) if self.rmsnorm else (None, 0.0, False)
        y, *final = _mixer(
            zxbcdt, self.conv1d.weight.squeeze(1), self.conv1d.bias, self.dt_bias, self.A_log, skip, self.headdim,
            self.ngroups, self.dt_limit, norm, seq_idx, returns_state=inference_params is not None,
        )  # fmt: skip
        if inference_params is not None:
            keep_last_inputs(conv_state, self._split(zxbcdt)[3])
            ssm_state.copy_(final[0].detach())
        return self.out_proj(y)

    def step(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One token (batch, 1, d_model). The states are updated in place."""
        mlp_gate, mlp_x, z, xbc, dt = self._split(self.in_proj(one_token(hidden_states)))
        xbc = causal_conv1d_update(xbc, conv_state, self.conv1d.weight[:, 0], self.conv1d.bias, self.activation)
        x, b, c = _heads_and_keys(xbc, self.nheads, self.headdim, self.ngroups)
        heads, wide = (self.nheads, self.headdim), wide_type(x)
        dt = functional.softplus(dt.to(wide) + self.dt_bias).clamp(*self.dt_limit)[..., None].expand_as(x)
        a = (-self.A_log.to(wide).exp())[:, None, None].expand(*heads, self.d_state)
        y = selective_state_update(ssm_state, x, dt, a, b, c, self.D.view(self.nheads, -1).expand(heads)).flatten(1)
        y = self.norm(y, z) if self.rmsnorm else y * functional.silu(z)
        if self.d_ssm < self.d_inner:
            y = torch.cat([functional.silu(mlp_gate) * mlp_x, y], dim=-1)
        return self.out_proj(y)[:, None], conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: Any = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        zeros = self.conv1d.weight.new_zeros
        conv_state = zeros(batch_size, self.d_conv, self.conv1d.in_channels, dtype=dtype).transpose(1, 2)
        return conv_state, zeros(batch_size, self.nheads, self.headdim, self.d_state, dtype=dtype)

    def _split(self, projected: Tensor) -> tuple[Tensor, ...]:
        mlp = self.d_inner - self.d_ssm
        return projected.split([mlp, mlp, self.d_ssm, self.conv1d.in_channels, self.nheads], dim=-1)


def _mixer(
    zxbcdt: Tensor, conv_weight: Tensor, conv_bias: Tensor | None, dt_bias: Tensor, a_log: Tensor, skip: Tensor,
    head_dim: int, groups: int, dt_limit: Limits, norm: tuple[Tensor | None, float, bool], seq_idx: Tensor | None,
    initial: Tensor | None = None, returns_state: bool = False, activation: str | None = "silu",
) -> list[Tensor]:  # fmt: skip
    """What `out_proj` takes, and perhaps the final state. `norm` is its weight, its eps and `norm_before_gate`."""
    (gain, eps, norm_before_gate), heads = norm, a_log.shape[0]
    batch, length, width = sizes("zxbcdt", zxbcdt, "batch", "seqlen", "width")
    channels, convolved = heads * head_dim, sizes("conv1d_weight", conv_weight, "dim", "width")[0]
    count_heads(channels, head_dim, groups)
    size = max(1, (convolved - channels) // (2 * groups))
    mlp = max(0, (width - channels - convolved - heads) // 2)
    filter_taps("conv1d_weight", conv_weight, channels + 2 * groups * size)
    expect((batch, length, 2 * mlp + channels + convolved + heads), zxbcdt=zxbcdt)
    expect((convolved,), conv1d_bias=conv_bias)
    expect((heads,), A=a_log, dt_bias=dt_bias)
    expect((channels,), rmsnorm_weight=gain)
    expect((batch, heads, head_dim, size), initial_states=initial)
    if mlp:
        mlp_gate, mlp_x, zxbcdt = zxbcdt.split([mlp, mlp, width - 2 * mlp], dim=-1)

    if skip is not None and skip.dim() == 2:  # the kernels have one D for each head, so this goes op by op
        z, xbc, dt = zxbcdt.split([channels, convolved, heads], dim=-1)
        filtered = causal_conv1d_fn(xbc.transpose(1, 2), conv_weight, conv_bias, seq_idx, activation=activation)
        x, b, c = _heads_and_keys(filtered.transpose(1, 2), heads, head_dim, groups)
        y, *final = mamba_chunk_scan_combined(
            x, dt, -a_log.to(wide_type(x)).exp(), b, c, chunk_size=0, D=skip, dt_bias=dt_bias, initial_states=initial,
            seq_idx=seq_idx, dt_softplus=True, dt_limit=dt_limit, return_final_states=True,
        )  # fmt: skip
        if gain is None:
            y = y.flatten(2) * functional.silu(z)
        else:
            y = rmsnorm_fn(y.flatten(2), gain, None, z, eps, channels // groups, norm_before_gate)
    else:
        expect((heads,), D=skip)
        named = {"x": zxbcdt, "conv_weight": conv_weight, "conv_bias": conv_bias, "dt_bias": dt_bias, "A_log": a_log}
        named |= {"D": skip, "norm": gain, "state": cast(initial, wide_type(zxbcdt))}
        named["resets"] = resets_of(seq_idx, batch, length)
        options = is_silu(activation), *_limits(dt_limit), 0.0 if gain is None else float(eps), not norm_before_gate
        shapes: list[tuple[int, ...]] = [(batch, length, channels)]
        if returns_state:
            shapes.append((batch, heads, head_dim, size))
        y, *final = ops.run("mamba2_mixer", named, (returns_state, heads, head_dim, groups, size, *options), shapes)
    return [torch.cat([functional.silu(mlp_gate) * mlp_x, y], dim=-1) if mlp else y, *final]


def _heads_and_keys(xbc: Tensor, heads: int, head_dim: int, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    keys = (xbc.shape[-1] - heads * head_dim) // 2
    x, b, c = xbc.split([heads * head_dim, keys, keys], dim=-1)
    return x.unflatten(-1, (heads, -1)), b.unflatten(-1, (groups, -1)), c.unflatten(-1, (groups, -1))


def _limits(dt_limit: Limits) -> Limits:
    if len(dt_limit) != 2 or not 0 <= dt_limit[0] <= dt_limit[1]:
        raise MambaError(f"'dt_limit' must be (low, high), from 0 up, not {dt_limit}")
    return float(dt_limit[0]), float(dt_limit[1])
