"""Backbones with seeded weights, from 5 inputs to 3 outputs, on the backends of the tests."""

import dataclasses
from unittest import mock

import ml_dtypes
import numpy as np

from backends import backend
from families import config_of
from mamba_rt import Backbone


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def backbone(case, name, **changes):
    """The weights are off their first values, and exact in bf16."""
    with mock.patch("mamba_rt.api.backbone.backbone.open_backend", return_value=backend(name)):
        made = Backbone(dataclasses.asdict(config_of(case, **changes)), inputs=5, outputs=3, capacity=80)
    random, weights = np.random.default_rng(0), made.read_weights()
    for key, values in weights.items():
        noise = random.normal(0, 0.3, values.shape) if values.ndim == 1 else 0
        weights[key] = (values + noise).astype(ml_dtypes.bfloat16)
    made.write_weights(weights)
    return made
