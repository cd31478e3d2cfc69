"""Attention at inference. Training keeps the reference's, whose products BLAS does well."""

import numpy as np

from mamba_rt.backends.cpu.runtime import CompiledRuntime
from mamba_rt.backends.interface.attention import AttentionShape, Rotary
from mamba_rt.backends.interface.runtime import Batch, Tensor, split
from mamba_rt.utils.sizes import ceil_div

TASK_TOKENS = 32  # as in attention.cpp


class Attention(CompiledRuntime):
    def rotate(self, x: Tensor, rotary: Rotary, batch: Batch, direction: int = 1) -> None:
        rates = direction * np.array(rotary.frequencies) / (2 * np.pi)
        self._by_rows("rotate", x.shape, x, batch, rates, rotary.pairs, rotary.heads, rotary.head_dim)

    def paged_attention(self, shape: AttentionShape, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        self._note_mode(batch)
        q, kv = split(qkv, shape.channels, shape.kv_width)
        y, cache = self.empty(q.shape), (pages, batch, batch.page_table)
        self._by_rows("kv_append", kv.shape, kv, *cache)
        tasks = batch.sequences * ceil_div(batch.length, TASK_TOKENS) * shape.heads
        sizes = shape.heads, shape.key_heads, shape.head_dim
        self._launch("paged_attention", tasks, y, q, *cache, *sizes, float(shape.scale))
        return y
