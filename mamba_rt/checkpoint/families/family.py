"""What a family's file fills in. docs/checkpoints.md says how to add one."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from mamba_rt.checkpoint.keys import Keys, field_type, insist, require
from mamba_rt.checkpoint.tensor_names import TensorNames
from mamba_rt.nn.config import ModelConfig
from mamba_rt.utils import schema

SILU = "silu", "swish"
INFINITY = {"__float__": "Infinity"}  # as transformers writes it, since strict JSON has none


class Family:
    tensors: TensorNames = {}  # empty if the files have our names

    def read(self, keys: Keys) -> Keys:
        """The fields of a `ModelConfig`. A section's fields may have dotted names."""
        raise NotImplementedError

    def write(self, config: ModelConfig) -> Keys:
        """As much of `config` as the family's keys can say. The caller reads them back to learn what is lost."""
        raise NotImplementedError


class TransformersFamily(Family):
    """One `model_type`. transformers passes over keys that it does not know, so we do too."""

    model_type: str
    architecture: str  # the class that transformers builds
    needs_attention = True  # transformers fails to run its hybrids unless some layer has attention
    fields: Mapping[str, str]  # from their keys to our dotted fields, where the two have the same value
    defaults: Mapping[str, Any] = {}  # transformers' values for keys that a file leaves out
    aliases: Mapping[str, str] = {}  # from other spellings of keys to the ones used here
    supported: Mapping[str, tuple[Any, ...]] = {}  # keys that change the maths, and the values that we compute

    def layers(self, keys: Keys) -> list[str]:
        """An entry of `model.layers` for each layer."""
        raise NotImplementedError

    def read_rest(self, keys: Keys, fields: Keys) -> Keys:
        """The fields that take more than a new name. `fields` has the others, already checked."""
        return {}

    def write_rest(self, config: ModelConfig) -> Keys:
        """The keys that `layers` and `read_rest` read."""
        return {}

    def read(self, keys: Keys) -> Keys:
        renamed = {new: keys[old] for old, new in self.aliases.items() if keys.get(old) is not None}
        keys = {**self.defaults, **keys, **renamed}
        require(keys, "hidden_size", "vocab_size")
        insist(keys, {"sliding_window": (None,), **self.supported})
        limits = keys.get("time_step_limit") or [0, math.inf]
        keys["time_step_limit"] = _replaced(limits, INFINITY, math.inf)

        layers = self.layers(keys)
        kinds = {kind for layer in layers for kind in layer.replace("&", "+").split("+")}
        fields = {"layers": shortest_pattern(layers), "n_layer": len(layers), "pad_vocab_size_multiple": 1}
        for key, name in self._fields_for(kinds).items():
            if key in keys:
                fields[name] = schema.convert(field_type(name), None if keys[key] == "auto" else keys[key], key)
        return fields | self.read_rest(keys, fields)

    def write(self, config: ModelConfig) -> Keys:
        """`config` has every size spelt out."""
        keys: Keys = {"architectures": [self.architecture], "model_type": self.model_type}
        keys["num_hidden_layers"] = config.n_layer
        for key, name in self._fields_for(set(config.kinds)).items():
            keys[key] = functools.reduce(getattr, name.split("."), config)
        if keys.get("time_step_limit") == (0, math.inf):
            del keys["time_step_limit"]
        elif "time_step_limit" in keys:
            keys["time_step_limit"] = _replaced(keys["time_step_limit"], math.inf, INFINITY)
        return keys | self.write_rest(config) | {"vocab_size": config.padded_vocab_size}

    def _fields_for(self, kinds: set[str]) -> dict[str, str]:
        """Files hold sizes for blocks that the model lacks, and those need not make sense."""
        return {key: name for key, name in self.fields.items() if name.rpartition(".")[0] in ("", *kinds)}


def checked(keys: Keys, key: str, kind: Any) -> Any:
    require(keys, key)
    return schema.convert(kind, keys[key], key)


def depth(keys: Keys) -> int:
    return checked(keys, "num_hidden_layers", field_type("n_layer"))


def shortest_pattern(layers: list[str]) -> tuple[str, ...]:
    """The shortest list that repeats to give `layers`."""
    length = next(length for length in range(1, len(layers) + 1) if layers[length:] == layers[:-length])
    return tuple(layers[:length])


def _replaced(items: Any, old: Any, new: Any) -> Any:
    return [new if item == old else item for item in items] if isinstance(items, list | tuple) else items
