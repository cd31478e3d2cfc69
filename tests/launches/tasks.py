from families import config_of
from mamba_rt.loss import LossProgram
from mamba_rt.models.finetune import FinetuneConfig
from mamba_rt.models.lm import LanguageModel
from mamba_rt.optim import AdamW, OptimConfig


def record(backend):
    net = LanguageModel(backend("bf16"), config_of("mamba2"), True, FinetuneConfig(lora_rank=8))
    LossProgram(net, (16, 2048), AdamW(net.parameters, OptimConfig()).loss_scale)
