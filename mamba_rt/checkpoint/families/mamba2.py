"""transformers' port of Mamba-2, which Codestral Mamba also uses."""

from mamba_rt.checkpoint.families import common, mamba
from mamba_rt.checkpoint.families.family import TransformersFamily, checked, depth
from mamba_rt.checkpoint.keys import Keys
from mamba_rt.nn.config import ModelConfig
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import Count


class Mamba2(TransformersFamily):
    model_type = "mamba2"
    architecture = "Mamba2ForCausalLM"
    needs_attention = False
    fields = common.MODEL | {
        "layer_norm_epsilon": "norm_eps",
        "state_size": "mamba2.d_state",
        "conv_kernel": "mamba2.d_conv",
        "expand": "mamba2.expand",
        "head_dim": "mamba2.headdim",
        "n_groups": "mamba2.ngroups",
        "time_step_limit": "mamba2.dt_limit",
        "use_bias": "mamba2.bias",
        "use_conv_bias": "mamba2.conv_bias",
    }
    defaults = {"tie_word_embeddings": False, "expand": 2, "head_dim": 64, "n_groups": 8}
    supported = mamba.SUPPORTED
    tensors = {**common.BACKBONE, "mamba2": "mixer"}

    def layers(self, keys: Keys) -> list[str]:
        return ["mamba2"] * depth(keys)

    def read_rest(self, keys: Keys, fields: Keys) -> Keys:
        heads = fields["mamba2.expand"] * fields["d_model"] // fields["mamba2.headdim"]
        if "num_heads" in keys and checked(keys, "num_heads", Count) != heads:
            raise MambaError(f"'num_heads' is {keys['num_heads']}, but the other sizes give {heads}")
        return {}

    def write_rest(self, config: ModelConfig) -> Keys:
        expand = config.mamba2.channels(config.d_model) // config.d_model
        return {"expand": expand, "num_heads": config.mamba2.num_heads, "residual_in_fp32": True}
