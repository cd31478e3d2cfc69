"""A name for a model that is the same on every backend and in every dtype. Saved states hold it."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mamba_rt.backends.interface.quantized import Quantized
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.parameters import Parameters

SAMPLE = 1 << 15  # a larger tensor gives about so many of its values, so that loading stays fast
IDLE = (
    "dropout",
    "vocab_size",
    "pad_vocab_size_multiple",
    "d_intermediate",
)  # no logit depends on them but through the weights
# Sizes that a config may give or leave to a rule.
SHOWN_BY_WEIGHTS = (
    ("mamba1", "dt_rank"),
    ("mamba2", "num_heads"),
    ("mamba2", "expand"),
    ("mlp", "width"),
    ("moe", "width"),
)


class Fingerprints(NamedTuple):
    current: str
    version_1: str  # as state files of that format version have it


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

    def write_blocks(self, name: str, blocks: Iterable[np.ndarray]) -> None:
        """Gives the digest that `write` would."""
        digest, stride = hashlib.sha256(), _stride(math.prod(self.entries[name].shape))

        def sampled() -> Iterator[np.ndarray]:
            seen = 0
            for block in blocks:
                digest.update(_sample(block, -seen % stride, stride))
                seen += block.size
                yield block

        self._parameters.write_blocks(name, sampled())
        self._digests[name] = digest.hexdigest()

    def forget(self) -> None:
        """The weights have changed since they were loaded."""
        self._digests.clear()

    def fingerprints(self, config: ModelConfig) -> Fingerprints:
        """Weights that it did not see are read back."""
        unmerged = [name for name in self.adapters if name.rpartition(".")[0] in self.layouts]
        weights = {name: self._digests.get(name) or _digest(self.read(name)) for name in [*self.entries, *unmerged]}
        version_1 = _hash(weights, _version_1_options(config), config.norm_eps)
        return Fingerprints(_hash(weights, _options(config)), version_1)


def _hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _digest(values: np.ndarray | Quantized) -> str:
    if isinstance(values, Quantized):
        return "".join(map(_digest, (values.codes, values.scales, values.zeros, values.layout.columns)))
    return hashlib.sha256(_sample(values, 0, _stride(values.size))).hexdigest()


def _stride(size: int) -> int:
    return size // SAMPLE | 1  # odd, or it could keep to a few columns


def _sample(values: np.ndarray, first: int, stride: int) -> bytes:
    return values.reshape(-1)[first::stride].astype("<f4").tobytes()


def _options(config: ModelConfig) -> dict[str, Any]:
    """What decides the maths, spelt in one way. Defaults are left out, so that a new option renames no model."""
    heads, key_heads, head_dim = config.attention.sizes(config.d_model)
    sections = {kind: _off_defaults(getattr(config, kind)) for kind in config.kinds}
    if "attention" in sections:
        sections["attention"] |= {"num_heads": heads, "num_heads_kv": key_heads, "head_dim": head_dim}
    for kind, name in SHOWN_BY_WEIGHTS:
        sections.get(kind, {}).pop(name, None)
    own = {name: value for name, value in _off_defaults(config).items() if not dataclasses.is_dataclass(value)}
    return {name: value for name, value in own.items() if name not in IDLE} | sections | {"layers": config.blocks}


def _version_1_options(config: ModelConfig) -> dict[str, Any]:
    """These left out whole numbers, some of which the weights do not show."""
    options: dict[str, Any] = {
        kind: {name: value for name, value in _off_defaults(getattr(config, kind)).items() if type(value) is not int}
        for kind in config.kinds
        if kind != "mlp"
    }
    if config.ternary:
        options["ternary"] = True
    if config.is_dragon:
        options["sizes"] = config.n_layer, config.dragon.heads
    return options


def _off_defaults(section: Any) -> dict[str, Any]:
    given = ((field, getattr(section, field.name)) for field in dataclasses.fields(section))
    return {field.name: value for field, value in given if value != field.default}
