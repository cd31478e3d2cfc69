"""Nemotron-H, and the Nemotron Nano models: each layer is one block. Its MLPs have a squared ReLU and no gate."""

from mamba_rt.checkpoint.families import common
from mamba_rt.checkpoint.families.family import SILU, TransformersFamily, checked
from mamba_rt.checkpoint.keys import Keys, insist
from mamba_rt.nn.config import ModelConfig, Width

LETTERS = {"M": "mamba2", "*": "attention", "-": "mlp", "E": "moe"}  # of `hybrid_override_pattern`
LAYER_TYPES = {"mamba2": "linear_attention", "attention": "full_attention", "mlp": "mlp", "moe": "moe"}


class NemotronH(TransformersFamily):
    model_type = "nemotron_h"
    architecture = "NemotronHForCausalLM"
    fields = {
        **common.MODEL,
        **common.ATTENTION,
        "layer_norm_epsilon": "norm_eps",
        "mamba_num_heads": "mamba2.num_heads",
        "mamba_head_dim": "mamba2.headdim",
        "n_groups": "mamba2.ngroups",
        "ssm_state_size": "mamba2.d_state",
        "conv_kernel": "mamba2.d_conv",
        "time_step_limit": "mamba2.dt_limit",
        "use_bias": "mamba2.bias",
        "use_conv_bias": "mamba2.conv_bias",
        "intermediate_size": "mlp.width",
        "mlp_bias": "mlp.bias",
        "n_routed_experts": "moe.experts",
        "num_experts_per_tok": "moe.top_k",
        "moe_intermediate_size": "moe.width",
        "norm_topk_prob": "moe.normalize",
        "routed_scaling_factor": "moe.scale",
        "n_group": "moe.groups",
        "topk_group": "moe.top_groups",
    }
    defaults = {
        "tie_word_embeddings": False,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "mamba_num_heads": 128,
        "n_groups": 8,
        "intermediate_size": 21504,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
    }
    aliases = {
        "layer_types": "layers_block_type",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
        "mamba_conv_bias": "use_conv_bias",
        "num_local_experts": "n_routed_experts",
    }
    supported = {
        "mamba_hidden_act": SILU,
        "mlp_hidden_act": ("relu2",),
        "attention_bias": (False,),
        "moe_latent_size": (None,),
    }
    tensors = {
        **common.BACKBONE,
        **common.attention_tensors("mixer"),
        "mamba2": "mixer",
        "mlp.fc1": "mixer.up_proj",
        "mlp.fc2": "mixer.down_proj",
        "moe.experts.fc1": "mixer.experts.*.up_proj",
        "moe.experts.fc2": "mixer.experts.*.down_proj",
        "moe.shared.fc1": "mixer.shared_experts.up_proj",
        "moe.shared.fc2": "mixer.shared_experts.down_proj",
        "moe.router": "mixer.gate",
        "moe.router.selection_bias": "mixer.gate.e_score_correction_bias",
    }

    def layers(self, keys: Keys) -> list[str]:
        if keys.get("layers_block_type") is None and "hybrid_override_pattern" in keys:
            letters = {"hybrid_override_pattern": list(checked(keys, "hybrid_override_pattern", str))}
            return common.read_layer_types(letters, "hybrid_override_pattern", LETTERS)
        return common.read_layer_types(keys, "layers_block_type", common.MIXER_TYPES | {"mlp": "mlp", "moe": "moe"})

    def read_rest(self, keys: Keys, fields: Keys) -> Keys:
        rest = {"attention.qkv_proj_bias": False, "attention.out_proj_bias": False, "mlp.activation": "relu2"}
        if "moe" not in fields["layers"]:
            return rest
        insist(keys, {"mlp_bias": (False,), "n_shared_experts": (1,)})
        shared = checked(keys, "moe_shared_expert_intermediate_size", Width)
        return rest | {"moe.activation": "relu2", "moe.router": "sigmoid", "moe.shared_width": shared}

    def write_rest(self, config: ModelConfig) -> Keys:
        return {
            "layers_block_type": [LAYER_TYPES.get(blocks[0], "mlp") for blocks in config.blocks],
            "moe_shared_expert_intermediate_size": config.moe.shared_width or 1,
        }
