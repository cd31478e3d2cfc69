"""The functions of the drop-in, by the same names, one token at a time in plain PyTorch."""

import math

import torch
from torch.nn.functional import linear, silu, softplus


def _kept(seq_idx, t, axes):
    """0 where token t begins a document, and otherwise 1."""
    if seq_idx is None or t == 0:
        return 1
    return (seq_idx[:, t] == seq_idx[:, t - 1]).view(-1, *[1] * axes)


def _rms(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def causal_conv1d_fn(
    x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False, activation=None
):
    state, out = x.new_zeros(*x.shape[:2], weight.shape[1] - 1) if initial_states is None else initial_states, []
    for t in range(x.shape[2]):
        window = torch.cat([state * _kept(seq_idx, t, 2), x[..., t, None]], dim=2)
        state = window[..., 1:]
        out.append((window * weight).sum(2) + (0 if bias is None else bias))
    out = silu(torch.stack(out, 2)) if activation else torch.stack(out, 2)
    return (out, state) if return_final_states else out


def selective_scan_fn(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False,
    initial_states=None, seq_idx=None,
):  # fmt: skip
    dt = delta if delta_bias is None else delta + delta_bias[:, None]
    dt = softplus(dt) if delta_softplus else dt
    B, C = (each if each.dim() == 4 else each[:, None] for each in (B, C))
    B, C = (each.repeat_interleave(len(A) // each.shape[1], 1) for each in (B, C))
    state, out = 0 if initial_states is None else initial_states, []
    for t in range(u.shape[2]):
        state = (dt[..., t, None] * A).exp() * state * _kept(seq_idx, t, 2) + (dt * u)[..., t, None] * B[..., t]
        out.append((state * C[..., t]).sum(2))
    out = torch.stack(out, 2) + (0 if D is None else D[:, None] * u)
    out = out if z is None else out * silu(z)
    return (out, state) if return_last_state else out


def mamba_inner_fn(
    xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, out_proj_weight, out_proj_bias, A, D, delta_bias,
    B_proj_bias=0, c_rms_weight=None, seq_idx=None,
):  # fmt: skip
    x, z = xz.chunk(2, 1)
    x = causal_conv1d_fn(x, conv1d_weight[:, 0], conv1d_bias, seq_idx, activation="silu")
    r, b, c = linear(x.mT, x_proj_weight).split([delta_proj_weight.shape[1], A.shape[1], A.shape[1]], 2)
    b, c = b + B_proj_bias, c if c_rms_weight is None else _rms(c, 1e-6) * c_rms_weight
    y = selective_scan_fn(x, linear(r, delta_proj_weight).mT, A, b.mT, c.mT, D, z, delta_bias, True, seq_idx=seq_idx)
    return linear(y.mT, out_proj_weight, out_proj_bias)


def mamba_chunk_scan_combined(
    x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None, dt_softplus=False,
    dt_limit=(0, math.inf), return_final_states=False,
):  # fmt: skip
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (softplus(dt) if dt_softplus else dt).clamp(*dt_limit)[..., None, None]
    B, C = (each.repeat_interleave(len(A) // each.shape[2], 2)[..., None, :] for each in (B, C))
    state, out = 0 if initial_states is None else initial_states, []
    for t in range(x.shape[1]):
        decay = (dt[:, t] * A[:, None, None]).exp() * _kept(seq_idx, t, 3)
        state = decay * state + dt[:, t] * x[:, t, ..., None] * B[:, t]
        out.append((state * C[:, t]).sum(3))
    out = torch.stack(out, 1) + (0 if D is None else D.view(len(A), -1) * x)
    out = out if z is None else out * silu(z)
    return (out, state) if return_final_states else out


def mamba_split_conv1d_scan_combined(
    zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, chunk_size, headdim, ngroups=1, initial_states=None,
    seq_idx=None, dt_limit=(0, math.inf), return_final_states=False, rmsnorm_weight=None, rmsnorm_eps=1e-6,
    outproj_weight=None, outproj_bias=None, norm_before_gate=True,
):  # fmt: skip
    channels, convolved = len(A) * headdim, len(conv1d_weight)
    mlp, keys = (zxbcdt.shape[2] - channels - convolved - len(A)) // 2, (convolved - channels) // 2
    mlp_gate, mlp_x, z, xbc, dt = zxbcdt.split([mlp, mlp, channels, convolved, len(A)], 2)
    xbc = causal_conv1d_fn(xbc.mT, conv1d_weight, conv1d_bias, seq_idx, activation="silu").mT
    x, b, c = xbc.split([channels, keys, keys], 2)
    x, b, c = x.unflatten(2, (len(A), -1)), b.unflatten(2, (ngroups, -1)), c.unflatten(2, (ngroups, -1))
    y, state = mamba_chunk_scan_combined(
        x, dt, A, b, c, 0, D, None, dt_bias, initial_states, seq_idx, True, dt_limit, True
    )
    if rmsnorm_weight is None:
        y = y.flatten(2) * silu(z)
    else:
        y = rmsnorm_fn(y.flatten(2), rmsnorm_weight, None, z, rmsnorm_eps, channels // ngroups, norm_before_gate)
    y = torch.cat([silu(mlp_gate) * mlp_x, y], 2)
    y = y if outproj_weight is None else linear(y, outproj_weight, outproj_bias)
    return (y, state) if return_final_states else y


def layer_norm_fn(x, weight, bias, residual=None, eps=1e-6, rowscale=None, prenorm=False, is_rms_norm=False):
    x = x if rowscale is None else x * rowscale[..., None]
    total = x if residual is None else x + residual
    out = _rms(total if is_rms_norm else total - total.mean(-1, keepdim=True), eps) * weight
    out = out if bias is None else out + bias
    return (out, total) if prenorm else out


def rms_norm_fn(**arguments):
    return layer_norm_fn(**arguments, is_rms_norm=True)


def rmsnorm_fn(x, weight, bias, z=None, eps=1e-6, group_size=None, norm_before_gate=True):
    gate = 1 if z is None else silu(z)
    x = x if norm_before_gate else x * gate
    out = _rms(x.unflatten(-1, (-1, group_size or x.shape[-1])), eps).flatten(-2) * weight
    return out * gate if norm_before_gate else out
