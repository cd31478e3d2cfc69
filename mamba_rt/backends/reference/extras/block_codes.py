"""Values stored as small codes, with a scale for each block."""

import numpy as np

from mamba_rt.backends.interface.extras.block_codes import BLOCK
from mamba_rt.backends.reference.eager import Eager

LEAST_SCALE = np.float32(1e-8)


class BlockCodes(Eager):
    def quantize_blocks(self, x: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
        blocks = np.pad(x.astype(np.float32), (0, -x.size % BLOCK)).reshape(-1, BLOCK)
        finite = np.isfinite(blocks).all(axis=1, keepdims=True)
        blocks = np.where(finite, blocks, 0)
        sizes = np.abs(blocks)
        measure = sizes.max(axis=1, keepdims=True) / 127 if bits == 8 else _mean(sizes, x.size)
        scale = np.maximum(measure, LEAST_SCALE)
        scales = np.where(finite, scale, np.nan).ravel()
        if bits == 8:
            steps = np.floor((sizes / scale).astype(np.float64) + 0.5)
            return np.copysign(steps, blocks).astype(np.int8).ravel()[: x.size], scales
        stored = np.sign(blocks) * (sizes >= scale) + 1 if bits == 2 else blocks >= 0
        fields = stored.astype(np.uint8).reshape(-1, 1)[: x.size]
        return np.packbits(np.unpackbits(fields, axis=1, count=bits, bitorder="little"), bitorder="little"), scales

    def dequantize_blocks(self, codes: np.ndarray, scales: np.ndarray, count: int, bits: int) -> np.ndarray:
        if bits < 8:
            stored = (codes[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1).astype(np.int8).ravel()
            codes = stored - 1 if bits == 2 else 2 * stored - 1
        return codes[:count] * scales.repeat(BLOCK)[:count]


def _mean(sizes: np.ndarray, count: int) -> np.ndarray:
    """Of each block, of which the last may be short."""
    sums = sizes.astype(np.float64)
    while sums.shape[1] > 1:
        sums = sums[:, ::2] + sums[:, 1::2]
    return (sums / np.minimum(count - np.arange(0, count, BLOCK), BLOCK)[:, None]).astype(np.float32)
