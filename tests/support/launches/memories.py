import numpy as np

from mamba_rt.backends.interface.extras.memories import Memory
from mamba_rt.backends.interface.extras.scores import Scored
from mamba_rt.operators import pyramid_wiring


def record(backend):
    ops, wiring = backend("bf16"), pyramid_wiring(16, 16, stride=4, hubs=4)

    def memories():
        q, v, weights, dy = (ops.empty((8 * wiring.cells, cols), ops.dtype) for cols in (4 * 64, 128, 4, 3 * 4 * 128))
        state, decay = ops.empty((8 * wiring.slots, 4 * 64 * 128), np.float32), ops.empty((4,), np.float32)
        memory = Memory(wiring, 4, q, v, decay, state, weights)
        ops.memory_step_backward(dy, ops.memory_step(memory)[1], memory)

    def scores():
        q, v = ops.empty((8 * 1024, 4 * 256), ops.dtype), ops.empty((8 * 1024, 256), ops.dtype)
        scored = Scored(1024, 4, q, ops.empty((4,), np.float32))
        ops.l1_attention_backward(ops.l1_attention(scored, v, 256), scored, v)
        ops.l1_scores(scored)

    ops.compile(memories)
    ops.compile(scores)
    ops = backend("f32")
    ops.compile(lambda: ops.dequantize_blocks(*ops.quantize_blocks(ops.empty((1 << 24,), np.float32), 2), 1 << 24, 2))
