import numpy as np

from mamba_rt.backends.interface.extras.rho import RhoAttention, Rwkv8
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter


def record(backend):
    ops = backend("bf16")
    raw_decay = Parameter(*(ops.zeros((1024,), ops.wide) for _ in range(2)))
    rope, rwkv8 = RhoAttention(4, 256, 256, rotation="rope"), Rwkv8(4, 256, 256, raw_decay)

    def passes():
        for length in 4096, 1:
            q, v = ops.empty((length, 1024), ops.dtype), ops.empty((length, 256), ops.dtype)
            batch = Batch(ops.zeros((1, length), np.int32), "decode" if length == 1 else "train", backward=True)
            y, saved = ops.rho_attention(rope, q, v, batch, Carry())
            ops.rho_attention_backward(y, rope, saved, batch, Carry())
            y, saved = ops.rwkv8(rwkv8, q, v, batch, Carry(), Carry())
            ops.rwkv8_backward(y, rwkv8, saved, batch, Carry(), Carry())

    ops.compile(passes)
