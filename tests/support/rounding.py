"""The NumPy backend with the roundings of a 16-bit type, which tells how much error the type alone causes."""

import functools

import numpy as np

from mamba_rt.backends.reference import CpuBackend
from mamba_rt.backends.reference.runtime import CpuRuntime

BITS = {"bf16": 8, "f16": 11, "tf32": 11}  # of the significand
OPS = [name for name in dir(CpuBackend) if not name.startswith("_") and not hasattr(CpuRuntime, name)]


def rounded(values, bits):
    """The nearest numbers with `bits` significant bits, as f32."""
    dropped = 24 - bits
    words = np.asarray(values, np.float32).view(np.uint32)
    return ((words + (1 << dropped - 1)) >> dropped << dropped).view(np.float32)


class RoundingBackend(CpuBackend):
    """f32 holds the narrow tensors and f64 the wide ones. It knows no op by name, so new ops need nothing here.

    Each `grid` rounds to other numbers with the same spacing, and so gives another sample of the error.
    """

    def __init__(self, bits, grid):
        super().__init__(np.float64)
        self.dtype = np.dtype(np.float32)
        self._bits, self._stretch = bits, np.float32(2 ** (grid * 0.618 % 1))
        for name in OPS:
            if callable(op := getattr(self, name)):
                setattr(self, name, functools.partial(self._call, op))

    def write(self, tensor, values):
        """Matrices and inputs get the very values that they have on a GPU."""
        super().write(tensor, rounded(values, self._bits) if tensor.dtype == self.dtype else values)

    def _call(self, op, *arguments, **options):
        """Rounds what the op returns, and what it wrote into its narrow arguments."""
        result = op(*arguments, **options)
        self._round_in_place((*arguments, *options.values()))
        return tuple(map(self._round, result)) if type(result) is tuple else self._round(result)

    def _round_in_place(self, value):
        if isinstance(value, tuple | list):
            for each in value:
                self._round_in_place(each)
        elif isinstance(value, np.ndarray) and value.dtype == self.dtype and value.flags.writeable:
            value[...] = self._round(value)

    def _round(self, value):
        if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
            return value
        value = value.astype(np.float32)
        exact = rounded(value, self._bits) == value
        return np.where(exact, value, rounded(value * self._stretch, self._bits) / self._stretch)
