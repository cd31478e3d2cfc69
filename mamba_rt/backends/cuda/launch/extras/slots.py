"""A caller's arrays as batches of matrices: `Strided`s of three axes, which are slots, rows and columns."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mamba_rt.backends.cuda.device import Struct
from mamba_rt.backends.cuda.launch.eager import Strided
from mamba_rt.backends.cuda.tensor import Tensor, TensorMap
from mamba_rt.backends.interface.eager import dense_strides
from mamba_rt.utils.sizes import round_up


def strided(array: Strided | Tensor, shape: tuple[int, ...] | None = None) -> Strided:
    """A tensor as an array. Only a contiguous one can be given a new shape."""
    if isinstance(array, Strided):
        return array
    strides = dense_strides(shape) if shape else (array.stride, 1)[-len(array.shape) :]
    return Strided(shape or array.shape, strides, array.dtype, array.offset, array.buffer)


def permuted(array: Strided, axes: Sequence[int]) -> Strided:
    return replace(array, shape=tuple(array.shape[i] for i in axes), strides=tuple(array.strides[i] for i in axes))


def swapped(array: Strided) -> Strided:
    """Each matrix transposed."""
    return permuted(array, [*range(len(array.shape) - 2), -1, -2])


def with_axes(array: Strided, count: int) -> Strided:
    """With new leading axes of size 1. Every axis of that size gets the stride 0, and so broadcasts."""
    shape = (1,) * (count - len(array.shape)) + array.shape
    strides = (0,) * (count - len(array.shape)) + array.strides
    return replace(array, shape=shape, strides=tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True)))


def batches(arrays: Sequence[Strided], lead: tuple[int, ...]) -> Iterator[list[Strided]]:
    """Cuts arrays whose leading axes broadcast to `lead` into the fewest batches. A shared matrix is one slot."""
    arrays = [with_axes(each, len(lead) + 2) for each in arrays]
    runs: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(lead):
        steps = [each.strides[axis] for each in arrays]
        if runs and runs[-1][1] == [size * step for step in steps]:
            runs[-1] = runs[-1][0] * size, steps
        elif size != 1:
            runs.append((size, steps))
    *outer, (slots, steps) = sorted(runs) or [(1, [0] * len(arrays))]

    def batch(index: tuple[int, ...], which: int) -> Strided:
        array, step = arrays[which], steps[which]
        start = sum(at * run[1][which] for at, run in zip(index, outer, strict=True)) * array.dtype.itemsize
        shape, strides = (slots if step else 1, *array.shape[-2:]), (step, *array.strides[-2:])
        return replace(array, shape=shape, strides=strides, offset=array.offset + start)

    for index in np.ndindex(*(size for size, _ in outer)):
        yield [batch(index, which) for which in range(len(arrays))]


def in_aligned_rows(batch: Strided, grain: int) -> bool:
    """Whether its rows are apart, start on 16 bytes, and are unbroken multiples of `grain` elements."""
    (_, rows, cols), (step, stride, gap) = batch.shape, batch.strides
    starts = batch.offset | (step | stride) * batch.dtype.itemsize
    return gap == 1 and cols % grain == 0 and (rows == 1 or stride >= cols) and step >= 0 and starts % 16 == 0


def pointers(batch: Strided | None, unit: int = 1) -> Struct:
    """problem.cuh's Slots, for a kernel that takes `unit` elements as one."""
    if batch is None:
        return Struct((None, bytes(8)))
    return Struct((batch.tensor(batch.shape[1:], batch.strides[1] // unit), struct.pack("q", batch.strides[0] // unit)))


def tensor_map(batch: Strided, rows: int = 64) -> TensorMap:
    """An axis of size 1 gets a stride that TMA takes."""
    stride = batch.strides[1] or round_up(batch.shape[2], 16)
    return TensorMap(batch.tensor(batch.shape[1:], stride), rows, slots=(batch.shape[0], batch.strides[0] or stride))
