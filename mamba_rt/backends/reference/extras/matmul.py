"""Matrix products of every type. Whole numbers are multiplied in f64, which holds their sums exactly."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from mamba_rt.backends.interface.eager import accum_dtype
from mamba_rt.backends.interface.extras.matmul import (
    FP8,
    I8,
    I32,
    PER_BYTE,
    U8,
    UNPACKED,
    Matmul,
    MatmulOptions,
    Storage,
)
from mamba_rt.backends.reference.eager import Eager
from mamba_rt.backends.reference.maths import silu, silu_slope

NIBBLE_RANGE = {"int4": (-8, 7), "uint4": (0, 15)}


def _normal_share(z: np.ndarray) -> np.ndarray:
    arguments = (z.astype(np.float64) / -math.sqrt(2)).ravel().tolist()
    return np.fromiter(map(math.erfc, arguments), z.dtype, z.size).reshape(z.shape) / 2


ACTIVATIONS: dict[Any, Any] = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "gelu": lambda z: z * _normal_share(z),
    "silu": silu,
}
SLOPES: dict[Any, Any] = {
    "relu": lambda z: z > 0,
    "gelu": lambda z: _normal_share(z) + z * np.exp(z * z / -2) / math.sqrt(2 * math.pi),
    "silu": silu_slope,
}


class Matmuls(Eager):
    def matmuls(self, group: Sequence[Matmul], options: MatmulOptions) -> list[np.ndarray]:
        results = []
        for product in group:
            result = _sums(product, options)
            if options.dtype != I32:
                result = _rounded(ACTIVATIONS[options.activation](_shifted(result, product, options)), options)
            if product.out is None:
                results.append(result)
            else:
                product.out[...] = result
        return results

    def matmuls_backward(
        self, d_outs: Sequence[np.ndarray], group: Sequence[Matmul], options: MatmulOptions
    ) -> list[np.ndarray]:
        gradients = []
        for d_out, product in zip(d_outs, group, strict=True):
            a, b, dz = product.a, product.b, d_out.astype(self.dtype)
            if options.activation:
                dz *= SLOPES[options.activation](_shifted(_sums(product, options), product, options))
            for like, pair in (a, Matmul(dz, b.mT)), (b, Matmul(a.mT, dz)):
                gradients.append(options.alpha * _summed_to(like.shape, _sums(pair, options)))
            gradients += [] if product.c is None else [options.beta * dz]
            gradients += [] if product.bias is None else [_summed_to(product.bias.shape, dz)]
        return gradients

    def pack_values(self, values: np.ndarray, packing: Storage) -> np.ndarray:
        return _packed(values, packing)

    def unpack_values(self, packed: np.ndarray, packing: Storage) -> np.ndarray:
        return _unpacked(packed, packing)

    def footprint(self, array: np.ndarray) -> tuple[int, tuple[int, ...]]:
        return array.ctypes.data, array.strides

    def placeholder(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        bits = np.empty(1, f"u{dtype.itemsize}")
        return np.lib.stride_tricks.as_strided(bits, shape, [each * dtype.itemsize for each in strides]).view(dtype)


def _sums(product: Matmul, options: MatmulOptions) -> np.ndarray:
    a, b = product.a, product.b
    if packing := options.packing:
        a, b = _unpacked(a, packing), _unpacked(b, packing) if product.packed_along_n else _unpacked(b.mT, packing).mT
    if a.dtype.kind not in "iu":
        a, b = (each.astype(accum_dtype(each.dtype), copy=False) for each in (a, b))
        return _tf32(a) @ _tf32(b) if options.tf32 else a @ b
    a, b = a.astype(np.float64), b.astype(np.float64)
    sums = a @ (1 - b) + (1 - a) @ b if packing == "binary" else a @ b
    return sums.clip(-(2**31), 2**31 - 1).astype(I32)


def _tf32(x: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(x), x, (x.view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32))


def _shifted(sums: np.ndarray, product: Matmul, options: MatmulOptions) -> np.ndarray:
    """alpha sums + beta c + bias."""
    z = options.alpha * sums.astype(np.float32 if sums.dtype == I32 else sums.dtype, copy=False)
    if product.c is not None and options.beta:
        c = _unpacked(product.c, options.packing) if options.packing and options.nibbles else product.c
        z += options.beta * c.astype(z.dtype)
    if product.bias is not None:
        z += product.bias.astype(z.dtype)
    return z


def _rounded(z: np.ndarray, options: MatmulOptions) -> np.ndarray:
    if options.dtype in FP8:
        largest = float(ml_dtypes.finfo(options.dtype).max)
        return z.clip(-largest, largest).astype(options.dtype)
    if options.dtype.kind not in "iu":
        return z.astype(options.dtype, copy=False)
    limits = np.iinfo(UNPACKED[options.packing] if options.packing else options.dtype)
    whole = np.rint(np.fmin(np.fmax(z, limits.min), limits.max)).astype(limits.dtype)
    return _packed(whole, options.packing) if options.packing else whole


def _summed_to(shape: tuple[int, ...], x: np.ndarray) -> np.ndarray:
    """The reverse of broadcasting."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)


def _packed(values: np.ndarray, packing: Storage) -> np.ndarray:
    if packing == "binary":
        return np.packbits(values > 0, axis=-1, bitorder="little")
    if packing == "ternary":
        fields = np.stack([values == 0, values > 0], axis=-1).reshape(*values.shape[:-1], -1)
        return np.packbits(fields, axis=-1, bitorder="little")
    codes = values.astype(np.int16).clip(*NIBBLE_RANGE[packing]) & 15
    return (codes[..., ::2] | codes[..., 1::2] << 4).astype(U8)


def _unpacked(packed: np.ndarray, packing: Storage) -> np.ndarray:
    if packing == "binary":
        return np.unpackbits(packed, axis=-1, bitorder="little")
    if packing == "ternary":
        fields = packed[..., None] >> np.arange(0, 8, 2, dtype=U8) & 3
        return np.array([-1, 0, 1, 0], I8)[fields].reshape(*packed.shape[:-1], -1)
    nibbles = np.stack([packed << 4, packed], axis=-1).view(UNPACKED[packing]) >> 4
    return nibbles.reshape(*packed.shape[:-1], packed.shape[-1] * PER_BYTE[packing])
