"""Granite 4: Mamba-2 or attention, and then a shared MLP with or without experts beside it."""

from mamba_rt.checkpoint.families import common
from mamba_rt.checkpoint.families.family import SILU, TransformersFamily, checked, depth
from mamba_rt.checkpoint.keys import Keys
from mamba_rt.checkpoint.tensor_names import GateFirst
from mamba_rt.nn.config import ModelConfig, Width
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import Natural, Positive


class GraniteMoeHybrid(TransformersFamily):
    model_type = "granitemoehybrid"
    architecture = "GraniteMoeHybridForCausalLM"
    fields = {
        **common.MODEL,
        **common.ATTENTION,
        **common.MAMBA2,
        "rms_norm_eps": "norm_eps",
        "num_local_experts": "moe.experts",
        "num_experts_per_tok": "moe.top_k",
        "intermediate_size": "moe.width",
        "embedding_multiplier": "embedding_multiplier",
        "residual_multiplier": "residual_multiplier",
        "attention_multiplier": "attention.softmax_scale",
    }
    defaults = {
        **common.MAMBA2_DEFAULTS,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "num_local_experts": 8,
        "intermediate_size": 11008,
        "shared_intermediate_size": 1024,
        "attention_multiplier": 1,
        "logits_scaling": 1,
    }
    aliases = {"layers_block_type": "layer_types"}
    supported = {
        "hidden_act": SILU,
        "normalization_function": ("rmsnorm",),
        "position_embedding_type": ("nope", "rope", None),
    }
    tensors = {
        **common.DECODER,
        **common.attention_tensors("self_attn"),
        "mamba2": "mamba",
        "norm2": "post_attention_layernorm",
        "mlp.fc1": GateFirst("shared_mlp.input_linear"),
        "mlp.fc2": "shared_mlp.output_linear",
        "moe.shared.fc1": GateFirst("shared_mlp.input_linear"),
        "moe.shared.fc2": "shared_mlp.output_linear",
        "moe.experts.fc1": GateFirst("block_sparse_moe.input_linear"),
        "moe.experts.fc2": "block_sparse_moe.output_linear",
        "moe.router": "block_sparse_moe.router.layer",
        "norm_f": "model.norm",
    }

    def layers(self, keys: Keys) -> list[str]:
        mixers = ["mamba2"] * depth(keys)
        if keys.get("layer_types") is not None:
            mixers = common.read_layer_types(keys, "layer_types", common.MIXER_TYPES)
        if len(mixers) != depth(keys):
            raise MambaError(f"'layer_types' lists {len(mixers)} layers, but 'num_hidden_layers' is {depth(keys)}")
        second = "moe" if checked(keys, "num_local_experts", Natural) else "mlp"
        return [f"{mixer}+{second}" for mixer in mixers]

    def read_rest(self, keys: Keys, fields: Keys) -> Keys:
        shared = "moe.shared_width" if "moe.experts" in fields else "mlp.width"
        return {
            **common.read_attention_bias(keys),
            **(common.read_rope(keys, fields) if keys.get("position_embedding_type") == "rope" else {}),
            **common.read_mamba2_heads(keys, fields),
            shared: checked(keys, "shared_intermediate_size", Width),
            "logits_multiplier": 1 / checked(keys, "logits_scaling", Positive),
        }

    def write_rest(self, config: ModelConfig) -> Keys:
        has_experts = "moe" in config.kinds
        return {
            **common.write_mamba2_heads(config),
            **common.write_rope(config),
            "layer_types": ["full_attention" if "attention" in each else "linear_attention" for each in config.blocks],
            "position_embedding_type": "rope" if config.attention.rotary_emb_dim else "nope",
            "attention_bias": config.attention.qkv_proj_bias,
            "num_local_experts": config.moe.experts if has_experts else 0,
            "shared_intermediate_size": (config.moe.shared_width if has_experts else config.mlp_width) or 1,
            "logits_scaling": 1 / config.logits_multiplier,
        }
