"""Rho attention beside its dense form in PyTorch, forward and backward, at a Dragon's sizes.

PyTorch gets its inputs head by head, and its mask and phases ready made.
"""

from functools import partial

import torch
from torch.nn import functional

from mamba_rt import operators
from mamba_rt.backends.interface.extras.rho import THETA, alibi_decay

TARGET, HEADS = 3.0, 4


def cases(device="cuda", small=False):
    length, width, dtype = (96, 16, torch.float32) if small else (4096, 256, torch.bfloat16)
    for position in "alibi", "rope", "pope":
        dense = _dense_form(position, length, width, device, dtype)
        for batch in 1, 8:
            q, v, d_out = (
                torch.randn(batch, length, heads, width, device=device, dtype=dtype) for heads in (HEADS, 1, HEADS)
            )
            by_head = [each.transpose(1, 2).contiguous() for each in (q, v, d_out)]
            name = f"rho attention, {position}, {batch} x {length:,} tokens"
            yield name, TARGET, partial(_ours, position, q, v, d_out), partial(_theirs, dense, *by_head)


def _ours(position, q, v, d_out):
    y, _ = operators.rho_attention(q, v, position=position)
    return y, *operators.rho_attention_backward(d_out, q, v, position=position)[:2]


def _theirs(dense, q, v, d_out):
    y = dense(q.requires_grad_(), v.requires_grad_())
    return y, *torch.autograd.grad(y, (q, v), d_out)


def _dense_form(position, length, width, device, dtype):
    t = torch.arange(length, device=device, dtype=torch.float64)[:, None]
    if position == "alibi":
        mask = (t.new_tensor(alibi_decay(HEADS))[:, None, None] ** (t - t.T).abs()).tril(-1).to(dtype)
        return lambda q, v: (q @ q.mT * mask) @ v

    pairs = width // 2 if position == "rope" else width
    phases = t * THETA ** (-torch.arange(pairs, device=device, dtype=t.dtype) / pairs)
    cos, sin = phases.cos().to(dtype), phases.sin().to(dtype)

    def attend(q, v):
        if position == "rope":
            even, odd = q.unflatten(-1, (pairs, 2)).unbind(-1)
            keys = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)
        else:
            size = functional.softplus(q)
            keys = torch.cat([size * cos, size * sin], -1)
        return (keys @ keys.mT).tril(-1) @ v

    return attend
