"""Lookups and bags beside PyTorch's, forward and backward. Both sides make a new, dense gradient."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from mamba_rt import operators

TARGET = 1.0


def cases(device="cuda", small=False):
    shrink, random = 256 if small else 1, np.random.default_rng(0)

    def noise(rows, width):
        return torch.randn(rows // shrink, width, device=device, dtype=torch.float32 if small else torch.bfloat16)

    def draw(table, count, zipf):
        """With `zipf`, the k-th commonest row comes k times less often than the first, as words do."""
        odds = random.permutation(np.arange(1.0, len(table) + 1) ** -int(zipf))
        return torch.from_numpy(random.choice(len(table), count // shrink, p=odds / odds.sum())).to(device)

    table, d_out = noise(50_277, 768), noise(131_072, 768)
    for name, zipf in ("uniform", False), ("Zipf", True):
        indices = draw(table, 131_072, zipf)
        ours = operators.embedding, operators.embedding_backward
        yield from _both_ways(f"embedding, {name}", ours, partial(functional.embedding, indices), d_out, table, indices)

    table, d_out = noise(1_000_000, 128), noise(32_768, 128)
    indices = draw(table, 32 * 32_768, zipf=True)
    offsets = torch.arange(0, len(indices), 32, device=device)
    for mode in "sum", "mean", "max":
        forward, backward = (
            partial(each, mode=mode) for each in (operators.embedding_bag, operators.embedding_bag_backward)
        )
        if mode == "max":  # PyTorch keeps its winners too, and has this backward pass in f16 but not in bf16
            table, d_out = (each if small else each.half() for each in (table, d_out))
            forward = partial(forward, return_winners=True)
            backward = partial(backward, winners=forward(table, indices, offsets)[1])
        theirs = partial(functional.embedding_bag, indices, offsets=offsets, mode=mode)
        yield from _both_ways(f"bags, {mode}", (forward, backward), theirs, d_out, table, indices, offsets)


def _both_ways(name, ours, theirs, d_out, table, *lists):
    leaf = table.detach().requires_grad_()
    their_backward = partial(torch.autograd.grad, theirs(leaf), leaf, d_out, retain_graph=True)
    yield f"{name}, forward", TARGET, partial(ours[0], table, *lists), partial(theirs, leaf)
    yield f"{name}, backward", TARGET, partial(ours[1], d_out, table, *lists), their_backward
