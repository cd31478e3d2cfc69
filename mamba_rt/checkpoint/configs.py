"""Between a `ModelConfig` and the keys of a config file, whatever its family.

What a family's own keys cannot say goes under one more key, as fields of our config. Those fields are found by
reading the written keys back, so no option can be dropped unnoticed.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import replace

from mamba_rt.checkpoint import families
from mamba_rt.checkpoint.families import own
from mamba_rt.checkpoint.families.family import TransformersFamily, shortest_pattern
from mamba_rt.checkpoint.families.mamba_ssm import MambaSsm
from mamba_rt.checkpoint.keys import Keys, refuse_others, require, section_of
from mamba_rt.nn.config import MIXERS, ModelConfig
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

OWN_KEY = "mamba_rt"
FORMAT_VERSION = 1  # of what lies under that key
VOCABULARY = "vocab_size", "pad_vocab_size_multiple"  # transformers knows only the padded size


def read(keys: Keys) -> ModelConfig:
    own_fields = _read_own(section_of(keys, OWN_KEY)) if OWN_KEY in keys else {}
    keys = {key: value for key, value in keys.items() if key != OWN_KEY}
    family = families.family_of(keys)
    fields = _dotted(family.read(keys))
    if keys.get("model_type") == own.DRAGON:
        return _read_dragon(own_fields)
    config = _build(fields | _dotted(own_fields))
    if not isinstance(family, TransformersFamily):
        return config
    # transformers passes our key on even when it resizes the vocabulary, which is all that the key holds there.
    if config.padded_vocab_size != fields["vocab_size"]:
        config = _build(fields)
    sections = [name for name, value in vars(config).items() if dataclasses.is_dataclass(value)]
    return replace(config, **{name: getattr(ModelConfig, name) for name in sections if name not in config.kinds})


def write(config: ModelConfig, dialect: str, inherited: Keys | None = None) -> Keys:
    """`inherited` are the keys of the transformers folder that the model came from.

    The dialects that exist for another program's sake refuse a model which that program would get wrong.
    """
    if config.is_dragon and dialect != "mamba-ssm":
        raise MambaError(f"the dialect {dialect!r} cannot express 'dragon' layers; the default one can")
    if dialect == "transformers":
        return _write_transformers(config, inherited)
    if set(config.layers) <= set(MIXERS) and not config.mamba2.num_heads:
        keys = MambaSsm().write(config)
        lost = left_out(config, keys)
        if dialect == "mamba-ssm" or not lost:
            return with_own(keys, lost)
        raise _cannot_express(dialect, repr(next(iter(_dotted(lost)))))
    if dialect == "mamba-ssm":
        return with_own(own.Own().write(config), _essentials(config) if config.is_dragon else _off_defaults(config))
    raise _cannot_express(dialect, "'mamba2.num_heads'" if set(config.layers) <= set(MIXERS) else _layers(config))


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


def differences(config: ModelConfig, other: ModelConfig) -> list[str]:
    """The dotted fields by which two models compute different things, however their configs spell them."""
    ours, theirs = (_dotted(_essentials(_spelt_out(each))) for each in (config, other))

    def same(a: object, b: object) -> bool:
        if isinstance(a, float) and isinstance(b, float):
            return math.isclose(a, b, rel_tol=1e-12)  # some families store a reciprocal
        return a == b

    return [name for name, value in ours.items() if not same(value, theirs.get(name))]


def _write_transformers(config: ModelConfig, inherited: Keys | None) -> Keys:
    padded = replace(config, vocab_size=config.padded_vocab_size, pad_vocab_size_multiple=1)
    vocabulary = {name: getattr(config, name) for name in VOCABULARY} if config.vocab_size != padded.vocab_size else {}
    near_misses = []
    for keys, said in _candidates(padded, inherited):
        if not (lost := differences(padded, said)):
            return with_own(keys, vocabulary)
        if "layers" not in lost:
            near_misses.append(lost)
    raise _cannot_express("transformers", repr(min(near_misses, key=len)[0]) if near_misses else _layers(config))


def _candidates(config: ModelConfig, inherited: Keys | None) -> Iterator[tuple[Keys, ModelConfig]]:
    """Each family's attempt at `config`, and the model that those keys describe."""
    spelt_out, has_attention = _spelt_out(config), "attention" in config.kinds
    attempts = [
        family.write(spelt_out) for family in families.TRANSFORMERS.values() if family.needs_attention == has_attention
    ]
    if inherited:
        attempts.insert(0, {key: value for key, value in inherited.items() if key != OWN_KEY})
    for keys in attempts:
        with contextlib.suppress(MambaError):  # the sizes break one of the family's rules
            yield keys, read(keys)


def _cannot_express(dialect: str, what: str) -> MambaError:
    return MambaError(f"the dialect {dialect!r} cannot express this model's {what}; 'mamba-ssm' can")


def _layers(config: ModelConfig) -> str:
    return f"'layers' ({', '.join(dict.fromkeys('+'.join(blocks) for blocks in config.blocks))})"


def _read_own(keys: Keys) -> Keys:
    require(keys, "format_version", prefix=f"{OWN_KEY}.")
    version = schema.convert(schema.Count, keys["format_version"], f"{OWN_KEY}.format_version")
    if version > FORMAT_VERSION:
        raise MambaError(f"format version {version} is newer than this release reads ({FORMAT_VERSION}): upgrade it")
    refuse_others(keys, {"format_version", "model"}, f"{OWN_KEY}.")
    return section_of(keys, "model")


def _read_dragon(fields: Keys) -> ModelConfig:
    config = schema.build(ModelConfig, fields, f"{OWN_KEY}.model")
    if not config.is_dragon:
        raise MambaError(f"'model_type' is {own.DRAGON!r}, but '{OWN_KEY}.model.layers' is not 'dragon'")
    # The weights confirm none of these.
    require(fields, "ternary", prefix=f"{OWN_KEY}.model.")
    require(section_of(fields, "dragon"), "heads", "position", "threshold", prefix=f"{OWN_KEY}.model.dragon.")
    return config


def _dotted(fields: Keys) -> Keys:
    flat: Keys = {}
    for name, value in fields.items():
        flat |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def _build(dotted: Keys) -> ModelConfig:
    fields = {name: value for name, value in dotted.items() if "." not in name}
    for name in dotted.keys() - fields.keys():
        section, _, key = name.partition(".")
        fields[section] = section_of(fields, section) | {key: dotted[name]}
    return schema.build(ModelConfig, fields)


def _essentials(config: ModelConfig) -> Keys:
    """The fields that decide what a trained model computes."""
    fields: Keys = dataclasses.asdict(config) | {"layers": shortest_pattern(list(config.layer_kinds))}
    fields["attention"]["num_heads"] = config.attention.sizes(config.d_model)[0]
    del fields["dropout"]
    return {name: value for name, value in fields.items() if name in config.kinds or not isinstance(value, dict)}


def _off_defaults(config: ModelConfig) -> Keys:
    """`_essentials`, without the sections' fields that have their defaults."""
    fields = _essentials(config)
    for kind in config.kinds:
        usual = dataclasses.asdict(getattr(ModelConfig, kind))
        fields[kind] = {name: value for name, value in fields[kind].items() if value != usual[name]}
    return fields


def _spelt_out(config: ModelConfig) -> ModelConfig:
    """The same model, with a number for every size that `config` leaves to a rule."""
    d_model, mamba1, mamba2 = config.d_model, config.mamba1, config.mamba2
    heads, key_heads, head_dim = config.attention.sizes(d_model)
    scale = config.attention.softmax_scale or max(1, head_dim) ** -0.5
    return replace(
        config,
        layers=tuple("+".join(blocks) for blocks in config.blocks),
        d_intermediate=0,
        mamba1=replace(mamba1, dt_rank=mamba1.dt_rank or math.ceil(d_model / 16)),
        mamba2=replace(
            mamba2,
            expand=1,
            num_heads=mamba2.channels(d_model) // mamba2.headdim,
            norm_groups=mamba2.norm_groups or mamba2.ngroups,
            norm_before_gate=mamba2.norm_before_gate and mamba2.rmsnorm,
        ),
        attention=replace(
            config.attention, num_heads=heads, num_heads_kv=key_heads, head_dim=head_dim, softmax_scale=scale
        ),
        mlp=replace(config.mlp, width=config.mlp_width),
        moe=replace(config.moe, width=config.moe.width or d_model),
    )
