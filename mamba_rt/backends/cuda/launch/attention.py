"""Launches for attention."""

from typing import Any

import numpy as np

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.device import Argument
from mamba_rt.backends.cuda.runtime import CudaRuntime
from mamba_rt.backends.cuda.tensor import Tensor, vector_width
from mamba_rt.backends.interface.attention import AttentionShape, Rotary
from mamba_rt.backends.interface.runtime import Batch, Carry, split
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import ceil_div, round_up

TILE = 64
STATS_BYTES = 768  # the structure of kernels/attention/tiles.cuh
ROTATE_HEADS = 4  # for each thread of rotate
CARRY_TOKENS = 8  # for each block of the kernels of carry.cuh
SPAN_PAGES = 8  # as in attention.cuh
MERGE_THREADS = 64  # in a block of attention_step


class Attention(CudaRuntime):
    def rotate(self, x: Tensor, rotary: Rotary, batch: Batch, direction: int = 1) -> None:
        vector = vector_width(vector_width(8, rotary.head_dim, x), rotary.pairs)
        threads = x.shape[0] * ceil_div(rotary.heads, ROTATE_HEADS) * rotary.pairs // vector
        rates = self.constant((np.array(rotary.frequencies) / (2 * np.pi) % 1 * 2.0**64).astype(np.uint64))
        arguments = x, rates, batch.positions, x.shape[0], batch.length, direction
        sizes = {"HEADS": rotary.heads, "HEAD_DIM": rotary.head_dim, "PAIRS": rotary.pairs, "SHARE": ROTATE_HEADS}
        self.launch("attention/rotate", ceil_div(threads, 256), *arguments, **sizes, VEC=vector)

    def attention(self, shape: AttentionShape, qkv: Tensor, batch: Batch, cache: Carry) -> tuple[Tensor, Any]:
        q, kv = split(qkv, shape.channels, shape.kv_width)
        y, capacity = self.empty(q.shape, self.dtype), shape.capacity(cache.initial)
        earlier, room = None, round_up(capacity, TILE)
        if capacity:
            earlier = self.empty((batch.sequences * room, shape.kv_width), self.dtype)
            sizes = batch.sequences, capacity, room
            self._each_carried("carry_read", shape, batch, room, [earlier, cache.initial], *sizes)
        tiles = batch.sequences * shape.heads * ceil_div(batch.length, TILE)
        stats = self.empty((tiles * STATS_BYTES,), np.uint8) if batch.backward else None
        inputs = q, kv, earlier, batch.positions, batch.length, capacity, shape.scale
        constants = self._tile_constants(shape, qkv) | _row_constants(qkv, earlier)
        self.launch("attention/attention", tiles, y, stats, *inputs, **constants)
        if tokens := shape.capacity(cache.final):
            sizes = batch.sequences, batch.length, tokens
            self._each_carried("carry_write", shape, batch, tokens, [cache.final, cache.initial, kv], *sizes)
        return y, (y, stats, earlier, qkv, inputs)

    def attention_backward(self, dy: Tensor, shape: AttentionShape, saved: Any, batch: Batch, d_cache: Carry) -> Tensor:
        y, stats, earlier, qkv, inputs = saved
        d_qkv = self.empty(qkv.shape, self.dtype)
        dq, d_kv = split(d_qkv, shape.channels, shape.kv_width)
        d_earlier = self.empty(earlier.shape, self.dtype) if earlier and d_cache.initial else None
        room, tiles = d_earlier.shape[0] // batch.sequences if d_earlier else 0, ceil_div(batch.length, TILE)
        constants = self._tile_constants(shape, qkv, dy) | _row_constants(qkv, earlier)

        blocks = batch.sequences * shape.heads * tiles
        self.launch("attention/attention_backward_queries", blocks, dq, stats, dy, y, *inputs, **constants)
        blocks = batch.sequences * shape.key_heads * (room // TILE + tiles)
        arguments = d_kv, d_earlier, stats, dy, *inputs
        self.launch("attention/attention_backward_kv", blocks, *arguments, **constants, DY_STRIDE=dy.stride)
        if tokens := shape.capacity(d_cache.initial or d_cache.final):
            tensors = [d_kv, d_cache.initial, d_cache.final, d_earlier]
            self._each_carried(
                "carry_backward", shape, batch, tokens, tensors, batch.sequences, batch.length, tokens, room
            )
        return d_qkv

    def paged_attention(self, shape: AttentionShape, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        q, kv = split(qkv, shape.channels, shape.kv_width)
        y, constants = self.empty(q.shape, self.dtype), self._tile_constants(shape, qkv, pages)
        table, positions = batch.page_table, batch.positions
        if batch.mode == "decode":
            spans = ceil_div(table.shape[1], SPAN_PAGES)
            sums = self.empty((batch.sequences * shape.heads * spans * (2 + shape.head_dim),), self.wide)
            blocks = batch.sequences * spans * shape.key_heads * ceil_div(shape.group, TILE)
            arguments: tuple[Argument, ...] = sums, pages, q, kv, table, positions, spans, shape.scale
            self.launch("attention/attention_step_spans", blocks, *arguments, **constants)
            blocks = ceil_div(y.size, MERGE_THREADS)
            self.launch("attention/attention_step", blocks, y, sums, positions, spans, batch.sequences, **_sizes(shape))
            return y

        where = table.reshape(table.size), positions.reshape(positions.size), batch.length, table.shape[1]
        self.elementwise("attention/kv_append", kv.shape, pages, kv, *where, most=8, **_sizes(shape))
        blocks = batch.sequences * shape.heads * ceil_div(batch.length, TILE)
        arguments = y, q, pages, table, positions, batch.length, shape.scale
        self.launch("attention/attention_prefill", blocks, *arguments, **constants)
        return y

    def _each_carried(
        self,
        name: str,
        shape: AttentionShape,
        batch: Batch,
        tokens: int,
        tensors: list[Tensor | None],
        *sizes: Argument,
    ) -> None:
        """For a kernel of carry.cuh, over so many tokens of each sequence."""
        blocks, vector = ceil_div(batch.sequences * tokens, CARRY_TOKENS), vector_width(4, shape.kv_width, *tensors)
        self.launch(f"attention/{name}", blocks, *tensors, batch.positions, *sizes, **_sizes(shape), VEC=vector)

    def _tile_constants(self, shape: AttentionShape, *tensors: Tensor) -> dict[str, Constant]:
        # Shared memory must hold one head of two tiles of tokens, and their stats.
        widest = (self.device.target.shared_limit - 1024) // (2 * TILE * TILE * self.dtype.itemsize) * TILE
        if shape.head_dim > widest:
            raise MambaError(
                f"this GPU takes attention heads up to {widest} wide in {self.dtype}, not {shape.head_dim}"
            )
        return {**_sizes(shape), "ALIGNED": shape.head_dim % 8 == 0 and all(tensor.aligned() for tensor in tensors)}


def _row_constants(qkv: Tensor, earlier: Tensor | None) -> dict[str, Constant]:
    return {"QKV_STRIDE": qkv.stride, "CARRIED": bool(earlier)}


def _sizes(shape: AttentionShape) -> dict[str, Constant]:
    return {"HEADS": shape.heads, "KEY_HEADS": shape.key_heads, "HEAD_DIM": shape.head_dim}
