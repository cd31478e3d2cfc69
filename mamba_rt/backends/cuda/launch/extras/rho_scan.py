"""Launches for the scan of kernels/extras/rho/rho.cuh."""

from dataclasses import dataclass

import numpy as np

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.device import Argument
from mamba_rt.backends.cuda.launch.reductions import Reductions
from mamba_rt.backends.cuda.tensor import Tensor, vector_width
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter
from mamba_rt.utils.sizes import ceil_div

TILE = 64
ACROSS_BYTES = 272  # the structure of rho.cuh
STEP_LANES = 8  # threads along a row of the state in rho_step


@dataclass
class RhoScan:
    """One pass, in the type of its inputs. `r` is None where it is k: that is rho attention, with a decay per head."""

    ops: Reductions
    batch: Batch
    heads: int
    decay: Parameter
    r: Tensor | None
    k: Tensor
    v: Tensor
    width: int

    def __post_init__(self) -> None:
        self.rows, self.dtype = self.k.shape[1] // self.heads, self.k.dtype
        self.tiles, self.strips = ceil_div(self.rows, TILE), ceil_div(self.width, TILE)
        self.chunks = self.batch.sequences * ceil_div(self.batch.length, TILE)
        self.positions = self.batch.positions.reshape(self.batch.positions.size)
        self.value_step = 0 if self.v.shape[1] == self.width else self.width
        self.constants: dict[str, Constant] = {"T": self.dtype, "BY_ROW": self.r is not None}
        self.constants |= {"HEADS": self.heads, "ROWS": self.rows, "WIDTH": self.width}

    def forward(self, state: Carry) -> Tensor:
        y = self.ops.empty((self.k.shape[0], self.heads * self.width), self.dtype)
        if self.batch.mode == "decode":
            self._step(y, state)
            return y
        self._scores(None)
        states, _ = self._walk(state, None, Carry())
        self._read(y, self.reads, states, self.v, self.value_step)
        return y

    def backward(self, dy: Tensor, initial: Tensor | None, d_state: Carry) -> tuple[Tensor, Tensor, Tensor]:
        """dr, dk and dv. Where r is k, the first two are one tensor with their sum, and otherwise they are wide."""
        self._scores(dy)
        states, d_states = self._walk(Carry(initial), dy, d_state)
        dv = self.ops.empty(self.v.shape, self.dtype)
        self._read(dv, self.writes, d_states, dy, self.width)

        dk = self.ops.empty(self.k.shape, self.ops.wide if self.r else self.dtype)
        dr = self.ops.empty(dk.shape, dk.dtype) if self.r else dk
        grad, parts = self.decay.grad, self.chunks * (1 if self.r else self.tiles)
        d_decay = grad and self.ops.empty((parts, grad.size), self.ops.wide)
        arguments = dr, dk, d_decay, dy, self.r, self.k, self.v, states, d_states, self.decay.value
        blocks = self.chunks * self.heads * self.tiles
        self._launch("rho_scores_backward", blocks, arguments, self.value_step, Out=dk.dtype, LEARNED=bool(grad))
        if d_decay:
            self.ops.add_rows(grad, d_decay)
        return dr, dk, dv

    def _scores(self, dy: Tensor | None) -> None:
        inputs = [each for each in (self.r, self.k, self.v, dy) if each]
        self.constants["ALIGNED"] = all(each.aligned() for each in inputs) and self.rows % 8 == self.width % 8 == 0
        self.scores, self.reads, self.writes = self._tiles(1), self._tiles(self.tiles), self._tiles(self.tiles)
        self.across = self.ops.empty((self.chunks * self.heads * self.tiles * ACROSS_BYTES,), np.uint8)
        arguments = self.scores, self.reads, self.writes, self.across, self.r, self.k, self.decay.value
        self._launch("rho_scores", self.chunks * self.heads, arguments, int(dy is not None))

    def _walk(self, state: Carry, dy: Tensor | None, d_state: Carry) -> tuple[Tensor, Tensor | None]:
        """The state that enters each chunk and, given dy, the gradient of the one that leaves it."""
        states, d_states = self._tiles(self.tiles * self.strips), dy and self._tiles(self.tiles * self.strips)
        forth = states, state.final, state.initial, self.writes, self.v
        back = d_states, d_state.initial, d_state.final, dy and self.reads, dy
        walks = self.batch.sequences * self.heads * self.tiles * self.strips
        blocks = walks * (2 if dy else 1)
        self._launch("rho_walk", blocks, (*forth, *back, self.across, self.batch.slots), self.value_step, walks)
        return states, d_states

    def _read(self, out: Tensor, readers: Tensor, states: Tensor | None, values: Tensor, value_step: int) -> None:
        heads, arguments = out.shape[1] // self.width, (out, readers, states, self.scores, values)
        self._launch("rho_read", self.chunks * heads * self.strips, arguments, value_step, self.heads // heads)

    def _step(self, y: Tensor, state: Carry) -> None:
        vector = vector_width(4, self.width, state.initial, state.final)
        blocks = self.batch.sequences * self.heads * ceil_div(self.width, STEP_LANES * vector)
        arguments: tuple[Argument, ...] = (
            y,
            state.final,
            state.initial,
            self.r or self.k,
            self.k,
            self.v,
            self.decay.value,
        )
        arguments += self.positions, self.batch.slots, self.value_step
        self.ops.launch("extras/rho/rho_step", blocks, *arguments, **self.constants, VEC=vector)

    def _tiles(self, count: int) -> Tensor:
        """So many whole tiles for each chunk and head."""
        return self.ops.empty((self.chunks * self.heads * count * TILE * TILE,), self.dtype)

    def _launch(self, name: str, blocks: int, tensors: tuple[Argument, ...], *numbers: int, **more: Constant) -> None:
        arguments = *tensors, self.positions, self.batch.length, *numbers
        self.ops.launch(f"extras/rho/{name}", blocks, *arguments, **self.constants, **more)
