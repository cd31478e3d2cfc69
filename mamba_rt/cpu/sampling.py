"""Drawing the next token in NumPy, with the same random numbers as the GPU."""

import numpy as np

from mamba_rt.cpu.random import random_bits
from mamba_rt.cpu.runtime import CpuRuntime
from mamba_rt.ops.runtime import Tensor


class Sampling(CpuRuntime):
    def sample(
        self, tokens: Tensor, positions: Tensor, seen: Tensor, logits: Tensor, settings: Tensor, seeds: Tensor
    ) -> None:
        for row in np.flatnonzero(positions >= 0):
            temperature, top_k, top_p, min_p, penalty = settings[row].tolist()
            scores = logits[row].astype(np.float64)
            scores = np.where(seen[row], np.where(scores > 0, scores / penalty, scores * penalty), scores)
            if temperature:
                gaps = (scores.max() - scores) / temperature
                uniform = (
                    (random_bits(random_bits(seeds[row], positions[row]), np.arange(len(gaps))) >> 32) + 0.5
                ) / 2**32
                gumbel = -np.log(-np.log1p(-uniform))
                scores = np.where(gaps <= _widest_gap(gaps, int(top_k), top_p, min_p), gumbel - gaps, -np.inf)
            tokens[row] = scores.argmax()
            seen[row, tokens[row]] = 1
            positions[row] += 1


def _widest_gap(gaps: np.ndarray, top_k: int, top_p: float, min_p: float) -> float:
    """How far a token's log-probability may lie below the best one's."""
    limit = np.partition(gaps, top_k - 1)[top_k - 1] if 0 < top_k < len(gaps) else np.inf
    if top_p < 1 and len(kept := np.sort(gaps[gaps <= limit])):
        mass = np.exp(-kept).cumsum()
        limit = kept[np.searchsorted(mass, top_p * mass[-1])]
    return min(limit, -np.log(min_p)) if min_p else limit
