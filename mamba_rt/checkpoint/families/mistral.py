"""Mistral's `params.json` for Codestral Mamba. It renames a few of mamba-ssm's keys, and is only read."""

from mamba_rt.checkpoint.families.family import Family
from mamba_rt.checkpoint.families.mamba_ssm import IDLE
from mamba_rt.checkpoint.keys import Keys, insist, refuse_others, require, same_names, translate
from mamba_rt.nn.config import Mamba2Config, ModelConfig

MODEL = {"dim": "d_model", "n_layers": "n_layer"}
MODEL |= same_names("vocab_size rms_norm pad_vocab_size_multiple tie_embeddings")


class Mistral(Family):
    def read(self, keys: Keys) -> Keys:
        require(keys, "dim", "n_layers", "vocab_size", "n_groups")
        insist(keys, {"model_type": ("mamba",)})
        refuse_others(keys, {*MODEL, *IDLE, "n_groups"})
        mixer = translate(keys, {"n_groups": "ngroups"}, Mamba2Config)
        return {"pad_vocab_size_multiple": 8} | translate(keys, MODEL, ModelConfig) | {"mamba2": mixer}
