"""Jamba: Mamba-1 or attention, and then an MLP or experts, each chosen by a period and an offset."""

from mamba_rt.checkpoint.families import common
from mamba_rt.checkpoint.families.family import SILU, TransformersFamily, checked, depth
from mamba_rt.checkpoint.keys import Keys
from mamba_rt.nn.config import ModelConfig, Width
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import Count, Natural


class Jamba(TransformersFamily):
    model_type = "jamba"
    architecture = "JambaForCausalLM"
    fields = {
        **common.MODEL,
        **common.ATTENTION,
        "rms_norm_eps": "norm_eps",
        "mamba_d_state": "mamba1.d_state",
        "mamba_d_conv": "mamba1.d_conv",
        "mamba_expand": "mamba1.expand",
        "mamba_dt_rank": "mamba1.dt_rank",
        "mamba_conv_bias": "mamba1.conv_bias",
        "mamba_proj_bias": "mamba1.bias",
        "num_experts": "moe.experts",
        "num_experts_per_tok": "moe.top_k",
    }
    defaults = {
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "num_experts": 16,
        "attn_layer_period": 8,
        "attn_layer_offset": 4,
        "expert_layer_period": 2,
        "expert_layer_offset": 1,
    }
    aliases = {"num_local_experts": "num_experts"}
    supported = {"hidden_act": SILU, "mamba_inner_layernorms": (True,)}
    tensors = {
        **common.DECODER,
        **common.attention_tensors("self_attn"),
        **common.gated_mlp_tensors("mlp", "feed_forward"),
        **common.gated_mlp_tensors("moe.experts", "feed_forward.experts.*"),
        "moe.router": "feed_forward.router",
        "mamba1": "mamba",
        "mamba1.dt_norm": "mamba.dt_layernorm",
        "mamba1.B_norm": "mamba.b_layernorm",
        "mamba1.C_norm": "mamba.c_layernorm",
        "norm2": "pre_ff_layernorm",
        "norm_f": "model.final_layernorm",
    }

    def layers(self, keys: Keys) -> list[str]:
        attention = _read_places(keys, "attn")
        experts = _read_places(keys, "expert") if checked(keys, "num_experts", Count) > 1 else range(0)
        return [
            ("attention" if index in attention else "mamba1") + ("+moe" if index in experts else "+mlp")
            for index in range(depth(keys))
        ]

    def read_rest(self, keys: Keys, fields: Keys) -> Keys:
        width = checked(keys, "intermediate_size", Width)
        return {
            "attention.qkv_proj_bias": False,
            "attention.out_proj_bias": False,
            "mamba1.mixer_rms_eps": fields["norm_eps"],
            "mamba1.mixer_rms_weights": True,
            "mlp.width": width,
            "moe.width": width,
            "moe.normalize": False,
        }

    def write_rest(self, config: ModelConfig) -> Keys:
        has_experts = "moe" in config.kinds
        return {
            **_write_places(config, "attention", "attn"),
            **_write_places(config, "moe", "expert"),
            "num_experts": config.moe.experts if has_experts else 1,
            "intermediate_size": config.moe.width if has_experts else config.mlp_width or 1,
        }


def _read_places(keys: Keys, prefix: str) -> range:
    period, offset = checked(keys, f"{prefix}_layer_period", Count), checked(keys, f"{prefix}_layer_offset", Natural)
    if offset >= period:
        raise MambaError(f"'{prefix}_layer_offset' must be below the period, {period}, not {offset}")
    return range(offset, depth(keys), period)


def _write_places(config: ModelConfig, kind: str, prefix: str) -> Keys:
    """The offset is the first layer with such a block, or lies past the last layer if there is none."""
    places = [index for index, blocks in enumerate(config.blocks) if kind in blocks]
    offset = places[0] if places else config.n_layer
    period = places[1] - offset if len(places) > 1 else config.n_layer + 1
    return {f"{prefix}_layer_period": period, f"{prefix}_layer_offset": offset % period}
