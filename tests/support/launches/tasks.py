from families import config_of
from mamba_rt.nn.finetune import FinetuneConfig
from mamba_rt.nn.float_model import FloatModel
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.objectives import SquaredError
from mamba_rt.training.passes import LossProgram


def record(backend):
    net = LanguageModel(backend("bf16"), config_of("mamba2"), True, FinetuneConfig(lora_rank=8))
    LossProgram(net, (16, 2048), Optimizer(net.parameters, OptimConfig()).loss_scale)
    head = FloatModel(backend("bf16"), config_of("mamba2"), 7, 3)
    LossProgram(head, (16, 2048), Optimizer(head.parameters, OptimConfig()).loss_scale, objective=SquaredError())
