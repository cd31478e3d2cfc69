"""Random bits as a pure function of a key and a counter: SplitMix64, as in kernels/lib/random.cuh."""

import numpy as np
from numpy.typing import ArrayLike


def random_bits(key: ArrayLike, counter: ArrayLike) -> np.ndarray:
    """A uint64 for each counter; at least a vector."""
    z = np.asarray(key, np.uint64) + (np.array(counter, np.uint64, ndmin=1) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return z ^ z >> 31
