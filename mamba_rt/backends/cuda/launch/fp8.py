"""Launches for linear layers in fp8. wgmma reads fp8 only along K, so the backward products take transposed copies."""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import ml_dtypes
import numpy as np

from mamba_rt.backends.cuda.launch.gemm import HOPPER_SHAPES, Gemm, choose_tiling, roomy_tiling
from mamba_rt.backends.cuda.runtime import value_of
from mamba_rt.backends.cuda.tensor import Tensor, TensorMap
from mamba_rt.backends.interface.fp8 import BLOCK
from mamba_rt.backends.interface.runtime import Parameter
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import ceil_div, round_up

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
SHAPES = tuple(shape for shape in HOPPER_SHAPES if shape[1] % 2 == 0)


class Scaling(enum.IntEnum):
    """As in kernels/gemm/cast_fp8.cu."""

    ABSENT = 0
    BY_ROW = 1
    BY_TILE = 2


class Operand(NamedTuple):
    codes: Tensor
    scales: Tensor
    scaling: Scaling


class Fp8(Gemm):
    def fp8_matrix(self, shape: tuple[int, int]) -> tuple[Operand, Operand]:
        if not self.device.target.hopper or self.gemm_mode != "deterministic":
            raise MambaError("dtype 'fp8' needs a Hopper GPU, such as an H100, and gemm=deterministic")
        rows, cols = shape
        return _operand(self.zeros, rows, cols, Scaling.BY_TILE), _operand(self.zeros, cols, rows, Scaling.BY_TILE)

    def cast_fp8(self, matrix: tuple[Operand, Operand], weight: Tensor) -> None:
        self._cast(weight, *matrix)

    def fp8_linear(self, x: Tensor, matrix: tuple[Operand, Operand], bias: Parameter | None) -> Tensor:
        y = self.empty((x.shape[0], matrix[0].codes.shape[0]), self.dtype)
        self._multiply(y, self._by_row(x), matrix[0], value_of(bias))
        return y

    def fp8_linear_backward(
        self, dy: Tensor, x: Tensor, matrix: tuple[Operand, Operand], weight: Parameter, bias: Parameter | None
    ) -> Tensor:
        tokens, outputs = dy.shape
        left = _operand(self.empty, tokens, outputs, Scaling.BY_ROW)
        dy_turned = _operand(self.empty, outputs, tokens, Scaling.BY_ROW) if weight.grad else None
        self._cast(dy, left, dy_turned)
        if bias:
            self.add_rows(bias.grad, dy)
        dx = self.empty(x.shape, self.dtype)
        self._multiply(dx, left, matrix[1])
        if dy_turned:
            by_row, x_turned = self._by_row(x), _operand(self.empty, x.shape[1], tokens, Scaling.BY_TILE)
            self._cast(by_row.codes[:, : x.shape[1]], None, x_turned, by_row.scales)
            self.put_off(functools.partial(self._multiply, weight.grad, dy_turned, accumulate=True), x_turned)
        return dx

    def _by_row(self, x: Tensor) -> Operand:
        """A temporary is cast only once. The backward pass then needs its codes alone, which are half its size."""
        if not (x.buffer.temporary and x in self._cast_inputs):
            self._cast_inputs[x] = _operand(self.empty, x.shape[0], x.shape[1], Scaling.BY_ROW)
            self._cast(x, self._cast_inputs[x], None)
        return self._cast_inputs[x]

    @functools.cached_property
    def _cast_inputs(self) -> WeakKeyDictionary[Tensor, Operand]:
        return WeakKeyDictionary()

    def _cast(self, x: Tensor, straight: Operand | None, turned: Operand | None, scales: Tensor | None = None) -> None:
        """With `scales`, x holds codes."""
        assert x.aligned()
        first, second = (each or (None, None, Scaling.ABSENT) for each in (straight, turned))
        blocks = ceil_div(x.shape[0], BLOCK) * ceil_div(x.shape[1], BLOCK)
        arguments = *first[:2], *second[:2], x, scales, *x.shape
        self.launch("gemm/cast_fp8", blocks, *arguments, In=x.dtype, STRAIGHT=int(first[2]), TURNED=int(second[2]))
        self.declare(writes=[each for each in (*first[:2], *second[:2]) if each])

    def _multiply(
        self, out: Tensor, a: Operand, b: Operand, bias: Tensor | None = None, accumulate: bool = False
    ) -> None:
        (m, n), k = out.shape, a.codes.shape[1]
        # A step takes twice the values of a 16-bit one in the same time.
        roomy = roomy_tiling(m, n, k // 2, self.device.multiprocessors) if self.is_put_off else None
        tiling = roomy or choose_tiling(m, n, k // 2, True, accumulate, self.device.multiprocessors, SHAPES)
        blocks, constants = self.ring_shape(tiling, m, n, k // 2)
        constants |= {"T": E4M3, "Out": out.dtype, "A_K_IN_ROW": True, "B_K_IN_ROW": True}
        with self.slices_of(out, tiling) as (target, slice_rows):
            maps = TensorMap(target, rows=16), TensorMap(a.codes), TensorMap(b.codes)
            sizes = m, n, k, round_up(ceil_div(k, tiling.slices), BLOCK), slice_rows
            arguments = *maps, target, a.scales, b.scales, bias, *sizes
            self.launch("gemm/gemm_fp8", blocks, *arguments, **constants, ACCUMULATE=accumulate and tiling.slices == 1)


def _operand(new: Callable[..., Tensor], rows: int, k: int, scaling: Scaling) -> Operand:
    scales = ceil_div(k, BLOCK), rows if scaling is Scaling.BY_ROW else ceil_div(rows, BLOCK)
    return Operand(new((rows, round_up(k, BLOCK)), E4M3), new(scales, np.float32), scaling)
