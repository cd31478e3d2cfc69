"""The Dragon's memories: each makes the readers and keys of one scan."""

import numpy as np
from numpy.typing import DTypeLike

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.launch.eager import Eager
from mamba_rt.backends.cuda.launch.extras.rho_scan import RhoScan
from mamba_rt.backends.cuda.launch.reductions import Reductions
from mamba_rt.backends.cuda.tensor import Tensor, vector_width
from mamba_rt.backends.interface.extras.rho import Inputs, RhoAttention, Rwkv8
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter
from mamba_rt.utils.sizes import ceil_div

TURN_HEADS = 4  # for each thread of rho_turn
NORM_THREADS, READER_WARPS = 64, 8  # in a block of rwkv8's kernels


class Rho(Eager, Reductions):
    def rho_attention(
        self, memory: RhoAttention, q: Tensor, v: Tensor, batch: Batch, rho: Carry
    ) -> tuple[Tensor, Inputs]:
        saved = Inputs(q, v, self._rho_kept(rho, batch))
        return self._rho_scan(memory, q, v, batch).forward(rho), saved

    def rho_attention_backward(
        self, dy: Tensor, memory: RhoAttention, saved: Inputs, batch: Batch, d_rho: Carry
    ) -> tuple[Tensor, Tensor]:
        _, d_keys, dv = self._rho_scan(memory, saved.q, saved.v, batch).backward(dy, saved.rho, d_rho)
        return self._rho_turn(memory, saved.q, batch, d_keys) if memory.rotation else d_keys, dv

    def rwkv8(self, memory: Rwkv8, q: Tensor, v: Tensor, batch: Batch, rho: Carry, n: Carry) -> tuple[Tensor, Inputs]:
        saved = Inputs(q, v, self._rho_kept(rho, batch), self._rho_kept(n, batch))
        return self._rho_cast(self._rwkv8_scan(memory, q, v, batch, n)[0].forward(rho), q.dtype), saved

    def rwkv8_backward(
        self, dy: Tensor, memory: Rwkv8, saved: Inputs, batch: Batch, d_rho: Carry, d_n: Carry
    ) -> tuple[Tensor, Tensor]:
        scan, norms = self._rwkv8_scan(memory, saved.q, saved.v, batch, Carry(saved.n))
        dr, dk, dv = scan.backward(self._rho_cast(dy, scan.dtype), saved.rho, d_rho)
        self._rwkv8_readers("rwkv8_readers_backward", memory, scan.k, norms, dr, dk)

        dq, d_decay = self.empty(dk.shape, dy.dtype), self.empty((batch.sequences, dk.shape[1]), self.wide)
        arguments = dq, d_decay, d_n.initial, d_n.final, dk, dr, norms
        self._rwkv8_norms("rwkv8_norms_backward", memory, batch, dq.dtype, *arguments)
        self.add_rows(memory.raw_decay.grad, d_decay)
        return dq, self._rho_cast(dv, dy.dtype)

    def _rho_scan(self, memory: RhoAttention, q: Tensor, v: Tensor, batch: Batch) -> RhoScan:
        decay, keys = memory.decay, self._rho_turn(memory, q, batch) if memory.rotation else q
        if not isinstance(decay, Parameter):
            decay = Parameter(decay and self.constant(np.array(decay, np.float32)))
        return RhoScan(self, batch, memory.heads, decay, None, keys, v, memory.width)

    def _rho_turn(self, memory: RhoAttention, q: Tensor, batch: Batch, d_keys: Tensor | None = None) -> Tensor:
        """The keys, or given their gradient that of q."""
        (tokens, _), pairs = q.shape, memory.rows // 2
        out = self.empty(q.shape if d_keys else (tokens, memory.heads * memory.rows), q.dtype)
        rates = self.constant((memory.frequencies / (2 * np.pi) * 2.0**64).astype(np.uint64))
        vector, share = vector_width(16 // q.dtype.itemsize, pairs, q), min(TURN_HEADS, memory.heads)
        blocks = ceil_div(tokens * ceil_div(memory.heads, share) * pairs // vector, 256)
        arguments = out, q, d_keys, rates, batch.positions.reshape(tokens), memory.start, tokens, batch.length
        sizes = {"VEC": vector, "HEADS": memory.heads, "PAIRS": pairs, "SHARE": share}
        self.launch(
            "extras/rho/rho_turn", blocks, *arguments, **sizes, POPE=memory.rotation == "pope", BACKWARD=bool(d_keys)
        )
        return out

    def _rwkv8_scan(self, memory: Rwkv8, q: Tensor, v: Tensor, batch: Batch, n: Carry) -> tuple[RhoScan, Tensor]:
        """With n as each token finds it. A reader may be as large as 1 / eps, so f16 is done in f32."""
        q, v = (self._rho_cast(each, self.wide if each.dtype == np.float16 else each.dtype) for each in (q, v))
        norms, r = self.empty(q.shape, self.wide), self.empty(q.shape, q.dtype)
        self._rwkv8_norms("rwkv8_norms", memory, batch, q.dtype, norms, n.final, n.initial, q, batch.slots)
        self._rwkv8_readers("rwkv8_readers", memory, q, norms, r)
        return RhoScan(self, batch, memory.heads, memory.raw_decay, r, q, v, memory.width), norms

    def _rwkv8_norms(self, name: str, memory: Rwkv8, batch: Batch, dtype: np.dtype, *tensors: Tensor | None) -> None:
        columns, positions = memory.heads * memory.latent, batch.positions.reshape(batch.positions.size)
        arguments = *tensors, memory.raw_decay.value, positions, batch.sequences, batch.length
        self.launch(
            f"extras/rho/{name}",
            ceil_div(batch.sequences * columns, NORM_THREADS),
            *arguments,
            T=dtype,
            COLUMNS=columns,
        )

    def _rwkv8_readers(self, name: str, memory: Rwkv8, q: Tensor, norms: Tensor, *results: Tensor) -> None:
        constants: dict[str, Constant] = {"T": q.dtype, "HEADS": memory.heads, "ROWS": memory.latent}
        blocks = ceil_div(q.shape[0] * memory.heads, READER_WARPS)
        self.launch(f"extras/rho/{name}", blocks, *results, q, norms, q.shape[0], **constants)

    def _rho_kept(self, state: Carry, batch: Batch) -> Tensor | None:
        """The initial state, safe from the forward pass if a backward one will want it."""
        return self.copied(state.initial) if batch.backward and state.in_place else state.initial

    def _rho_cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        return x if x.dtype == dtype else self.copied(x, dtype)
