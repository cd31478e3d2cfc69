"""A name for a model that is the same on every backend and in every dtype. Saved states hold it."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np

from mamba_rt.backends.interface.quantized import Quantized
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.parameters import Parameters

SAMPLE = 1 << 15  # a larger tensor gives about so many of its values, so that loading stays fast


class WeightHasher:
    """Stands in for `Parameters` while a checkpoint loads, to see the weights before any backend rounds them."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._digests: dict[str, str] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parameters, name)

    def write(self, name: str, values: np.ndarray) -> None:
        self._digests[name] = _digest(values)
        self._parameters.write(name, values)

    def fingerprint(self, config: ModelConfig) -> str:
        """Weights that it did not see are read back."""
        weights = {name: self._digests.get(name) or _digest(self.read(name)) for name in self.entries}
        options: dict[str, Any] = {kind: _options(getattr(config, kind)) for kind in config.layers}
        if config.ternary:
            options["ternary"] = True
        if config.is_dragon:  # these two do not show in its weights
            options["sizes"] = config.n_layer, config.dragon.heads
        return hashlib.sha256(json.dumps([weights, options, config.norm_eps], sort_keys=True).encode()).hexdigest()


def _digest(values: np.ndarray | Quantized) -> str:
    if isinstance(values, Quantized):
        return "".join(map(_digest, (values.codes, values.scales, values.zeros, values.layout.columns)))
    stride = values.size // SAMPLE | 1  # odd, or it could keep to a few columns
    return hashlib.sha256(values.reshape(-1)[::stride].astype("<f4").tobytes()).hexdigest()


def _options(mixer: Any) -> dict[str, Any]:
    """Those off their defaults, so that adding an option renames no model. Sizes show in the weights."""
    given = ((field, getattr(mixer, field.name)) for field in dataclasses.fields(mixer))
    return {field.name: value for field, value in given if value != field.default and type(value) is not int}
