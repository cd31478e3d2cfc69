from families import config_of
from mamba_rt.nn.finetune import EVERYTHING, FinetuneConfig
from mamba_rt.nn.float_model import HeadConfig, HeadModel
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.optim.adamw import AdamW, OptimConfig
from mamba_rt.training.head_loss import HeadLossProgram
from mamba_rt.training.passes import LossProgram


def record(backend):
    net = LanguageModel(backend("bf16"), config_of("mamba2"), True, FinetuneConfig(lora_rank=8))
    LossProgram(net, (16, 2048), AdamW(net.parameters, OptimConfig()).loss_scale)
    head = HeadModel(backend("bf16"), config_of("mamba2"), HeadConfig("regression", "step", 7, 3), EVERYTHING)
    HeadLossProgram(head, (16, 2048), AdamW(head.parameters, OptimConfig()).loss_scale)
