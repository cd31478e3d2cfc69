"""First values for parameters."""

import numpy as np

from mamba_rt.nn.parameters import Initializer, Shape


def constant(value: float) -> Initializer:
    return lambda _, shape: np.full(shape, value, np.float32)


def normal(deviation: float) -> Initializer:
    return lambda random, shape: random.standard_normal(shape, np.float32) * np.float32(deviation)


def uniform(bound: float) -> Initializer:
    return lambda random, shape: (random.random(shape, np.float32) - np.float32(0.5)) * np.float32(2 * bound)


def dt_bias(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """Such that its softplus is log-uniform from 0.001 to 0.1."""
    return np.log(np.expm1(np.exp(random.uniform(np.log(1e-3), np.log(0.1), shape)))).astype(np.float32)
