"""Llama: attention and then an MLP, in every layer."""

from mamba_rt.checkpoint.families import common
from mamba_rt.checkpoint.families.family import SILU, TransformersFamily, depth
from mamba_rt.checkpoint.keys import Keys
from mamba_rt.nn.config import ModelConfig


class Llama(TransformersFamily):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    fields = {
        **common.MODEL,
        **common.ATTENTION,
        "rms_norm_eps": "norm_eps",
        "intermediate_size": "mlp.width",
        "mlp_bias": "mlp.bias",
    }
    defaults = {
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "num_attention_heads": 32,
        "intermediate_size": 11008,
        "max_position_embeddings": 2048,
    }
    supported = {"hidden_act": SILU, "rope_interleaved": (False,)}
    tensors = {
        **common.DECODER,
        **common.attention_tensors("self_attn"),
        **common.gated_mlp_tensors("mlp", "mlp"),
        "norm2": "post_attention_layernorm",
        "norm_f": "model.norm",
    }

    def layers(self, keys: Keys) -> list[str]:
        return ["attention+mlp"] * depth(keys)

    def read_rest(self, keys: Keys, fields: Keys) -> Keys:
        return common.read_attention_bias(keys) | common.read_rope(keys, fields)

    def write_rest(self, config: ModelConfig) -> Keys:
        return common.write_rope(config) | {"attention_bias": config.attention.qkv_proj_bias}
