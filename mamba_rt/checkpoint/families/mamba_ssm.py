"""mamba-ssm's `config.json`, which has no `model_type`. Its tensors have our names."""

from typing import Literal

from mamba_rt.checkpoint.families.family import Family, shortest_pattern
from mamba_rt.checkpoint.keys import Keys, insist, refuse_others, require, same_names, section_of, translate
from mamba_rt.nn.config import AttentionConfig, Mamba1Config, Mamba2Config, Mamba3Config, ModelConfig
from mamba_rt.utils import schema

MODEL = same_names("d_model n_layer vocab_size d_intermediate rms_norm pad_vocab_size_multiple tie_embeddings")
SECTIONS = {"mamba1": Mamba1Config, "mamba2": Mamba2Config, "mamba3": Mamba3Config}
MIXER = {
    "mamba1": same_names("d_state d_conv expand dt_rank bias conv_bias"),
    "mamba2": same_names("d_state d_conv expand headdim ngroups dt_limit rmsnorm norm_before_gate bias conv_bias"),
    "mamba3": same_names("d_state expand headdim ngroups rope_fraction is_mimo mimo_rank is_outproj_norm A_floor"),
}
ATTENTION = same_names(
    "num_heads num_heads_kv head_dim rotary_emb_dim rotary_emb_base softmax_scale d_conv qkv_proj_bias out_proj_bias"
)

# Keys that only choose first values, kernels or precision, or that say where the file came from.
IDLE = {"residual_in_fp32", "fused_add_norm", "model_type", "architectures", "torch_dtype", "dtype", "_name_or_path"}
IDLE |= {"transformers_version", "bos_token_id", "eos_token_id", "pad_token_id"}
IDLE_IN_MIXER = {"dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor", "conv_init", "A_init_range", "dropout"}
IDLE_IN_MIXER |= {"chunk_size", "use_fast_path", "use_mem_eff_path", "sequence_parallel", "fuse_pregate_headwise_norm"}


class MambaSsm(Family):
    def read(self, keys: Keys) -> Keys:
        require(keys, "d_model", "n_layer", "vocab_size")
        refuse_others(keys, {*MODEL, *IDLE, "ssm_cfg", "attn_cfg", "attn_layer_idx"})
        fields = {"pad_vocab_size_multiple": 8} | translate(keys, MODEL, ModelConfig)
        kind, mixer = _read_mixer(section_of(keys, "ssm_cfg"), fields["d_model"])
        places = schema.convert(tuple[schema.Natural, ...] | None, keys.get("attn_layer_idx"), "attn_layer_idx") or ()
        layers = ["attention" if index in places else kind for index in range(fields["n_layer"])]
        attention = _read_attention(section_of(keys, "attn_cfg")) if "attention" in layers else {}
        return fields | {"layers": shortest_pattern(layers), kind: mixer, "attention": attention}

    def write(self, config: ModelConfig) -> Keys:
        """mamba-ssm rejects a file with any other keys."""
        kind = next((kind for kind in config.kinds if kind in MIXER), "mamba1")
        mixer: Keys = {"layer": kind.capitalize()} | {key: getattr(getattr(config, kind), key) for key in MIXER[kind]}
        if mixer.get("dt_limit") == Mamba2Config.dt_limit:
            del mixer["dt_limit"]  # strict JSON has no infinity
        if mixer.get("is_mimo"):
            mixer["chunk_size"] = max(1, 64 // mixer["mimo_rank"])  # what mamba-ssm advises for its kernels
        places = [index for index, each in enumerate(config.layer_kinds) if each == "attention"]
        attention = {key: getattr(config.attention, key) for key in ATTENTION}
        attention |= {"num_heads": config.attention.sizes(config.d_model)[0], "d_conv": attention["d_conv"] or 0}
        return {key: getattr(config, key) for key in MODEL} | {
            "ssm_cfg": {key: "auto" if value is None else value for key, value in mixer.items()},
            "attn_layer_idx": places,
            "attn_cfg": attention | {"causal": True} if places else {},
            "residual_in_fp32": True,
            "fused_add_norm": True,
        }


def _read_mixer(keys: Keys, d_model: int) -> tuple[str, Keys]:
    kind = schema.convert(Literal["Mamba1", "Mamba2", "Mamba3"], keys.get("layer", "Mamba1"), "ssm_cfg.layer").lower()
    fields = translate(keys, MIXER[kind], SECTIONS[kind], "ssm_cfg.")
    supported = {"D_has_hdim": (False,), "d_ssm": (None, fields.get("expand", 2) * d_model), "process_group": (None,)}
    insist(keys, supported, "ssm_cfg.")
    refuse_others(keys, {"layer", *MIXER[kind], *supported, *IDLE_IN_MIXER}, "ssm_cfg.")
    return kind, fields


def _read_attention(keys: Keys) -> Keys:
    require(keys, "num_heads", prefix="attn_cfg.")
    supported = {"causal": (True,), "mlp_dim": (0,), "rotary_emb_interleaved": (False,)}
    insist({"causal": False} | keys, supported, "attn_cfg.")
    refuse_others(keys, {*ATTENTION, *supported}, "attn_cfg.")
    return translate(keys | {"d_conv": keys.get("d_conv") or None}, ATTENTION, AttentionConfig, "attn_cfg.")
