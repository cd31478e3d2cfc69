"""transformers' `config.json`, for the model types mamba, falcon_mamba and mamba2.

transformers passes over keys that it does not know, and published files hold many, so the same is done here.
"""

import math

from mamba_rt.checkpoint.keys import Keys, insist, require, translate
from mamba_rt.nn.config import Mamba1Config, Mamba2Config, ModelConfig
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

CLASSES = {"mamba": "MambaForCausalLM", "falcon_mamba": "FalconMambaForCausalLM", "mamba2": "Mamba2ForCausalLM"}
MODEL = {
    "hidden_size": "d_model",
    "num_hidden_layers": "n_layer",
    "vocab_size": "vocab_size",
    "layer_norm_epsilon": "norm_eps",
    "tie_word_embeddings": "tie_embeddings",
}
_SHARED = {
    "state_size": "d_state",
    "conv_kernel": "d_conv",
    "expand": "expand",
    "use_bias": "bias",
    "use_conv_bias": "conv_bias",
}
MIXER = {
    "mamba": _SHARED | {"time_step_rank": "dt_rank"},
    "falcon_mamba": _SHARED | {"time_step_rank": "dt_rank", "mixer_rms_eps": "mixer_rms_eps"},
    "mamba2": _SHARED | {"head_dim": "headdim", "n_groups": "ngroups", "time_step_limit": "dt_limit"},
}
# Where they differ from ours.
DEFAULTS: dict[str, Keys] = {
    "mamba": {},
    "falcon_mamba": {"mixer_rms_eps": 1e-6},
    "mamba2": {"n_groups": 8, "tie_word_embeddings": False},
}
SUPPORTED = {"hidden_act": ("silu", "swish"), "rms_norm": (True,), "auto_map": (None,)}


def read(keys: Keys) -> Keys:
    """The fields of a `ModelConfig`."""
    require(keys, "model_type", "hidden_size", "num_hidden_layers", "vocab_size")
    insist(keys, SUPPORTED)
    keys = DEFAULTS[keys["model_type"]] | keys
    fields = translate(keys, MODEL, ModelConfig) | {"pad_vocab_size_multiple": 1}
    kind, read_mixer = ("mamba2", _read_mamba2) if keys["model_type"] == "mamba2" else ("mamba1", _read_mamba1)
    return fields | {"layers": [kind], kind: read_mixer(keys, fields["d_model"])}


def _read_mamba1(keys: Keys, d_model: int) -> Keys:
    if "intermediate_size" in keys:  # it overrules `expand`, which is wrong in Falcon-Mamba's file
        expand, rest = divmod(schema.convert(schema.Count, keys["intermediate_size"], "intermediate_size"), d_model)
        if rest:
            raise MambaError(f"'intermediate_size' must be a multiple of {d_model}, not {keys['intermediate_size']}")
        keys = keys | {"expand": expand}
    return translate(keys, MIXER[keys["model_type"]], Mamba1Config)


def _read_mamba2(keys: Keys, d_model: int) -> Keys:
    if isinstance(limits := keys.get("time_step_limit"), list):
        keys = keys | {"time_step_limit": [math.inf if end == {"__float__": "Infinity"} else end for end in limits]}
    fields = translate(keys, MIXER["mamba2"], Mamba2Config)
    mixer = Mamba2Config(**fields)
    heads = mixer.expand * d_model // mixer.headdim
    if schema.convert(schema.Count, keys.get("num_heads", heads), "num_heads") != heads:
        raise MambaError(f"'num_heads' is {keys['num_heads']}, but the other sizes give {heads}")
    return fields


def write(config: ModelConfig) -> Keys:
    """As much of `config` as these keys can say."""
    mixer: Mamba1Config | Mamba2Config
    if config.layers[0] == "mamba1":
        mixer, model_type = config.mamba1, "falcon_mamba" if config.mamba1.mixer_rms_eps else "mamba"
        sizes = {"intermediate_size": mixer.expand * config.d_model, "time_step_rank": mixer.dt_rank or "auto"}
    elif config.layers[0] == "mamba2":
        mixer, model_type = config.mamba2, "mamba2"
        sizes = {"num_heads": mixer.expand * config.d_model // mixer.headdim}
    else:
        raise MambaError(f"transformers has no {config.layers[0]} layers")
    keys: Keys = {"architectures": [CLASSES[model_type]], "model_type": model_type}
    keys |= {theirs: getattr(config, ours) for theirs, ours in MODEL.items()}
    keys |= {theirs: getattr(mixer, ours) for theirs, ours in MIXER[model_type].items()}
    if keys.get("time_step_limit") == Mamba2Config.dt_limit:
        del keys["time_step_limit"]  # strict JSON has no infinity
    return keys | sizes | {"vocab_size": config.padded_vocab_size, "hidden_act": "silu", "residual_in_fp32": True}
