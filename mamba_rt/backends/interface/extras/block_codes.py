"""Values stored as small codes, with an f32 scale for each block of 32. Both backends give the same bits.

| bits | scale, at least 1e-8 | code                                        | stored as |
| 8    | max |x| / 127        | x / scale, rounded half away from zero      | itself    |
| 2    | mean |x|             | sign(x) where |x| reaches the scale, else 0 | code + 1  |
| 1    | mean |x|             | 1 where x >= 0, else -1                     | code > 0  |

Codes fill bytes from the lowest bit. The mean is summed in f64, neighbours first, and rounded to f32. A block with a
value that is not finite has the codes of zeros, and NaN for its scale.
"""

from typing import Protocol

import numpy as np

from mamba_rt.backends.interface.runtime import Tensor

BLOCK = 32


def code_type(bits: int) -> np.dtype:
    return np.dtype(np.int8 if bits == 8 else np.uint8)


def stored_sizes(count: int, bits: int) -> tuple[int, int]:
    """How many bytes of codes and how many scales so many values take."""
    return -(-count * bits // 8), -(-count // BLOCK)


class BlockCodesOps(Protocol):
    def quantize_blocks(self, x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
        """A vector's codes and scales."""

    def dequantize_blocks(self, codes: Tensor, scales: Tensor, count: int, bits: int) -> Tensor:
        """code * scale, as a vector of f32."""
