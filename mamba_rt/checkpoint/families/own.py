"""Models that mamba-ssm's keys cannot even outline. Their whole config lies under our own key."""

from mamba_rt.checkpoint.families.family import Family
from mamba_rt.checkpoint.families.mamba_ssm import IDLE
from mamba_rt.checkpoint.keys import Keys, refuse_others
from mamba_rt.nn.config import ModelConfig

HYBRID, DRAGON = MODEL_TYPES = "mamba_rt", "mamba_rt_dragon"  # no other program knows these


class Own(Family):
    def read(self, keys: Keys) -> Keys:
        refuse_others(keys, IDLE)
        return {}

    def write(self, config: ModelConfig) -> Keys:
        return {"model_type": DRAGON if config.is_dragon else HYBRID}
