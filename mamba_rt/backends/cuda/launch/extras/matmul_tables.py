"""Launches the product_ kernels. A batch is a problem, a group is a table of problems, and a launch takes a table.

The kernels read operands in aligned rows, and bytes only along K. Any other operand is first copied into that form.
"""

import functools
import struct
import typing
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.device import Struct
from mamba_rt.backends.cuda.launch.eager import Eager, Strided
from mamba_rt.backends.cuda.launch.extras.slots import in_aligned_rows, pointers, swapped, tensor_map, with_axes
from mamba_rt.backends.cuda.launch.gemm import HOPPER_SHAPES, PORTABLE_SHAPES, SHORT_K, Tiling
from mamba_rt.backends.cuda.tensor import Buffer, Tensor
from mamba_rt.backends.interface.eager import accum_dtype
from mamba_rt.backends.interface.extras.matmul import FP8, PER_BYTE, UNPACKED, Activation, MatmulOptions, Packing
from mamba_rt.backends.interface.runtime import DTYPES
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import ceil_div, round_up

ACTIVATIONS = None, *typing.get_args(Activation)  # in the order of activations.cuh
TABLE_SIZES = 1, 8, 64  # a kernel's parameters hold 32 KB
PROBLEM_BYTES, OPERANDS_BYTES, MAPS_BYTES = 88, 48, 384
QUAD = 4
SHORT_SHAPES: tuple[tuple[int, ...], ...] = (2, 2, 2), *HOPPER_SHAPES[-3:]  # whose boxes hold two jobs' results


class Problem(NamedTuple):
    """Batches, and their sizes in values. As given, a is (slots, M, K) and b is (slots, N, K), less any packing."""

    a: Strided
    b: Strided
    out: Strided
    c: Strided | None
    bias: Tensor | None
    m: int
    n: int
    k: int

    def blocks(self, tiling: Tiling) -> int:
        return self.out.shape[0] * tiling.blocks(self.m, self.n)


class MatmulTables(Eager):
    def launch_problems(self, problems: list[Problem], options: MatmulOptions) -> None:
        given, hopper = problems[0].a.dtype, self.device.target.hopper
        dtype = (
            UNPACKED[options.packing] if options.packing else DTYPES["f16"] if given in FP8 and not hopper else given
        )
        hopper = hopper and dtype.itemsize <= 2
        problems.sort(key=lambda each: -each.k)  # the longest jobs start first
        a_k_in_row, lefts = self._arranged([(each.a, each.k) for each in problems], dtype, options, flipped=1)
        b_k_in_row, rights = self._arranged([(each.b, each.k) for each in problems], dtype, options, flipped=0)
        lengths = [each.k // 4 if options.packing == "binary" else each.k for each in problems]
        problems = [p._replace(a=a, b=b, k=k) for p, a, b, k in zip(problems, lefts, rights, lengths, strict=True)]

        real, out = accum_dtype(dtype), dtype if options.nibbles else options.dtype
        endings = [each for problem in problems for each in (problem.out, problem.c) if each]
        added = next((each.c.dtype for each in problems if each.c and not options.nibbles), out)
        whole = all(in_aligned_rows(each, 16 // each.dtype.itemsize) for each in endings) and not options.nibbles
        constants: dict[str, Constant] = {"T": dtype, "Real": real, "Out": out, "Added": added}
        constants["Bias"] = next((each.bias.dtype for each in problems if each.bias), real)
        constants |= {"ACTIVATION": ACTIVATIONS.index(options.activation), "NIBBLES": options.nibbles, "WHOLE": whole}
        constants |= {"A_K_IN_ROW": a_k_in_row, "B_K_IN_ROW": b_k_in_row, "BITS": options.packing == "binary"}
        scales = np.array([options.alpha, options.beta], real).tobytes()

        for first in range(0, len(problems), TABLE_SIZES[-1]):
            some = problems[first : first + TABLE_SIZES[-1]]
            constants["PROBLEMS"] = room = next(size for size in TABLE_SIZES if size >= len(some))
            if hopper:
                self._matmul_wgmma(some, room, scales, constants)
            elif dtype.itemsize >= 4 and not options.tf32:
                table, jobs = _table(some, room, Tiling(2, 2))
                self.launch("gemm/matmul/matmul_exact", jobs, _operands(some, room), table, scales, **constants)
            else:
                self._matmul_tiled(some, room, scales, constants | {"TF32": options.tf32})

    def _matmul_wgmma(self, problems: list[Problem], room: int, scales: bytes, constants: dict[str, Constant]) -> None:
        size, whole, multiprocessors = problems[0].a.dtype.itemsize, constants["WHOLE"], self.device.multiprocessors
        shapes = SHORT_SHAPES if problems[0].k <= SHORT_K else HOPPER_SHAPES
        shapes = tuple(shape for shape in shapes if size == 2 or shape[1] % 2 == 0)
        tiling = _fastest(problems, shapes, multiprocessors, 1)
        table, jobs = _table(problems, room, tiling)
        triples = [(tensor_map(p.a), tensor_map(p.b), tensor_map(p.out, 16) if whole else bytes(128)) for p in problems]
        maps = Struct(tuple(map(Struct, triples)), room * MAPS_BYTES)
        blocks = min(jobs, multiprocessors // tiling.cluster) * tiling.cluster
        shape = {"ROW_TILES": tiling.rows, "COL_TILES": tiling.cols, "CLUSTER": tiling.cluster}
        shape["BOXES"] = tiling.boxes(problems[0].k)
        self.launch("gemm/matmul/matmul_wgmma", blocks, maps, table, scales, jobs, **constants, **shape)

    def _matmul_tiled(self, problems: list[Problem], room: int, scales: bytes, constants: dict[str, Constant]) -> None:
        dtype, tiling = constants["T"], _fastest(problems, PORTABLE_SHAPES, 2 * self.device.multiprocessors, 8)
        (table, jobs), unit = _table(problems, room, tiling), 2 if problems[0].a.dtype.itemsize == 1 else 1
        constants |= {"T": DTYPES["f16"] if unit == 2 else dtype, "In": dtype, "ALIGNED": True}
        constants |= {"ROW_TILES": tiling.rows, "COL_TILES": tiling.cols}
        self.launch("gemm/matmul/matmul_tiled", jobs, _operands(problems, room, unit), table, scales, **constants)

    def _arranged(
        self, operands: list[tuple[Strided, int]], dtype: np.dtype, options: MatmulOptions, flipped: int
    ) -> tuple[bool, list[Strided]]:
        """Whether K runs along the rows, as it does in most of these (slots, M or N, K), and each stored so."""
        across = sum(each.strides[1] == 1 and each.strides[2] != 1 for each, _ in operands)
        k_in_row = operands[0][0].dtype.itemsize == 1 or 2 * across <= len(operands)

        @functools.cache  # batches that were cut from one array may share an operand
        def arranged(batch: Strided, _: Buffer, k: int) -> Strided:
            if batch.dtype == dtype and not options.packing and in_aligned_rows(batch, QUAD):
                return batch
            return self._matmul_operand(batch, dtype, options.packing, k, flipped)

        return k_in_row, [arranged(each if k_in_row else swapped(each), each.buffer, k) for each, k in operands]

    def _matmul_operand(
        self, batch: Strided, dtype: np.dtype, packing: Packing | None, k: int, flipped: int
    ) -> Strided:
        """A copy in `dtype`, unpacked. Binary values take a byte for every four, as the kernel explains."""
        (slots, rows, cols), per_byte = batch.shape, PER_BYTE[packing]
        across_rows = bool(packing) and cols == k
        if packing:
            rows, cols = rows * per_byte if across_rows else rows, k // 4 if packing == "binary" else k
        stride = round_up(cols * dtype.itemsize, 128 if cols > 512 else 32) // dtype.itemsize
        out = self.unpadded((slots * rows, stride), dtype)
        source = dtype if packing else batch.dtype
        types = {"T": dtype, "In": source} if source != dtype or packing else dict.fromkeys(("T", "In"), _bits(dtype))
        form = {"PER_BYTE": per_byte, "ACROSS_ROWS": across_rows, "FLIPPED": flipped if packing == "binary" else 0}
        blocks = ceil_div(slots * rows * ceil_div(cols * dtype.itemsize, 32), 256)
        strides, down = struct.pack("3q", *batch.strides), int(0 < abs(batch.strides[1]) < abs(batch.strides[2]))
        arguments = out, batch.tensor((1,)), strides, slots, rows, cols, down
        self.launch("gemm/matmul/matmul_operand", blocks, *arguments, **types, **form)
        return with_axes(Strided((slots, rows, cols), (rows * stride, stride, 1), dtype, 0, out.buffer), 3)


def _bits(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def _fastest(problems: list[Problem], shapes: Sequence[tuple[int, ...]], at_a_time: int, slowness: int) -> Tiling:
    """A step along K takes 128 values of one byte in the time of 64 larger ones."""

    def cycles(tiling: Tiling) -> float:
        jobs = [tiling.job_cycles(ceil_div(p.k, 2) if p.a.dtype.itemsize == 1 else p.k, slowness) for p in problems]
        blocks = [each.blocks(tiling) for each in problems]
        return max(*jobs, ceil_div(sum(blocks), at_a_time) * np.average(jobs, weights=blocks))

    return min((Tiling(*shape) for shape in shapes), key=cycles)


def _table(problems: list[Problem], room: int, tiling: Tiling) -> tuple[Struct, int]:
    """problem.cuh's Table<Problem>, and the number of its jobs."""
    entries, jobs = [], 0
    for each in problems:
        jobs += each.blocks(tiling) // tiling.cluster
        if max(jobs, each.m, each.n, each.k) > 2**30:
            raise MambaError("this product is too large: M, N, K and the number of its tiles must not exceed 2**30")
        steps = (int(operand.shape[0] > 1) for operand in (each.a, each.b))
        entries.append(Struct((pointers(each.out), pointers(each.c), each.bias, each.m, each.n, each.k, *steps, jobs)))
    return Struct(tuple(entries), room * PROBLEM_BYTES), jobs


def _operands(problems: list[Problem], room: int, unit: int = 1) -> Struct:
    return Struct(tuple(pointers(each, unit) for p in problems for each in (p.a, p.b)), room * OPERANDS_BYTES)
