"""Bamba: Mamba-2 or attention, and then an MLP. Attention rotates part of each head."""

from mamba_rt.checkpoint.families import common
from mamba_rt.checkpoint.families.family import SILU, TransformersFamily, depth
from mamba_rt.checkpoint.keys import Keys
from mamba_rt.nn.config import ModelConfig
from mamba_rt.utils import schema


class Bamba(TransformersFamily):
    model_type = "bamba"
    architecture = "BambaForCausalLM"
    fields = {
        **common.MODEL,
        **common.ATTENTION,
        **common.MAMBA2,
        "rms_norm_eps": "norm_eps",
        "intermediate_size": "mlp.width",
        "mlp_bias": "mlp.bias",
    }
    defaults = {
        **common.MAMBA2_DEFAULTS,
        "tie_word_embeddings": False,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "max_position_embeddings": 262144,
        "partial_rotary_factor": 0.5,
    }
    # transformers takes another share only from `rope_parameters`.
    supported = {"hidden_act": SILU, "partial_rotary_factor": (0.5,)}
    tensors = {
        **common.DECODER,
        **common.attention_tensors("self_attn"),
        **common.gated_mlp_tensors("mlp", "feed_forward"),
        "mamba2": "mamba",
        "norm2": "pre_ff_layernorm",
        "norm_f": "model.final_layernorm",
    }

    def layers(self, keys: Keys) -> list[str]:
        places = schema.convert(tuple[schema.Natural, ...], keys.get("attn_layer_indices") or [], "attn_layer_indices")
        return ["attention+mlp" if index in places else "mamba2+mlp" for index in range(depth(keys))]

    def read_rest(self, keys: Keys, fields: Keys) -> Keys:
        attention = common.read_attention_bias(keys) | common.read_rope(keys, fields, partial=True)
        return attention | common.read_mamba2_heads(keys, fields)

    def write_rest(self, config: ModelConfig) -> Keys:
        return {
            **common.write_mamba2_heads(config),
            **common.write_rope(config, partial=True),
            "attention_bias": config.attention.qkv_proj_bias,
            "attn_layer_indices": [index for index, blocks in enumerate(config.blocks) if "attention" in blocks],
        }
