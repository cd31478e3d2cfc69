"""2:4 sparse weights beside our own dense product."""

import functools

import torch

from mamba_rt import operators


def cases(device="cuda", small=False):
    size = 64 if small else 8192
    for dtype in (torch.float32,) if small else (torch.bfloat16, torch.float16):
        x, w = torch.randn(2, size, size, device=device, dtype=dtype)
        ours = functools.partial(operators.sparse_linear, x, operators.sparse_weight(*operators.sparse_prune(w)))
        name = f"2:4 sparse, {size}³, {str(dtype).removeprefix('torch.')}, beside our dense"
        yield name, 1.2, ours, functools.partial(operators.matmul, x, w.T)
