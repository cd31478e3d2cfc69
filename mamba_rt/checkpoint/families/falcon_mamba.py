"""Falcon-Mamba: Mamba-1 with weightless norms on dt, B and C."""

from mamba_rt.checkpoint.families.mamba import Mamba
from mamba_rt.checkpoint.keys import Keys
from mamba_rt.nn.config import ModelConfig

EPS = 1e-6


class FalconMamba(Mamba):
    model_type = "falcon_mamba"
    architecture = "FalconMambaForCausalLM"
    fields = Mamba.fields | {"mixer_rms_eps": "mamba1.mixer_rms_eps"}
    defaults = {"mixer_rms_eps": EPS}

    def write_rest(self, config: ModelConfig) -> Keys:
        return super().write_rest(config) | {"mixer_rms_eps": config.mamba1.mixer_rms_eps or EPS}
