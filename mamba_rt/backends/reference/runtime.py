"""Tensors and programs on the CPU, where every op runs when it is called."""

import ctypes
import platform
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mamba_rt.backends.interface.runtime import Batch, Result

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class CpuRuntime:
    description = "cpu"
    asynchronous = False

    def __init__(self, dtype: DTypeLike = np.float32) -> None:
        self.dtype: np.dtype = np.dtype(dtype)
        self.wide: np.dtype = self.dtype

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.zeros(shape, dtype)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.empty(shape, dtype)

    def write(self, tensor: np.ndarray, values: np.ndarray) -> None:
        tensor[...] = values.reshape(tensor.shape)

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        self.write(target, source)

    def fetch(self, tensor: np.ndarray) -> Callable[[], np.ndarray]:
        values = self.read(tensor)
        return lambda: values

    def read(self, tensor: np.ndarray) -> np.ndarray:
        return tensor.copy()

    def compile(self, function: Callable[[], Result]) -> Callable[[], Result]:
        # As on the GPU, an overflow gives infinity in silence, and the optimizer reports it.
        return np.errstate(over="ignore", invalid="ignore")(function)

    def reserve(self, advice: str) -> None:
        """The operating system hands out memory as it is touched, which is slow, so glibc is told to keep some."""
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
            ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 256 << 20)

    def compile_halves(self, first: Callable[[], Result], second: Callable[[], Any]) -> tuple[Callable, Callable]:
        return self.compile(first), self.compile(second)

    def borrow(self, array: Any) -> None:
        return None

    def take(self, tensor: np.ndarray, array: np.ndarray) -> None:
        self.write(tensor, array)

    def give(self, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return self.read(tensor).reshape(shape)

    def clear(self, tensor: np.ndarray) -> None:
        tensor[...] = 0

    def convert(self, target: np.ndarray, source: np.ndarray) -> None:
        target[...] = source

    def reverse(self, x: np.ndarray, batch: Batch, plus: np.ndarray | None = None) -> np.ndarray:
        starts = batch.positions <= 0  # a token of padding counts as a document
        starts[:, 0] = True
        edges, document = np.append(np.flatnonzero(starts), starts.size), np.cumsum(starts)
        turned = x[edges[document - 1] + edges[document] - 1 - np.arange(starts.size)]
        return turned if plus is None else turned + plus
