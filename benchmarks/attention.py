"""Causal attention, forward and backward, beside cuDNN's through PyTorch, in turns within one run.

python benchmarks/attention.py [16x2048 1x32768 ...]
"""

import argparse
import statistics

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gemm import random_matrix
from mamba_rt.backends import open_backend
from mamba_rt.backends.interface.attention import AttentionShape
from mamba_rt.backends.interface.runtime import Batch, Carry
from mamba_rt.cli import plain_errors
from timing import seconds

HEADS, HEAD_DIM = 12, 64


def compare(sequences: int, length: int) -> None:
    ops, shape = open_backend("cuda", "bf16"), AttentionShape(HEADS, HEADS, HEAD_DIM, HEAD_DIM**-0.5)
    qkv, dy = (random_matrix(ops, sequences * length, parts * shape.channels) for parts in (3, 1))
    batch = Batch(ops.constant(np.tile(np.arange(length, dtype=np.int32), (sequences, 1))), "train", backward=True)
    ours = ops.compile(
        lambda: ops.attention_backward(dy, shape, ops.attention(shape, qkv, batch, Carry())[1], batch, Carry())
    )

    *inputs, d_out = torch.randn(4, sequences, length, HEADS, HEAD_DIM, device="cuda").bfloat16().transpose(2, 3)
    inputs = [each.detach().requires_grad_() for each in inputs]

    def theirs() -> None:
        """Ten passes, and the wait for PyTorch's stream."""
        for _ in range(10):
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                out = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
            torch.autograd.grad(out, inputs, d_out)
        torch.cuda.synchronize()

    turns = [(seconds(ops, ours, 0.1, 1), seconds(ops, theirs, 0.1, 1) / 10) for _ in range(3)]
    own, other = map(statistics.median, zip(*turns, strict=True))
    print(f"{sequences:3} x {length:<6} ours {own * 1e6:8,.0f} us  cuDNN {other * 1e6:8,.0f} us  {other / own:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=["16x2048", "1x32768"], metavar="SEQUENCESxLENGTH")
    with plain_errors():
        for each in parser.parse_args().shapes:
            compare(*map(int, each.split("x")))
