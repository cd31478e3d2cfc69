"""Batched and grouped products and fused endings beside PyTorch's, and 8-bit products beside our own bf16."""

from functools import partial

import torch
from torch.nn import functional

from mamba_rt.operators import MatmulPlan, matmul

BATCHES = [(16, 2048, 2048, 2048), (64, 1024, 1024, 1024), (256, 512, 512, 512), (128, 2048, 2048, 128)]  # G, M, N, K
GROUPS = [(8, 4096, 4096, 2048), (32, 1024, 2048, 1024), (64, 256, 1024, 2048)]  # G, the mean M, N, K
LAYERS = [(8192, 8192, 8192), (32768, 3072, 768), (8192, 8192, 2048)]
ACTIVATIONS = {None: lambda z: z, "relu": torch.relu_, "gelu": functional.gelu, "silu": functional.silu}


def cases(device="cuda", small=False):
    def noise(*shape):
        shape = [max(2, size // 64) for size in shape] if small else shape
        return torch.randn(*shape, device=device, dtype=torch.float32 if small else torch.bfloat16)

    for count, m, n, k in BATCHES:
        a, b = noise(count, m, k), noise(count, k, n)
        yield f"batched, {count} x {m} x {n} x {k}", 0.9, partial(matmul, a, b), partial(torch.bmm, a, b)

    for count, m, n, k in GROUPS:
        xs = [noise(m // 2 + m * i // (count - 1), k) for i in range(count)]
        weights = [noise(n, k).T for _ in xs]
        plan = MatmulPlan(xs, weights, out=list(map(torch.mm, xs, weights)))
        name, theirs = f"grouped, {count} x about {m} x {n} x {k}", partial(_loop, xs, weights)
        yield name, 0.9, partial(matmul, xs, weights), theirs
        yield f"{name}, planned", 0.9, plan.run, theirs

    for m, n, k in LAYERS:
        x, weight, bias = noise(m, k), noise(n, k).T, noise(n)
        for activation, function in ACTIVATIONS.items():
            ours = partial(matmul, x, weight, bias=bias, activation=activation)
            theirs = partial(_layer, function, bias, x, weight)
            yield f"bias, {activation or 'no activation'}, {m} x {n} x {k}", 0.9, ours, theirs

    x, weight = noise(8192, 8192), noise(8192, 8192)
    own = partial(matmul, x, weight.T)
    for dtype, scale in (torch.int8, 24), (torch.float8_e4m3fn, 1), (torch.float8_e5m2, 1):
        if not small or dtype == torch.int8:  # NumPy cannot read PyTorch's fp8 on the host
            a, b = ((scale * each).clamp(-127, 127).to(dtype) for each in (x, weight))
            yield f"{dtype}, 8192^3, beside our bf16", 1.5, partial(matmul, a, b.T, alpha=0.01 / scale), own


def _loop(xs, weights):
    return [torch.mm(x, weight) for x, weight in zip(xs, weights, strict=True)]


def _layer(activation, bias, x, weight):
    return activation(torch.addmm(bias, x, weight))
