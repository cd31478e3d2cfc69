"""Trainers on the tests' backends and weights."""

from unittest import mock

import numpy as np

from backends import backend
from families import config_of
from mamba_rt import Trainer
from mamba_rt.training.config import plain
from specimens import weights_of


def open_trainer(source, name, **options):
    with mock.patch("mamba_rt.api.trainer.open_backend", return_value=backend(name)):
        return Trainer(source, **options)


def new_trainer(case, name, changes=(), **options):
    """Any adapters have already moved off zero."""
    config, random = config_of(case, **dict(changes)), np.random.default_rng(1)
    trainer = open_trainer(plain(config), name, **options)
    for key, values in weights_of(config).items():
        trainer._parameters.write(key, values)
    adapters = trainer._parameters.adapters
    trainer.set_weights({key: random.normal(0, 0.05, entry.shape) for key, entry in adapters.items()})
    return trainer


def gradients(trainer):
    return trainer._parameters.take_gradients()
