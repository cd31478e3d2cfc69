"""The recurrence under Mamba-2 and Mamba-3, which kernels/cpu/ssd.h defines."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from mamba_rt.backends.cpu.runtime import CompiledRuntime
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter, Tensor
from mamba_rt.utils.sizes import ceil_div

STEPS = 64  # as in ssd.h


class Recurrence(NamedTuple):
    batch: Batch
    heads: int
    head_dim: int
    groups: int
    state: int
    rank: int
    v: Tensor
    k: Tensor
    q: Tensor
    decay: Tensor
    weight: Tensor
    skip: Parameter | None

    @property
    def state_size(self) -> int:
        return self.heads * self.head_dim * self.state


class Gradients(NamedTuple):
    """Those of k and q are each head's own, and the others have a column for each head."""

    k: Tensor
    q: Tensor
    log_decay: Tensor
    weight: Tensor
    skip: Tensor


class Ssd(CompiledRuntime):
    def _if_marked(self, batch: Batch, marks: Tensor, function: Callable[[], None]) -> None:
        """Calls the function, also in a replay, if a sequence's `marks` (slots, runs, width) are not all zeros."""

        @ctypes.CFUNCTYPE(None)
        def callback() -> None:
            recording, self._recording = self._recording, None
            function()
            self._recording = recording

        _, runs, width = marks.shape
        step = marks.strides[1] // marks.itemsize
        self._launch("if_marked", 1, batch, batch.sequences, marks, runs, step, width, callback)

    def _recur(self, scan: Recurrence, state: Carry) -> tuple[Tensor, Any]:
        """y, and what the backward pass needs."""
        batch, y = scan.batch, self.empty(scan.v.shape)
        chunks = batch.sequences * ceil_div(batch.length, STEPS // scan.rank)
        checkpoints = self.empty((chunks, scan.state_size)) if batch.backward else None
        final = self._or_scratch(state.final, batch, scan.state_size)
        self._launch("ssd_scan", batch.sequences * scan.heads, *scan, checkpoints, y, state.initial, final)
        return y, (scan, checkpoints)

    def _recur_backward(self, dv: Tensor, dy: Tensor, saved: Any, d_state: Carry) -> Gradients:
        """Also fills `dv` and `d_state.initial`."""
        scan, checkpoints = saved
        by_key = (self.empty((len(dy), scan.heads * scan.rank * scan.state)) for _ in range(2))
        d = Gradients(*by_key, *(self.zeros((len(dy), scan.heads), self.wide) for _ in range(3)))
        d_initial = self._or_scratch(d_state.initial, scan.batch, scan.state_size)
        tasks = scan.batch.sequences * scan.heads
        self._launch("ssd_scan_backward", tasks, *scan, checkpoints, dv, *d, dy, d_initial, d_state.final)
        return d
