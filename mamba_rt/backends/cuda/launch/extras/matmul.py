"""The operator library's products, their gradients, and packed values."""

import math
import typing
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mamba_rt.backends.cuda import dlpack
from mamba_rt.backends.cuda.array import GpuArray
from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.launch.eager import Strided
from mamba_rt.backends.cuda.launch.extras.matmul_tables import ACTIVATIONS, MatmulTables, Problem
from mamba_rt.backends.cuda.launch.extras.slots import batches, permuted, strided, swapped, with_axes
from mamba_rt.backends.cuda.pool import Lease
from mamba_rt.backends.cuda.tensor import Buffer, Tensor
from mamba_rt.backends.interface.eager import Stream, accum_dtype
from mamba_rt.backends.interface.extras.matmul import PER_BYTE, U8, UNPACKED, Matmul, MatmulOptions, Storage
from mamba_rt.utils.sizes import ceil_div

STRIPE = 64  # rows that a thread of matmul_epilogue_backward.cu sums


class Matmuls(MatmulTables):
    def matmuls(self, group: Sequence[Matmul], options: MatmulOptions) -> list[Tensor]:
        results, problems = [], []
        for product in group:
            shape, (a, b, c, bias, out) = product.result_shape(options), (each and strided(each) for each in product)
            if out is None:
                results.append(self.empty((math.prod(shape),), options.dtype))
                out = strided(results[-1], shape)
            if 0 in shape:
                continue
            c, bias = c if options.beta else None, self.vector(bias)
            if c and c.strides[-1] != 1 and shape[-1] > 1:
                c = strided(self._gather(c), shape)
            if bias and not bias.aligned():
                bias = self._gather(strided(bias))
            for left, right, target, added in batches([a, swapped(b), out, c or out], shape[:-2]):
                problems.append(Problem(left, right, target, c and added, bias, *product.sizes(options)))
        if problems:
            self.launch_problems(problems, options)
        return results

    def matmuls_backward(
        self, d_outs: Sequence[Strided], group: Sequence[Matmul], options: MatmulOptions
    ) -> list[Tensor]:
        dtype = group[0].a.dtype
        before = replace(options, dtype=accum_dtype(dtype), activation=None)
        zs: Sequence[Tensor | None] = self.matmuls(group, before) if options.activation else [None] * len(group)
        triples = zip(d_outs, zs, group, strict=True)
        dzs, others = zip(*(self._through_ending(d, z, each, options) for d, z, each in triples), strict=True)
        plain, pairs = MatmulOptions(dtype, options.alpha, tf32=options.tf32), list(zip(dzs, group, strict=True))
        d_as = self._contract([(each.a, dz, each.b) for dz, each in pairs], plain)
        d_bs = self._contract([(each.b, swapped(each.a), swapped(dz)) for dz, each in pairs], plain)
        return [each for d_a, d_b, rest in zip(d_as, d_bs, others, strict=True) for each in (d_a, d_b, *rest)]

    def pack_values(self, values: Tensor, packing: Storage) -> Tensor:
        rows, width = values.shape[0], values.shape[1] // PER_BYTE[packing]
        out, blocks = self.unpadded((rows, width), U8), ceil_div(rows * width, 256)
        types = {"T": U8 if values.dtype == bool else values.dtype, "Nibble": UNPACKED[packing]}
        self.launch("gemm/matmul/pack_values", blocks, out, values, rows, width, **types, PER_BYTE=PER_BYTE[packing])
        return out

    def unpack_values(self, packed: Tensor, packing: Storage) -> Tensor:
        (rows, width), per_byte, blocks = packed.shape, PER_BYTE[packing], ceil_div(packed.size, 256)
        out = self.unpadded((rows, width * per_byte), UNPACKED[packing])
        self.launch("gemm/matmul/unpack_values", blocks, out, packed, rows, width, T=out.dtype, PER_BYTE=per_byte)
        return out

    def footprint(self, array: dlpack.View) -> tuple[int, tuple[int, ...]]:
        return array.address, tuple(stride * array.dtype.itemsize for stride in array.strides)

    def placeholder(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        nowhere = Lease(Buffer(0, temporary=False), Stream(self._shared.stream))
        return GpuArray(self._shared, nowhere, shape, dtype, strides)

    def _through_ending(
        self, d_out: Strided, z: Tensor | None, product: Matmul, options: MatmulOptions
    ) -> tuple[Strided, list[Tensor]]:
        """The gradient before the activation, in the operands' type, and those of c and the bias."""
        dtype, real, shape = (
            product.a.dtype,
            accum_dtype(product.a.dtype),
            (math.prod(d_out.shape[:-1]), d_out.shape[-1]),
        )

        def dense(rows: int, dtype: np.dtype) -> Tensor:
            return self.unpadded((rows, shape[1]), dtype)

        def launch(dz: Tensor | None, d_c: Tensor | None, given: Tensor, z: Tensor | None) -> Tensor | None:
            stripes, beta = ceil_div(given.shape[0], STRIPE), np.array(options.beta, real).tobytes()
            sums = product.bias and dense(stripes, real)
            constants: dict[str, Constant] = {"T": dz.dtype if dz else given.dtype, "Out": given.dtype, "Real": real}
            constants |= {"ACTIVATION": ACTIVATIONS.index(z and options.activation), "STRIPE": STRIPE}
            arguments = dz, d_c, sums, given, z and z.reshape(*shape), beta, *given.shape
            self.launch(
                "gemm/matmul/matmul_epilogue_backward", ceil_div(stripes * shape[1], 256), *arguments, **constants
            )
            return sums

        dz = dense(shape[0], dtype) if z or d_out.dtype != dtype else None
        d_c, sums = product.c and dense(shape[0], d_out.dtype), None
        if 0 in shape:
            sums = product.bias and self.blank((1, shape[1]), real)
        elif dz or d_c or product.bias:
            sums = launch(dz, d_c, typing.cast(Tensor, self.matrix(d_out)), z)
        while sums and sums.shape[0] > 1:
            sums = launch(None, None, sums, None)
        return strided(dz, d_out.shape) if dz else d_out, [each for each in (d_c, sums) if each]

    def _contract(self, triples: list[tuple[Strided, Strided, Strided]], options: MatmulOptions) -> list[Tensor]:
        """For each (like, x, y): x y^T, summed over the leading axes along which `like` is broadcast."""
        results, group = [], []
        for like, x, y in triples:
            count = max(len(x.shape), len(y.shape))
            shape, x, y = with_axes(like, count).shape, with_axes(x, count), with_axes(y, count)
            summed = [axis for axis in range(count - 2) if shape[axis] == 1]
            if 0 in x.shape + y.shape:
                results.append(self.blank((math.prod(shape),), options.dtype))
                continue
            results.append(self.empty((math.prod(shape),), options.dtype))
            out = strided(results[-1], tuple(size for axis, size in enumerate(shape) if axis not in summed))
            group.append(Matmul(self._folded(x, summed), swapped(self._folded(y, summed)), out=out))
        self.matmuls(group, options)
        return results

    def _folded(self, array: Strided, axes: list[int]) -> Strided:
        """With these leading axes merged into the last."""
        kept = [axis for axis in range(len(array.shape) - 1) if axis not in axes]
        array = permuted(array, [*kept, *axes, -1])
        shape = (*array.shape[: len(kept)], math.prod(array.shape[len(kept) :]))
        (_, stride), *more = array.runs(slice(len(kept), None)) or [(1, 1)]
        if more:
            return strided(self._gather(array), shape)
        return replace(array, shape=shape, strides=(*array.strides[: len(kept)], stride))
