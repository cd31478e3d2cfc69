"""One module for each kind of mixer. The model tests run on every case of every module.

A module has `mix(config, weights, u)`, the plain token loop for one document, and two dicts of model configs:
`SMALL` for every backend, and `WIDE` for a real GPU. The first of `SMALL` also runs the tests of state and batching.
The Dragon is a whole trunk, so it has `features` in place of `mix`.
"""

import importlib
import pkgutil

import pytest

from mamba_rt.nn.config import ModelConfig
from mamba_rt.utils import schema

MODULES = {each.name: importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)}
SMALL = [name for module in MODULES.values() for name in module.SMALL]
WIDE = [name for module in MODULES.values() for name in module.WIDE]
MAIN = [next(iter(module.SMALL)) for module in MODULES.values()]
STACKED = [case for case in MAIN if case != "dragon"]  # with weights for each layer


def paired(cases, names, further=None):
    """Each case on each backend. Emulating takes long, so CI leaves out `further`, and has one Dragon in one type."""

    def marks(case, name):
        emulated_dragon = case.startswith("dragon") and name.startswith("emulator")
        left_out = (case, name) != ("dragon", "emulator-bf16") if emulated_dragon else name == further
        return [pytest.mark.thorough] if left_out else []

    return [pytest.param(case, name, marks=marks(case, name)) for case in cases for name in names]


def config_of(case, **changes):
    cases = {name: keys for module in MODULES.values() for name, keys in (module.SMALL | module.WIDE).items()}
    return schema.build(ModelConfig, {"vocab_size": 61, **cases[case], **changes})
