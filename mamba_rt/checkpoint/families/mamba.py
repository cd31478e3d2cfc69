"""transformers' port of Mamba-1."""

from mamba_rt.checkpoint.families import common
from mamba_rt.checkpoint.families.family import SILU, TransformersFamily, checked, depth
from mamba_rt.checkpoint.keys import Keys
from mamba_rt.nn.config import ModelConfig
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import Count

# Variants with other maths, such as bidirectional ones, keep these model types and differ only in their own code.
SUPPORTED = {"hidden_act": SILU, "rms_norm": (True,), "auto_map": (None,)}


class Mamba(TransformersFamily):
    model_type = "mamba"
    architecture = "MambaForCausalLM"
    needs_attention = False
    fields = common.MODEL | {
        "layer_norm_epsilon": "norm_eps",
        "state_size": "mamba1.d_state",
        "conv_kernel": "mamba1.d_conv",
        "expand": "mamba1.expand",
        "time_step_rank": "mamba1.dt_rank",
        "use_bias": "mamba1.bias",
        "use_conv_bias": "mamba1.conv_bias",
    }
    supported = SUPPORTED
    tensors = {**common.BACKBONE, "mamba1": "mixer"}

    def layers(self, keys: Keys) -> list[str]:
        return ["mamba1"] * depth(keys)

    def read_rest(self, keys: Keys, fields: Keys) -> Keys:
        """`intermediate_size` overrules `expand`, which is wrong in Falcon-Mamba's file."""
        if "intermediate_size" not in keys:
            return {}
        channels, d_model = checked(keys, "intermediate_size", Count), fields["d_model"]
        if channels % d_model:
            raise MambaError(f"'intermediate_size' must be a multiple of {d_model}, not {channels}")
        return {"mamba1.expand": channels // d_model}

    def write_rest(self, config: ModelConfig) -> Keys:
        return {"intermediate_size": config.mamba1.expand * config.d_model, "residual_in_fp32": True}
