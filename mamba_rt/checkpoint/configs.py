"""Between a `ModelConfig` and the keys of a config file, whatever its dialect.

What a dialect's own keys cannot say goes under one more key, as fields of our config. Those fields are found by
reading the written keys back, so no option can be dropped unnoticed.
"""

import dataclasses

from mamba_rt.checkpoint.families import mamba_hf, mamba_ssm
from mamba_rt.checkpoint.keys import Keys, refuse_others, require, section_of
from mamba_rt.nn.config import ModelConfig
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

OWN_KEY = "mamba_rt"
FORMAT_VERSION = 1  # of what lies under that key
DRAGON = "mamba_rt_dragon"  # a `model_type` that no other program knows


def read(keys: Keys) -> ModelConfig:
    own_fields = _read_own(section_of(keys, OWN_KEY)) if OWN_KEY in keys else {}
    keys = {key: value for key, value in keys.items() if key != OWN_KEY}
    if keys.get("model_type") == DRAGON:
        return _read_dragon(keys, own_fields)
    if keys.get("model_type") not in (None, *mamba_hf.CLASSES):
        raise MambaError(f"'model_type' is {keys['model_type']!r:.60}, not one of {', '.join(mamba_hf.CLASSES)}")
    if "hidden_size" in keys:  # before the others, as converted files keep mamba-ssm's keys too
        fields = mamba_hf.read(keys)
    elif "dim" in keys:
        fields = mamba_ssm.read_mistral(keys)
    elif "d_model" in keys:
        fields = mamba_ssm.read(keys)
    else:
        raise MambaError("no key gives the model's width: 'd_model', 'hidden_size' or 'dim'")
    plain = schema.build(ModelConfig, fields)
    for name, value in own_fields.items():
        both_sections = isinstance(value, dict) and isinstance(fields.get(name), dict)
        fields[name] = fields[name] | value if both_sections else value
    config = schema.build(ModelConfig, fields)
    # transformers passes our key on even when it resizes the vocabulary, which is all that the key holds there.
    resized = "hidden_size" in keys and config.padded_vocab_size != plain.padded_vocab_size
    return plain if resized else config


def _read_dragon(keys: Keys, fields: Keys) -> ModelConfig:
    refuse_others(keys, mamba_ssm.IDLE)
    config = schema.build(ModelConfig, fields, f"{OWN_KEY}.model")
    if not config.is_dragon:
        raise MambaError(f"'model_type' is {DRAGON!r}, but '{OWN_KEY}.model.layers' is not 'dragon'")
    # The weights confirm none of these.
    require(fields, "ternary", prefix=f"{OWN_KEY}.model.")
    require(section_of(fields, "dragon"), "heads", "position", "threshold", prefix=f"{OWN_KEY}.model.dragon.")
    if config.n_layer > mamba_ssm.MAX_LAYERS:
        raise MambaError(f"'{OWN_KEY}.model.n_layer' must be at most {mamba_ssm.MAX_LAYERS}, not {config.n_layer}")
    return config


def write_dragon(config: ModelConfig) -> Keys:
    """No dialect has keys for it, so all of it goes under ours."""
    return with_own({"model_type": DRAGON}, _essentials(config))


def _read_own(keys: Keys) -> Keys:
    require(keys, "format_version", prefix=f"{OWN_KEY}.")
    version = schema.convert(schema.Count, keys["format_version"], f"{OWN_KEY}.format_version")
    if version > FORMAT_VERSION:
        raise MambaError(f"format version {version} is newer than this release reads ({FORMAT_VERSION}): upgrade it")
    refuse_others(keys, {"format_version", "model"}, f"{OWN_KEY}.")
    return section_of(keys, "model")


def left_out(config: ModelConfig, keys: Keys) -> Keys:
    """The fields of `config` that reading `keys` would get wrong, by section."""
    said, missing = _essentials(read(keys)), {}
    for name, value in _essentials(config).items():
        if name in said and isinstance(value, dict):
            if section := {key: each for key, each in value.items() if each != said[name][key]}:
                missing[name] = section
        elif value != said.get(name):
            missing[name] = value
    return missing


def with_own(keys: Keys, fields: Keys) -> Keys:
    return keys | {OWN_KEY: {"format_version": FORMAT_VERSION, "model": fields}} if fields else keys


def _essentials(config: ModelConfig) -> Keys:
    """The fields that decide what a trained model computes, each spelt in one way."""
    fields: Keys = dataclasses.asdict(config) | {"layers": mamba_ssm.shortest_pattern(list(config.layer_kinds))}
    fields["attention"]["num_heads"] = config.attention.sizes(config.d_model)[0]
    del fields["dropout"]
    return {name: value for name, value in fields.items() if name in config.kinds or not isinstance(value, dict)}
