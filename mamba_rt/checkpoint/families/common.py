"""Keys and tensor names that several of transformers' families share."""

from typing import Literal

from mamba_rt.checkpoint.families.family import checked
from mamba_rt.checkpoint.keys import Keys, field_type, insist, require, section_of
from mamba_rt.checkpoint.tensor_names import TensorNames
from mamba_rt.nn.config import AttentionConfig, ModelConfig, Width
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

MODEL = {"hidden_size": "d_model", "vocab_size": "vocab_size", "tie_word_embeddings": "tie_embeddings"}
ATTENTION = {
    "num_attention_heads": "attention.num_heads",
    "num_key_value_heads": "attention.num_heads_kv",
    "head_dim": "attention.head_dim",
}
# Of Bamba, Falcon-H1 and Granite.
MAMBA2 = {
    "mamba_n_groups": "mamba2.ngroups",
    "mamba_d_state": "mamba2.d_state",
    "mamba_d_conv": "mamba2.d_conv",
    "mamba_conv_bias": "mamba2.conv_bias",
    "mamba_proj_bias": "mamba2.bias",
    "time_step_limit": "mamba2.dt_limit",
}
MAMBA2_DEFAULTS = {"mamba_n_heads": 128, "mamba_d_head": "auto", "mamba_d_state": 256, "mamba_expand": 2}
MIXER_TYPES = {"linear_attention": "mamba2", "full_attention": "attention", "mamba": "mamba2", "attention": "attention"}
ROPE = {
    "factor": "attention.rotary_factor",
    "low_freq_factor": "attention.rotary_low_freq_factor",
    "high_freq_factor": "attention.rotary_high_freq_factor",
    "original_max_position_embeddings": "attention.rotary_original_length",
}
ROPE_KEYS = {"default": [], "linear": ["factor"], "llama3": list(ROPE)}  # that each `rope_type` needs

BACKBONE = {
    "embedding": "backbone.embeddings",
    "layers": "backbone.layers",
    "norm": "norm",
    "norm_f": "backbone.norm_f",
}
DECODER = {"embedding": "model.embed_tokens", "layers": "model.layers", "norm": "input_layernorm"}


def attention_tensors(module: str) -> TensorNames:
    return {
        "attention.in_proj": (f"{module}.q_proj", f"{module}.k_proj", f"{module}.v_proj"),
        "attention.out_proj": f"{module}.o_proj",
    }


def gated_mlp_tensors(block: str, module: str) -> TensorNames:
    return {f"{block}.fc1": (f"{module}.up_proj", f"{module}.gate_proj"), f"{block}.fc2": f"{module}.down_proj"}


def read_layer_types(keys: Keys, key: str, kinds: dict[str, str]) -> list[str]:
    """`kinds` maps their names for layers to ours."""
    names = checked(keys, key, tuple[str, ...])
    if unknown := [name for name in names if name not in kinds]:
        raise MambaError(f"{key!r} has {unknown[0]!r:.60}, but only {', '.join(kinds)} are supported")
    schema.convert(field_type("n_layer"), len(names), f"the length of {key}")
    return [kinds[name] for name in names]


def read_attention_bias(keys: Keys) -> Keys:
    bias = schema.convert(bool, keys.get("attention_bias", False), "attention_bias")
    return {"attention.qkv_proj_bias": bias, "attention.out_proj_bias": bias}


def head_dim(fields: Keys) -> int:
    """Of attention. Sizes that leave a head no channel are refused later, with the other rules of the config."""
    sizes = AttentionConfig(fields.get("attention.num_heads"), head_dim=fields.get("attention.head_dim"))
    return max(1, sizes.sizes(fields["d_model"])[2])


def read_rope(keys: Keys, fields: Keys, partial: bool = False) -> Keys:
    """From `rope_parameters`, or from the older keys at the top level. `partial` if it may turn part of a head."""
    name = "rope_scaling" if keys.get("rope_scaling") else "rope_parameters"
    rope = {key: keys[key] for key in ("rope_theta", "partial_rotary_factor") if keys.get(key) is not None}
    rope |= {"original_max_position_embeddings": keys.get("max_position_embeddings")} | section_of(keys, name)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    schema.convert(Literal["default", "linear", "llama3"], rope_type, f"{name}.rope_type")
    require(rope, *ROPE_KEYS[rope_type], prefix=f"{name}.")
    if not partial:
        insist(rope, {"partial_rotary_factor": (1,)})
    share = schema.convert(schema.Share, rope.get("partial_rotary_factor", 1), "partial_rotary_factor")
    return {
        "attention.rotary_emb_dim": int(share * head_dim(fields)),
        "attention.rotary_emb_base": schema.convert(schema.Positive, rope.get("rope_theta", 10000), "rope_theta"),
        "attention.rotary_scaling": "none" if rope_type == "default" else rope_type,
        **{
            ROPE[key]: schema.convert(field_type(ROPE[key]), rope[key], f"{name}.{key}") for key in ROPE_KEYS[rope_type]
        },
    }


def write_rope(config: ModelConfig, partial: bool = False) -> Keys:
    own = config.attention
    rope_type = "default" if own.rotary_scaling == "none" else own.rotary_scaling
    rope: Keys = {"rope_type": rope_type, "rope_theta": own.rotary_emb_base}
    rope |= {key: getattr(own, ROPE[key].removeprefix("attention.")) for key in ROPE_KEYS[rope_type]}
    if partial and own.rotary_emb_dim:
        rope["partial_rotary_factor"] = own.rotary_emb_dim / own.sizes(config.d_model)[2]
    return {"rope_parameters": rope}


def read_mamba2_heads(keys: Keys, fields: Keys, channels: int | None = None) -> Keys:
    """Of Bamba, Falcon-H1 and Granite. The channels default to `mamba_expand` times the model's width."""
    channels = channels or checked(keys, "mamba_expand", Width) * fields["d_model"]
    heads = checked(keys, "mamba_n_heads", Width)
    if channels % heads:
        raise MambaError(f"'mamba_n_heads' must divide the {channels} channels, and {heads} does not")
    if keys["mamba_d_head"] not in ("auto", channels // heads):
        raise MambaError(
            f"'mamba_d_head' is {keys['mamba_d_head']!r:.60}, but the other sizes give {channels // heads}"
        )
    return {"mamba2.num_heads": heads, "mamba2.headdim": channels // heads}


def write_mamba2_heads(config: ModelConfig) -> Keys:
    if "mamba2" not in config.kinds:
        return {"mamba_n_heads": 1}  # transformers checks that they divide the channels, even if no layer has any
    expand = max(1, config.mamba2.channels(config.d_model) // config.d_model)
    return {"mamba_n_heads": config.mamba2.num_heads, "mamba_d_head": "auto", "mamba_expand": expand}
