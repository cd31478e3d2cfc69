"""Falcon-H1: Mamba-2 and attention side by side and then an MLP, with multipliers throughout."""

from mamba_rt.checkpoint.families import common
from mamba_rt.checkpoint.families.family import SILU, TransformersFamily, checked, depth
from mamba_rt.checkpoint.keys import Keys, field_type, insist
from mamba_rt.nn.config import PARALLEL, ModelConfig, Width
from mamba_rt.utils import schema
from mamba_rt.utils.schema import Positive


class FalconH1(TransformersFamily):
    model_type = "falcon_h1"
    architecture = "FalconH1ForCausalLM"
    fields = {
        **common.MODEL,
        **common.ATTENTION,
        **common.MAMBA2,
        "rms_norm_eps": "norm_eps",
        "intermediate_size": "mlp.width",
        "mlp_bias": "mlp.bias",
        "mamba_rms_norm": "mamba2.rmsnorm",
        "mamba_norm_before_gate": "mamba2.norm_before_gate",
        "embedding_multiplier": "embedding_multiplier",
        "lm_head_multiplier": "logits_multiplier",
        "attention_in_multiplier": "attention.in_multiplier",
        "attention_out_multiplier": "attention.out_multiplier",
        "ssm_in_multiplier": "mamba2.in_multiplier",
        "ssm_out_multiplier": "mamba2.out_multiplier",
    }
    defaults = {
        **common.MAMBA2_DEFAULTS,
        "tie_word_embeddings": False,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "max_position_embeddings": 8192,
        "mamba_d_ssm": 1024,
        "mamba_rms_norm": False,
        "mamba_norm_before_gate": True,
        "mamba_proj_bias": False,
        "projectors_bias": False,
        "key_multiplier": 1,
    }
    supported = {"hidden_act": SILU, "mamba_use_mlp": (True,)}
    tensors = {
        **common.DECODER,
        **common.attention_tensors("self_attn"),
        **common.gated_mlp_tensors("mlp", "feed_forward"),
        "mamba2": "mamba",
        "norm2": "pre_ff_layernorm",
        "norm_f": "model.final_layernorm",
    }

    def layers(self, keys: Keys) -> list[str]:
        return [f"{PARALLEL}+mlp"] * depth(keys)

    def read_rest(self, keys: Keys, fields: Keys) -> Keys:
        insist(keys, {"projectors_bias": (fields["mamba2.bias"],)})  # one field covers both of Mamba's projections
        channels = schema.convert(Width | None, keys["mamba_d_ssm"], "mamba_d_ssm")
        gate, out = schema.convert(tuple[Positive, Positive], keys.get("mlp_multipliers") or [1, 1], "mlp_multipliers")
        five = field_type("mamba2.projection_multipliers")
        return {
            **common.read_attention_bias(keys),
            **common.read_rope(keys, fields),
            **common.read_mamba2_heads(keys, fields, channels),
            "attention.softmax_scale": checked(keys, "key_multiplier", Positive) * common.head_dim(fields) ** -0.5,
            "mamba2.projection_multipliers": schema.convert(
                five, keys.get("ssm_multipliers") or [1] * 5, "ssm_multipliers"
            ),
            "mlp.gate_multiplier": gate,
            "mlp.out_multiplier": out,
        }

    def write_rest(self, config: ModelConfig) -> Keys:
        usual_scale = (config.attention.head_dim or 1) ** -0.5
        return {
            **common.write_mamba2_heads(config),
            **common.write_rope(config),
            "attention_bias": config.attention.qkv_proj_bias,
            "key_multiplier": (config.attention.softmax_scale or usual_scale) / usual_scale,
            "mamba_d_ssm": config.mamba2.channels(config.d_model),
            "projectors_bias": config.mamba2.bias,
            "ssm_multipliers": config.mamba2.projection_multipliers,
            "mlp_multipliers": [config.mlp.gate_multiplier, config.mlp.out_multiplier],
        }
